import assert from "node:assert/strict";
import { readFileSync, rmSync } from "node:fs";
import { release } from "node:os";
import { test } from "node:test";
import { open, save, Tensor } from "../../mod.ts";
import { diff, statistics } from "../../src/ops/mod.ts";
import { assertSameTensors, counting, MAPPING, scratch } from "../support.ts";
import { eagerPool } from "./jobs.ts";

const [major, minor] = release().split(".").map(Number);
const SCANS = { skip: MAPPING.skip || major * 100 + minor < 607 };

function weights() {
  return { a: counting("F32", [700, 1024]), b: counting("F32", [3]), c: counting("F32", [900, 2048]) };
}

async function handedOut(path) {
  await save(path, weights());
  const model = open(path);
  for (const [, { bytes }] of model) void bytes;
  return model;
}

/** The bytes of the mapping of `path` that have been touched. */
function residentBytes(path) {
  const smaps = readFileSync("/proc/self/smaps", "utf8");
  return 1024 * Number(/^Rss:\s+(\d+)/m.exec(smaps.slice(smaps.indexOf(path)))[1]);
}

test("jobs take tensors that were handed out, and not edited, from the file", SCANS, async () => {
  using at = scratch();
  using model = await handedOut(at("m"));
  const { c } = weights();
  const names = ["c"];
  assertSameTensors(await model.read({ names, dtype: "F64" }), { c: c.to("F64") });
  assertSameTensors(await model.read({ names, slices: { c: [[null, null, -1], [5, 99]] } }), {
    c: c.slice([null, null, -1], [5, 99]),
  });
  assert.equal((await statistics(model.select({ names }))).get("c").max, c.stats().max);
  assert.equal(residentBytes(at("m")), 0);
});

test("an edit of one value reaches every job, wherever it lies", async () => {
  using at = scratch();
  using _ = await eagerPool();
  for (const index of [0, 1023, 65535, 65536, 1_000_001, 900 * 2048 - 1]) {
    using model = await handedOut(at(`m${index}`));
    const expected = weights();
    await model.read({ dtype: "F64" });
    model.get("c").data[index] = -7;
    expected.c.data[index] = -7;
    assertSameTensors(await model.read(), expected);
    const c = (await model.read({ dtype: "F64", slices: { c: [null, [null, null, -1]] } })).get("c");
    assertSameTensors({ c }, { c: expected.c.slice(null, [null, null, -1]).to("F64") });
    await save(at("out"), model.select({ dtype: "F64" }));
    using saved = open(at("out"));
    using stored = open(at(`m${index}`));
    assert.equal(saved.get("c").data[index], -7);
    assert.equal((await statistics(model)).get("c").min, -7);
    assert.deepEqual((await diff(model, stored)).tensors.map(({ values }) => values.differing), [1]);
  }
});

test("mapped tensors outlive their file, and do not take the bytes of its successor", MAPPING, async () => {
  using at = scratch();
  using model = await handedOut(at("m"));
  const { a, b, c } = weights();
  const widened = { a: a.to("F64"), b: b.to("F64"), c: c.to("F64") };
  await save(at("m"), { a, b, c: new Tensor("F32", c.shape, new Float32Array(c.data.length)) });
  // So many other files push the model's descriptor out.
  const others = Array.from({ length: 60 }, () => open(at("m")));
  assertSameTensors(await model.read({ dtype: "F64" }), widened);
  rmSync(at("m"));
  assertSameTensors(await model.read({ dtype: "F64" }), widened);
  assert.equal((await statistics(model)).get("c").max, c.stats().max);
  for (const other of others) other.close();
});
