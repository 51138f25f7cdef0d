import assert from "node:assert/strict";
import { Buffer } from "node:buffer";
import { readFileSync, truncateSync, writeFileSync } from "node:fs";
import { test } from "node:test";
import { deserialize, open, save, serialize, Tensor } from "../../mod.ts";
import { diff, openMended, statistics } from "../../src/ops/mod.ts";
import { formatValues } from "../../src/ops/numpy_text.ts";
import { preview } from "../../src/ops/preview.ts";
import { summarize } from "../../src/ops/inspect/summary.ts";
import { foldLayers } from "../../src/ops/inspect/fold.ts";
import { compareNames } from "../../src/ops/name_order.ts";
import { assertSameBytes, counting, entry, f32, misalignedFile, noise, rawFile, scratch } from "../support.ts";

const modelOf = (tensors, metadata = {}) => deserialize(serialize(tensors, { metadata }));

test("names sort naturally", () => {
  const names = ["a", "h.1", "h.1.x", "h.2", "h.10", "h.10.a", "h.19", "h.100", "h.x", "h1"];
  assert.deepEqual(names.toReversed().sort(compareNames), names);
});

test("folded layers stand for exactly the tensors that exist", () => {
  const names = ["l.0.e.0", "l.0.e.1", "l.1.e.0", "l.1.e.1", "l.2.e.0", "l.4.e.0", "l.4.e.1", "v.01", "v.02"];
  const model = modelOf([...names.map((name) => [name, f32([1], [0])]), ["l.3.e.0", f32([2], [0, 0])]]);
  assert.deepEqual(
    foldLayers(summarize([...model.keys()].map((name) => model.info(name))).tensors).map(({ name, count }) =>
      `${name} ${count}`
    ),
    [
      "l.{0..1,4}.e.{0..1} 6",
      "l.2.e.0 1",
      "l.3.e.0 1",
      "v.01 1",
      "v.02 1",
    ],
  );
});

test("statistics on the pool agree with those of each tensor", async () => {
  using at = scratch();
  const tensors = {
    wild: noise("F16", [30e6 + 1]),
    ids: noise("I32", [5e6]),
    six: noise("F6_E3M2", [9e6]),
    none: f32([0], []),
  };
  await save(at("m"), tensors);
  using model = open(at("m"));
  const results = await statistics(model);
  for (const [name, tensor] of Object.entries(tensors)) {
    const { mean, std, ...exact } = tensor.stats();
    const { mean: pooledMean, std: pooledStd, ...pooled } = results.get(name);
    assert.deepEqual(pooled, exact);
    if (name !== "none") assert(Math.abs(pooledMean - mean) < 1e-9 * std && Math.abs(pooledStd - std) < 1e-9 * std);
  }
});

test("diff() finds every kind of difference", async () => {
  const i64 = (value) => new Tensor("I64", [1], new BigInt64Array([value]));
  const shared = { same: f32([2], [NaN, 1]) };
  const left = modelOf({
    ...shared,
    gone: f32([], [1]),
    shape: f32([1], [1]),
    type: f32([1], [1]),
    values: f32([5], [1, 2, NaN, Infinity, 0]),
    wide: i64(2n ** 60n),
    zero: f32([1], [0]),
  }, { a: "1" });
  const right = modelOf({
    ...shared,
    new: f32([], [1]),
    shape: f32([], [1]),
    type: f32([1], [1]).to("F16"),
    values: f32([5], [1, 3, 1, Infinity, 3]),
    wide: i64(2n ** 60n + 1n),
    zero: f32([1], [-0]),
  }, { a: "2" });
  const { equal, tensors, metadata } = await diff(left, right);
  const byName = Object.fromEntries(tensors.map((row) => [row.name, row]));
  assert.deepEqual([equal, Object.keys(byName)], [false, ["gone", "new", "shape", "type", "values", "wide", "zero"]]);
  assert.deepEqual(metadata, [{ key: "a", left: "1", right: "2" }]);
  const { relativeError, cosine, ...counts } = byName.values.values;
  assert.deepEqual([relativeError, cosine].map((value) => value.toFixed(5)), ["1.41421", "0.71818"]);
  assert.deepEqual(counts, { count: 5, differing: 3, beyondTolerance: 3, notFinite: 1, max: 3, mean: 1 });
  assert.equal(byName.wide.values.max, 1);
  const tolerated = async (options) =>
    (await diff(left, right, options)).tensors.filter((row) => row.tolerated).map(({ name }) => name);
  assert.deepEqual(await tolerated({}), []);
  assert.deepEqual(await tolerated({ atol: Infinity, ignoreDtype: true }), ["type", "wide", "zero"]);
  assert.equal((await diff(left, right, { headersOnly: true })).tensors.length, 4);
});

