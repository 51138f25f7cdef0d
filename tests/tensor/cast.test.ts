import assert from "node:assert/strict";
import { test } from "node:test";
import { deserialize, serialize, Tensor } from "../../mod.ts";
import { assertSameBytes, counting, f32, noise, valuesOf } from "../support.ts";

const f64 = (...values) => new Tensor("F64", [values.length], Float64Array.from(values));
const i64 = (...values) => new Tensor("I64", [values.length], BigInt64Array.from(values));
const SATURATE = { saturate: true };
/** The largest value of each small float that is encoded. */
const LARGEST = {
  F16: 65504,
  BF16: 255 * 2 ** 120,
  F8_E4M3: 448,
  F8_E5M2: 57344,
  F8_E4M3FNUZ: 240,
  F8_E5M2FNUZ: 57344,
};

function everyPattern(dtype) {
  const codes = dtype.includes("16") ? new Uint16Array(65536) : new Uint8Array(256);
  return new Tensor(dtype, [codes.length], codes.map((_, i) => i));
}

test("every F16 and BF16 pattern decodes to its value", () => {
  assert.deepEqual(valuesOf(everyPattern("F16")), [...everyPattern("F16").data]);
  assertSameBytes(
    everyPattern("BF16").to("F32").bytes,
    new Uint8Array(new Uint32Array(65536).map((_, i) => i << 16).buffer),
  );
});

test("the smallest types decode to the values of their specifications", () => {
  const decode = (dtype, count, ...bytes) => valuesOf(new Tensor(dtype, [count], Uint8Array.from(bytes)));
  assert.deepEqual(decode("F4", 6, 0x10, 0x87, 0xf5), [0, 0.5, 6, -0, 3, -6]);
  // The codes 1, 31, 8 and 63, from the lowest bit up.
  assert.deepEqual(decode("F6_E2M3", 4, 0xc1, 0x87, 0xfc), [0.125, 7.5, 1, -7.5]);
  assert.deepEqual(decode("F6_E3M2", 4, 0xc1, 0x87, 0xfc), [0.0625, 28, 0.5, -28]);
  assert.deepEqual(decode("F8_E8M0", 4, 0, 127, 254, 255), [2 ** -127, 1, 2 ** 127, NaN]);
  assert.deepEqual(decode("F8_E4M3", 4, 1, 0x7e, 0x7f, 0x80), [2 ** -9, 448, NaN, -0]);
  assert.deepEqual(decode("F8_E5M2", 4, 1, 0x7b, 0xfc, 0x7d), [2 ** -16, 57344, -Infinity, NaN]);
  assert.deepEqual(decode("F8_E4M3FNUZ", 3, 1, 0xff, 0x80), [2 ** -10, -240, NaN]);
  assert.deepEqual(decode("BOOL", 3, 0, 1, 9), [0, 1, 1]);
});

for (const [dtype, largest] of Object.entries(LARGEST)) {
  test(`${dtype} rounds once, to nearest even, around every midpoint`, () => {
    const values = valuesOf(everyPattern(dtype));
    const ladder = values.slice(0, values.indexOf(largest) + 1);
    for (const [from, nudge] of [["F32", 2 ** -23], ["F64", 2 ** -50]]) {
      const cases = ladder.slice(1).flatMap((high, code) => {
        const low = ladder[code];
        const middle = (low + high) / 2;
        const step = Math.max(middle * nudge, from === "F32" ? 2 ** -149 : 0);
        return [[high, high], [middle - step, low], [middle + step, high], [middle, code % 2 ? high : low]];
      }).flatMap(([input, output]) => [[input, output], [-input, output === 0 && dtype.endsWith("UZ") ? 0 : -output]]);
      const inputs = new Tensor("F64", [cases.length], Float64Array.from(cases, ([input]) => input)).to(from);
      assert.deepEqual(valuesOf(inputs.to(dtype)), cases.map(([, output]) => output));
    }
  });

  test(`${dtype} refuses or saturates a finite value that it cannot hold`, () => {
    const infinite = /^(B?F16|F8_E5M2)$/.test(dtype);
    for (const source of [f64(1, -1e300), f32([2], [1, -3.4e38])]) {
      assert.throws(() => source.to(dtype), {
        code: "out-of-range",
        message: /value -(1e\+300|3\.\d+e\+38) at element 1/,
      });
      assert.deepEqual(valuesOf(source.to(dtype, SATURATE)), [1, -largest]);
    }
    assert.deepEqual(valuesOf(f64(largest * 1.0001).to(dtype)), [largest]);
    assert.deepEqual(valuesOf(f64(NaN, -Infinity).to(dtype)), [NaN, infinite ? -Infinity : NaN]);
    assert.deepEqual(valuesOf(f64(NaN, -Infinity).to(dtype, SATURATE)), [NaN, infinite ? -Infinity : -largest]);
  });
}

