// Every kind of job on every kind of source, with thresholds so low that a little data reaches the pool's workers.
// It runs by itself too, for the runtimes and permissions that the tests do not run under.
import assert from "node:assert/strict";
import { createHash } from "node:crypto";
import { readFileSync, writeFileSync } from "node:fs";
import { deserialize, open, save, serialize, Tensor } from "../../mod.ts";
import { openCheckpoint } from "../../src/convert.ts";
import { pool } from "../../src/engine/pool.ts";
import { TUNING } from "../../src/engine/tuning.ts";
import { hashes, sign, verified, verify } from "../../src/integrity/mod.ts";
import { diff, statistics } from "../../src/ops/mod.ts";
import { openBlob } from "../../src/remote.ts";
import { checkpoint, dict, raw, storage, tensor } from "../checkpoints.ts";
import { assertSameTensors, counting, noise, scratch } from "../support.ts";

/** Lowers the thresholds, and keeps two workers ready, until it is disposed of. */
export async function eagerPool({ waits = true } = {}) {
  const usual = { ...TUNING };
  Object.assign(TUNING, { cores: 3, threadBytes: 1, sharedPieceBytes: 64, chunkBytes: 2 ** 18 });
  pool.enter(2 ** 30);
  const timer = setInterval(() => {}, 1000);
  const held = pool.openStream();
  for (let tries = 0; waits && tries < 40; tries++) await pool.ready();
  return {
    [Symbol.dispose]() {
      clearInterval(timer);
      held.close();
      pool.leave();
      Object.assign(TUNING, usual);
    },
  };
}

/** Runs `job`, and fails unless workers did some of it and failed at none. Redoing a task here would hide that. */
export async function onWorkers(what, job) {
  const before = { ...pool.counts };
  const result = await job();
  assert.equal(pool.counts.failedOnWorkers, before.failedOnWorkers, `a worker failed at ${what}`);
  assert(pool.counts.onWorkers > before.onWorkers, `no worker did any of ${what}`);
  return result;
}

export async function checkEveryJob() {
  using at = scratch();
  using _ = await eagerPool();
  const tensors = {
    a: counting("F32", [1201, 1024]),
    b: noise("U8", [701, 333]).to("F32"),
    c: counting("F32", [3, 5]),
  };
  await sign(at("m"), tensors, { checksums: true });
  const names = Object.keys(tensors);
  const file = readFileSync(at("m"));
  const turned = ({ shape: [rows, columns], data }) =>
    data.map((_, i) => data[i % rows * columns + Math.floor(i / rows)]);
  const root = names.map((
    name,
  ) => [name, tensor(tensors[name].shape, [1, tensors[name].shape[0]], { from: storage(name) })]);
  const members = names.map((name) => [`data/${name}`, raw(turned(tensors[name]))]);
  writeFileSync(at("pt"), checkpoint(dict(Object.fromEntries(root)), Object.fromEntries(members)));
  const handedOut = open(at("m"));
  for (const [, { bytes }] of handedOut) void bytes;

  const reference = deserialize(serialize(tensors));
  const specs = [[1, null], [3, 300]];
  for (
    const [source, model] of Object.entries({
      "a file": open(at("m")),
      "a model after get": handedOut,
      "a user's bytes": deserialize(file),
      "a verified file": verified(open(at("m")), { checksums: true }),
      "a transposed checkpoint": openCheckpoint(at("pt")),
      "a blob": await openBlob(new Blob([file])),
      "a verified blob": verified(await openBlob(new Blob([file])), { checksums: true }),
    })
  ) {
    const cast = await onWorkers(`a cast of ${source}`, () => model.read({ dtype: "F64" }));
    assertSameTensors(cast, names.map((name) => [name, tensors[name].to("F64")]));
    assertSameTensors(await onWorkers(`sharing ${source}`, () => model.read({ dtype: "F64", shared: true })), cast);
    assertSameTensors(await model.read({ shared: true }), tensors);
    await onWorkers(`a save of ${source}`, () => save(at("out"), model.select({ dtype: "BF16", slices: () => specs })));
    assertSameTensors(open(at("out")), names.map((name) => [name, tensors[name].slice(...specs).to("BF16")]));
    const all = await onWorkers(`statistics of ${source}`, () => statistics(model));
    for (const name of names) assert.deepEqual(all.get(name), tensors[name].stats());
    const difference = await onWorkers(
      `a comparison of ${source}`,
      () => diff(model, reference, { ignoreMetadata: true }),
    );
    assert(difference.equal, source);
  }

  await onWorkers("a verification", () => verify(open(at("m")), { checksums: true }));
  await onWorkers(
    "a signing",
    () => sign(at("out"), { big: new Tensor("U8", [file.length], file) }, { checksums: true }),
  );
  await verify(open(at("out")), { checksums: true });
  const [{ sha256 }] = await onWorkers("a hash", () => hashes(open(at("m"))));
  assert.equal(sha256, createHash("sha256").update(file).digest("hex"));
}

if (import.meta.main) await checkEveryJob();