test("diff() on the pool finds one changed value, and compares across dtypes", async () => {
  using at = scratch();
  const w = counting("F32", [12e6 + 1]);
  await save(at("a"), { w });
  w.data[12e6] += 2;
  await save(at("b"), { w });
  using a = open(at("a"));
  using b = open(at("b"));
  assert.deepEqual((await diff(a, b)).tensors.map(({ values }) => [values.differing, values.max]), [[1, 2]]);
  assert.equal((await diff(a, b, { atol: 2 })).equal, true);
  assert.equal((await diff(a, a.select({ dtype: "BF16" }), { ignoreDtype: true, rtol: 2 ** -8 })).equal, true);
  assert.equal((await diff(a, a.select({ dtype: "BF16" }), { ignoreDtype: true, rtol: 2 ** -10 })).equal, false);
});

test("a preview of a large tensor shows the ends of each axis", async () => {
  const text = formatValues(await preview(modelOf({ w: counting("I32", [2, 1e6]) }), "w"));
  assert.equal(
    text,
    "[[      0       1       2 ...  999997  999998  999999]\n [1000000 1000001 1000002 ... 1999997 1999998 1999999]]",
  );
});

const u8 = (...values) => new Tensor("U8", [values.length], Uint8Array.from(values));
const DAMAGE = {
  "trailing bytes": [rawFile({ w: entry("U8", [1], 0, 1) }, 4), { w: u8(7) }, /3 trailing/],
  "NUL padding": [rawFile(`${JSON.stringify({ w: entry("U8", [1], 0, 1) })} \0\0`, 1), { w: u8(7) }, /NUL/],
  "a gap": [rawFile({ w: entry("U8", [1], 2, 3) }, Buffer.from([1, 2, 3])), { w: u8(3) }, /gap of 2/],
  "shared ranges": [rawFile({ a: entry("U8", [2], 0, 2), b: entry("U8", [2], 0, 2) }, Buffer.from([1, 2])), {
    a: u8(1, 2),
    b: u8(1, 2),
  }, /"b".*"a"/],
  "misalignment": [
    misalignedFile({ w: entry("F32", [1], 0, 4) }, f32([1], [5]).bytes),
    { w: f32([1], [5]) },
    /aligned "w"/,
  ],
  "loose metadata": [
    rawFile('{"__metadata__":{"seed":12345678901234567890,"args":{"lr":1.0}}}'),
    {},
    /"seed", "args"/,
    { seed: "12345678901234567890", args: '{"lr":1.0}' },
  ],
};

for (const [what, [bytes, tensors, change, metadata]] of Object.entries(DAMAGE)) {
  test(`openMended() mends ${what}`, async () => {
    using at = scratch();
    writeFileSync(at("m"), bytes);
    const { model, changes } = openMended(at("m"));
    await save(at("out"), model);
    model.close();
    assert.equal(changes.length, 1);
    assert.match(changes[0].change, change);
    assertSameBytes(readFileSync(at("out")), serialize(tensors, { metadata }));
  });
}

test("openMended() invents nothing, and salvages whole tensors on request", async () => {
  using at = scratch();
  const { files } = await save(at("set"), { a: u8(1), b: u8(2), c: u8(3, 3), d: u8(4) }, { maxShardSize: 4 });
  truncateSync(files[0], readFileSync(files[0]).length - 1);
  assert.throws(() => openMended(at("set")), { code: "truncated", message: /salvage the 2 of 3/ });
  const { model, lost } = openMended(at("set"), { salvage: true });
  assert.deepEqual(lost, ["c"]);
  assertSameBytes(serialize(model), serialize({ a: u8(1), b: u8(2), d: u8(4) }));
  model.close();
  writeFileSync(at("m"), rawFile({ w: entry("U8", [3], 0, 2) }, 2));
  assert.throws(() => openMended(at("m")), { code: "invalid-layout" });
});
