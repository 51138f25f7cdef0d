import assert from "node:assert/strict";
import { readFileSync, truncateSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import process from "node:process";
import { test } from "node:test";
import threads from "node:worker_threads";
import { deserialize, open, save, serialize, Tensor } from "../../mod.ts";
import { pool } from "../../src/engine/pool.ts";
import { sign, verified } from "../../src/integrity/mod.ts";
import {
  assertSameTensors,
  counting,
  f32,
  flipped,
  IS_DENO,
  IS_NODE,
  ROOT,
  RUNTIME,
  scratch,
  succeed,
} from "../support.ts";
import { checkEveryJob, eagerPool, onWorkers } from "./jobs.ts";

const WEIGHTS = { w: counting("F32", [2e6]) };

/** Runs `body` with workers that run `source` in place of ours. */
async function withWorkersOf(source, body) {
  const home = IS_NODE ? threads : globalThis;
  const { Worker } = home;
  const forNode =
    `const { parentPort: port } = require("node:worker_threads"), postMessage = (data) => port.postMessage(data);
    port.on("message", (data) => onmessage({ data })); var ${source}`;
  const script = IS_NODE ? forNode : URL.createObjectURL(new Blob([source], { type: "text/javascript" }));
  home.Worker = function (_, options) {
    if (!source) throw new Error("no more threads");
    return new Worker(script, options);
  };
  try {
    await body();
  } finally {
    home.Worker = Worker;
  }
}

test("workers do every kind of job on every kind of source", checkEveryJob);

test("so they do without FFI", { skip: !IS_DENO }, () => {
  succeed([process.execPath, "run", "-A", "--deny-ffi", "--no-check", join(ROOT, "tests/engine/jobs.ts")]);
});

test("so they do where code cannot be made from strings", { skip: IS_NODE }, () => {
  const flag = "--disallow-code-generation-from-strings";
  succeed([...RUNTIME, IS_DENO ? `--v8-flags=${flag}` : flag, join(ROOT, "tests/engine/jobs.ts")]);
});

async function castRightly() {
  assertSameTensors(await deserialize(serialize(WEIGHTS)).read({ dtype: "F64" }), { w: WEIGHTS.w.to("F64") });
}

test("a job is right although its workers fail every task, die, or cannot be made, and the tests notice", async () => {
  const claiming = (answer) =>
    `onmessage = ({ data }) => {
      if (data.claims) globalThis.claims = data.claims, globalThis.count = 0, postMessage(null);
      if (data.task && Atomics.compareExchange(claims, 0, count, count + 1) === count++) ${answer};
    };`;
  for (const source of [claiming("postMessage(null)"), claiming("missing()"), ""]) {
    await withWorkersOf(source, async () => {
      using _ = await eagerPool();
      await assert.rejects(onWorkers("a cast", castRightly), source ? /a worker failed/ : /no worker did/);
    });
  }
});

test("requests to workers that never become ready are taken back", async () => {
  await withWorkersOf("onmessage = () => {};", async () => {
    using _ = await eagerPool({ waits: false });
    const before = { ...pool.counts };
    await castRightly();
    assert(pool.counts.recalled > before.recalled);
    assert.deepEqual([pool.counts.onWorkers, pool.counts.failedOnWorkers], [before.onWorkers, before.failedOnWorkers]);
  });
});

test("a fault on a worker is reported with its tensor and value, also among neighbours that are cast as one", async () => {
  using at = scratch();
  using _ = await eagerPool();
  // It makes a single task, which is never taken back from a worker.
  const values = new Float32Array(1e5).fill(70000, 7, 8);
  const small = Array.from({ length: 500 }, (_, i) => [`t${i}`, f32([2], [1, i === 321 ? 1e6 : 2])]);
  await save(at("m"), { culprit: new Tensor("F32", [1e5], values) });
  await save(at("small"), small);
  const before = pool.counts.failedOnWorkers;
  const message = /70000 at element 7 of the tensor "culprit"/;
  await assert.rejects(open(at("m")).read({ dtype: "F16" }), {
    code: "out-of-range",
    tensor: "culprit",
    path: at("m"),
    message,
  });
  assert(pool.counts.failedOnWorkers > before);
  const inSmall = { code: "out-of-range", tensor: "t321", message: /1000000 at element 1 / };
  await assert.rejects(open(at("small")).read({ dtype: "F16" }), inSmall);
  await assert.rejects(save(at("out"), open(at("small")).select({ dtype: "F16" })), inSmall);
});

test("a worker delivers no byte that is damaged, cut off or no longer there", async () => {
  using at = scratch();
  using _ = await eagerPool();
  await sign(at("m"), WEIGHTS, { checksums: true });
  writeFileSync(at("bad"), flipped(readFileSync(at("m")), 70_000));
  await assert.rejects(verified(open(at("bad")), { checksums: true }).read({ dtype: "F64" }), {
    code: "integrity",
    tensor: "w",
  });

  const bytes = serialize(WEIGHTS);
  const free = () => bytes.length > 0 && bytes.buffer.transfer(0);
  await assert.rejects(deserialize(bytes).read({ dtype: "F64", onProgress: free }), /transferred/);
  await assert.rejects(open(at("m")).read({ dtype: "F64", onProgress: () => truncateSync(at("m"), 1e6) }), {
    code: "file-changed",
  });
});

test("timers run during a job, and an aborted one settles with no task under way", async () => {
  using _ = await eagerPool();
  const model = deserialize(serialize({ w: new Float32Array(3e7) }));
  const stop = new AbortController();
  let turns = 0;
  const turn = () => turns++ < 3 ? setImmediate(turn) : stop.abort(new Error("enough"));
  turn();
  await assert.rejects(model.read({ dtype: "F64", signal: stop.signal }), /enough/);
  const settled = { ...pool.counts };
  await new Promise((resolve) => setTimeout(resolve, 30));
  assert.deepEqual(pool.counts, settled);
});

test("a small read reports progress, names a fault, stops, and lets timers run", async () => {
  using at = scratch();
  await save(at("m"), { a: f32([2, 2], [1, 2, 3, 4]), none: f32([0], []), b: f32([1], [1e9]) });
  using model = open(at("m"));
  const reports = [];
  const tensors = await model.read({ dtype: "F64", slices: { a: [null, 1] }, onProgress: (at) => reports.push(at) });
  assert.deepEqual(Array.from(tensors, ([name, { data }]) => [name, [...data]]).sort(), [
    ["a", [2, 4]],
    ["b", [1e9]],
    ["none", []],
  ]);
  assert.deepEqual(reports, [{ doneBytes: 24, totalBytes: 24 }]);
  await assert.rejects(model.read({ dtype: "F16" }), { code: "out-of-range", tensor: "b" });

  const stop = new AbortController();
  const reading = model.read({ signal: stop.signal });
  stop.abort(new Error("enough"));
  await assert.rejects(reading, /enough/);

  let hasRun = false;
  setTimeout(() => {
    hasRun = true;
  });
  for (let reads = 0; !hasRun; reads++) assert(reads < 1e5 && await model.read());
});