test("the limit of a range is where rounding would leave it", () => {
  assert.deepEqual(valuesOf(f64(65519.999).to("F16")), [65504]);
  assert.throws(() => f64(65520).to("F16"), { code: "out-of-range" });
  assert.deepEqual(valuesOf(f64(464).to("F8_E4M3")), [448]);
  assert.throws(() => f64(464.001).to("F8_E4M3"), { code: "out-of-range" });
  assert.throws(() => f64(3.5e38).to("F32"), { code: "out-of-range" });
});

test("the short cut from BF16 to F16 equals the long way", () => {
  for (const tensor of [everyPattern("BF16"), noise("BF16", [50_001])]) {
    assert.deepEqual(valuesOf(tensor.to("F16", SATURATE)), valuesOf(tensor.to("F32").to("F16", SATURATE)));
  }
  assert.throws(() => everyPattern("BF16").to("F16"), { code: "out-of-range", message: /65536 at element 18304/ });
});

test("a NaN stays a NaN whatever its bits", () => {
  const nans = new Tensor("F32", [3], new Uint32Array([0x7f800001, 0xffffffff, 0x7fffffff]).buffer);
  for (const dtype of Object.keys(LARGEST)) assert.deepEqual(valuesOf(nans.to(dtype)), [NaN, NaN, NaN]);
});

test("integers keep their range and round once", () => {
  assert.deepEqual([...f64(-1.9, 2.9, -128.9).to("I8").data], [-1, 2, -128]);
  assert.deepEqual([...f64(-0.9, 2 ** 64 - 2048).to("U64").data], [0n, 2n ** 64n - 2048n]);
  for (const value of [128, -129, NaN, Infinity]) assert.throws(() => f64(value).to("I8"), { code: "out-of-range" });
  assert.throws(() => f64(2 ** 63).to("I64"), { code: "out-of-range" });
  assert.deepEqual([...f64(1e30, -1e30, NaN).to("I32", SATURATE).data], [2 ** 31 - 1, -(2 ** 31), 0]);
  assert.throws(() => i64(-(2n ** 62n) - 1n).to("U64"), { message: /-4611686018427387905/ });
  assert.deepEqual([...i64(-1n, 70000n).to("U16", SATURATE).data], [0, 65535]);
  assert.deepEqual([...new Tensor("U64", [1], new BigUint64Array([2n ** 63n])).to("I64", SATURATE).data], [
    2n ** 63n - 1n,
  ]);
  assert.deepEqual([...i64(2n ** 60n + 1n).to("U64").data], [2n ** 60n + 1n]);
  assert.deepEqual(valuesOf(i64(2n ** 60n + 2n ** 36n + 1n).to("F32")), [2 ** 60 + 2 ** 37]);
  assert.deepEqual([...f64(0, -0, 1e-300, NaN).to("BOOL").data], [0, 0, 1, 1]);
});

test("every length converts, and what an earlier cast left behind is not seen", () => {
  for (const length of [0, 1, 7, 15, 17, 16383, 16385]) {
    new Tensor("F32", [20_000], new Float32Array(20_000).fill(1e30)).to("F16", SATURATE);
    assert.deepEqual([...counting("F32", [length]).to("F16").data], Array.from({ length }, (_, i) => Math.f16round(i)));
  }
});

test("to() copies even without a change, and refuses casts that have no meaning", () => {
  const tensor = f32([1], [1]);
  tensor.to("F32").data[0] = 2;
  assert.equal(tensor.data[0], 1);
  for (const dtype of ["C64", "F4", "F6_E2M3", "F8_E8M0", "half"]) assert.throws(() => tensor.to(dtype), TypeError);
});

test("a selection of a selection rounds at each cast", async () => {
  const model = deserialize(serialize({ w: f32([1], [1.0001]) }));
  assert.deepEqual(valuesOf((await model.select({ dtype: "BF16" }).read({ dtype: "F32" })).get("w")), [1]);
});
