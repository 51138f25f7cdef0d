import assert from "node:assert/strict";
import { test } from "node:test";
import fc from "fast-check";
import { deserialize, DTYPES, serialize, Tensor } from "../../mod.ts";
import { counting, entry, f32, misalignedFile, noise, SEEDED, valuesOf } from "../support.ts";
import { sliceByIndices, sliceCase } from "../slicing.ts";

test("the constructor checks its arguments", () => {
  assert.throws(() => new Tensor("F32", [3], new Float32Array(2)), RangeError);
  assert.throws(() => new Tensor("I32", [2], new Float32Array(2)), TypeError);
  assert.throws(() => new Tensor("BF16", [2], new Float16Array(2)), TypeError);
  assert.throws(() => new Tensor("F32", [2], [1, 2]), TypeError);
  assert.throws(() => new Tensor("float32", [0], new Uint8Array()), TypeError);
  for (const shape of [[-1], [1.5], [NaN], [2 ** 53, 0]]) {
    assert.throws(() => new Tensor("U8", shape, new Uint8Array()), RangeError);
  }
  assert.throws(() => new Tensor("F4", [3], new Uint8Array(2)), RangeError);
  assert.deepEqual(valuesOf(new Tensor("BF16", [1], new Uint16Array([0x3fc0]))), [1.5]);
});

test("data gives values or throws, and never bit patterns", () => {
  const arrays = DTYPES.map((dtype) => {
    if (!/^(BF16|F8|F6_|F4)/.test(dtype)) return noise(dtype, [4]).data.constructor.name.replace("Array", "");
    assert.throws(() => noise(dtype, [4]).data, { name: "TypeError", message: /to\("F32"\).*bytes/ });
    return [];
  });
  assert.equal(
    arrays.flat().join(" "),
    "Uint8 Uint8 Int8 Int16 Uint16 Float16 Int32 Uint32 Float32 Float32 Float64 BigInt64 BigUint64",
  );
});

test("a tensor whose buffer was transferred is an error, not an empty tensor", () => {
  const tensor = f32([2], [1, 2]);
  tensor.data.buffer.transfer();
  for (const use of [() => tensor.data, () => tensor.bytes, () => serialize({ tensor })]) {
    assert.throws(use, /transferred/);
  }
});

test("no edit of a misaligned tensor is lost, whichever view it went through", () => {
  const model = deserialize(misalignedFile({ w: entry("I32", [4], 0, 16) }, new Uint8Array(16)));
  const tensor = model.get("w");
  const early = tensor.bytes;
  const tail = tensor.slice([3]);
  early[0] = 1;
  tensor.data[1] = 2;
  early[8] = 3;
  tail.data[0] = 4;
  assert.deepEqual([...deserialize(serialize(model)).get("w").data], [1, 2, 3, 4]);
  assert.deepEqual([...tensor.data], [1, 2, 3, 4]);
});

test("slices follow NumPy", () => {
  const tensor = counting("I16", [3, 4]);
  const sliced = (...specs) => [tensor.slice(...specs).shape, valuesOf(tensor.slice(...specs))];
  assert.deepEqual(sliced(-1, [1, 3]), [[2], [9, 10]]);
  assert.deepEqual(sliced(1, 2), [[], [6]]);
  assert.deepEqual(sliced([null, null, -2], [-1, 0, -2]), [[2, 2], [11, 9, 3, 1]]);
  assert.deepEqual(sliced([2, 1, 2]), [[0, 4], []]);
  assert.deepEqual(sliced([-99, 99], 0), [[3], [0, 4, 8]]);
  for (const specs of [[3], [-4], [0, 0, 0], [[0, 1, 0]], [0.5]]) {
    assert.throws(() => tensor.slice(...specs), RangeError);
  }
  assert.throws(() => tensor.slice("0:1"), TypeError);
});

test("any slice equals taking its elements one by one", () => {
  fc.assert(
    fc.property(fc.constantFrom("U8", "I16", "F32", "I64"), sliceCase(), (dtype, [shape, specs]) => {
      const tensor = noise(dtype, shape);
      const actual = tensor.slice(...specs);
      const expected = sliceByIndices(tensor, specs);
      assert.deepEqual([actual.shape, actual.bytes], [expected.shape, expected.bytes]);
    }),
    { ...SEEDED, numRuns: 2000 },
  );
});

test("a contiguous slice and a reshape are views", () => {
  const tensor = counting("F32", [3, 4]);
  tensor.slice([1, 3]).data[0] = -1;
  tensor.slice(2, [1, 3]).data[0] = -2;
  tensor.reshape([-1, 2]).slice(0).data[1] = -3;
  tensor.slice(null, 3).data[0] = -4;
  assert.deepEqual(valuesOf(tensor), [0, -3, 2, 3, -1, 5, 6, 7, 8, -2, 10, 11]);
  for (const shape of [[5], [-1, 5], [-1, -1], [-2, -6]]) assert.throws(() => tensor.reshape(shape), RangeError);
});

test("types below a byte slice on byte boundaries only", () => {
  const tensor = new Tensor("F4", [2, 4], new Uint8Array([0x10, 0x32, 0x54, 0x76]));
  assert.deepEqual(valuesOf(tensor.slice(null, [2, 4])), [1, 1.5, 4, 6]);
  for (const spec of [[1, 3], [0, 4, 2], 0]) assert.throws(() => tensor.slice(null, spec), /inside a byte/);
});

test("take() copies rows, casts them, and fills a given buffer", () => {
  const table = counting("BF16", [5, 2]);
  assert.deepEqual(valuesOf(table.take([4, -5, 4])), [8, 9, 0, 1, 8, 9]);
  assert.deepEqual(table.take([], { dtype: "F32" }).shape, [0, 2]);
  const out = f32([2, 2], [0, 0, 0, 0]);
  assert.equal(table.take(new BigInt64Array([1n, 2n]), { out }), out);
  assert.deepEqual(table.take([3], { out }).shape, [1, 2]);
  assert.deepEqual(valuesOf(out), [6, 7, 4, 5]);
  const floats = new Float32Array(2);
  table.take([1], { dtype: "F32", out: floats });
  assert.deepEqual([...floats], [2, 3]);
  for (const rows of [[5], [0.5], [NaN], [0, 1]]) {
    assert.throws(() => table.take(rows, { dtype: "F32", out: floats }), RangeError);
  }
  assert.deepEqual([...floats], [2, 3]);
});

test("take() is right for rows that cross blocks", () => {
  const table = counting("I32", [4, 10_007]);
  const taken = table.take([3, 0, 2], { dtype: "F64" });
  assert.deepEqual(valuesOf(taken), [3, 0, 2].flatMap((row) => valuesOf(table.slice(row))));
});

test("stats() counts what is not finite, and describes the rest", () => {
  assert.deepEqual(f32([7], [NaN, 1, -Infinity, -0, 3, Infinity, 0]).stats(), {
    count: 7,
    min: -0,
    max: 3,
    mean: 1,
    std: Math.sqrt(1.5),
    nans: 1,
    infinities: 2,
    zeros: 2,
  });
  assert.deepEqual(f32([0], []).stats(), {
    count: 0,
    min: NaN,
    max: NaN,
    mean: NaN,
    std: NaN,
    nans: 0,
    infinities: 0,
    zeros: 0,
  });
  assert.equal(f32([1], [0]).stats().zeros, 1);
  assert.equal(new Tensor("C64", [1], new Float32Array([1, NaN])).stats().nans, 1);
});

test("stats() stays exact far from zero, across blocks", () => {
  const n = 100_001;
  const { mean, std, min, max } = new Tensor("F64", [n], new Float64Array(n).map((_, i) => 1e12 + i)).stats();
  assert.deepEqual([min, max], [1e12, 1e12 + n - 1]);
  assert(Math.abs(mean - (1e12 + 50_000)) < 1e-3);
  assert(Math.abs(std / Math.sqrt((n * n - 1) / 12) - 1) < 1e-9);
});

test("take() into a typed array gives its dtype, unless that array holds the source's own bytes or bits", () => {
  const half = counting("BF16", [3, 2]);
  const wide = half.to("F32");
  for (const dtype of ["F16", "F32", "F64", "I8", "I16", "I32", "U32", "I64", "U64"]) {
    const out = counting(dtype, [5]).data;
    const rows = half.take([2, 0], { out });
    assert.deepEqual([rows.dtype, rows.shape, Array.from(out, Number)], [dtype, [2, 2], [4, 5, 0, 1, 4]]);
  }
  assert.deepEqual([...wide.take([2], { out: new Uint16Array(2) }).data], [4, 5]);
  assert.deepEqual(half.take([2], { out: new Uint16Array(2) }).bytes, half.slice(2).bytes);
  assert.deepEqual([...wide.take([2], { out: new Uint8Array(8) }).data], [4, 5]);
  assert.equal(new Tensor("C64", [3], wide.data).take([2], { out: new Float32Array(2) }).dtype, "C64");
  assert.throws(() => half.take([0], { dtype: "F64", out: new Float32Array(4) }), TypeError);
});
