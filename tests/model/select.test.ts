import assert from "node:assert/strict";
import { test } from "node:test";
import { deserialize, serialize, Tensor } from "../../mod.ts";
import { counting, f32, noise, valuesOf } from "../support.ts";

const modelOf = (tensors) => deserialize(serialize(tensors));
const dtypesOf = (model) => Object.fromEntries(model.keys().map((name) => [name, model.info(name).dtype]));
const ones = (shape) => f32(shape, Array(shape.reduce((a, b) => a * b, 1)).fill(1)).to("F8_E4M3");

test("names, slices and rename change only the description", () => {
  const model = modelOf({ a: counting("F32", [4, 2]), b: f32([], [1]), c: f32([], [2]) });
  const part = model.select({ names: ["c", "a"], slices: { a: [[1, 3]] }, dtype: "F16", rename: { a: "x" } });
  assert.deepEqual([...part.keys()], ["c", "x"]);
  assert.deepEqual([part.info("x").shape, part.info("x").byteLength, model.info("a").shape], [[2, 2], 8, [4, 2]]);
  for (
    const options of [{ names: ["d"] }, { slices: { d: [] } }, { dtype: { d: "F16" } }, {
      rename: new Map([["d", "e"]]),
    }]
  ) {
    assert.throws(() => model.select(options), { code: "tensor-not-found" });
  }
  assert.throws(() => model.select({ rename: { a: "b" } }), { code: "duplicate-name" });
  assert.throws(() => model.select({ slices: { a: [4] } }), { name: "RangeError", message: /"a"/ });
  assert.throws(() => model.select({ names: "a" }), TypeError);
});

test("the ranks' shares make up each tensor, even where it does not divide", async () => {
  const model = modelOf({ rows: counting("F32", [5, 2]), columns: counting("F32", [2, 2]), norm: f32([1], [7]) });
  const shares = await Promise.all(
    [0, 1, 2].map((rank) => model.read({ split: { rank, worldSize: 3, axis: { rows: 0, columns: -1 } } })),
  );
  const all = (name) => shares.map((share) => valuesOf(share.get(name)));
  assert.deepEqual(all("rows"), [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]);
  assert.deepEqual(all("columns"), [[0, 2], [1, 3], []]);
  assert.deepEqual(all("norm"), [[7], [7], [7]]);
  assert.deepEqual(model.select({ split: { rank: 1, worldSize: 2, axis: 1 } }).info("norm").shape, [1]);
  for (
    const split of [{ rank: 2, worldSize: 2, axis: 0 }, { rank: NaN, worldSize: 2, axis: 0 }, {
      rank: 0,
      worldSize: 2,
      axis: () => 1,
    }]
  ) {
    assert.throws(() => model.select({ split }), RangeError);
  }
});

test("a model-wide dtype touches wide floats only, and no quantization scale", () => {
  const one = f32([], [1]);
  const cast = { "a.weight": one, logit_scale: one, "norm.scale": one, layer_scale: one, "q.bias": one };
  const kept = {
    ids: counting("I64", [2]),
    "q.weight": ones([1]),
    "q.weight_scale": one,
    "q.input_scale": one,
    "r.weight_scale_inv": one,
    "s.scale_weight": one,
    "t.qweight": counting("I32", [1]),
    "t.scales": one,
    "attn.k_scale": one,
    "u.weight": ones([1]),
    "u.scale": one,
  };
  const model = modelOf({ ...cast, ...kept });
  const expected = { ...dtypesOf(model), ...Object.fromEntries(Object.keys(cast).map((name) => [name, "BF16"])) };
  assert.deepEqual(dtypesOf(model.select({ dtype: "BF16" })), expected);
  assert.equal(model.select({ dtype: "BF16", keep: (name) => name === "a.weight" }).info("a.weight").dtype, "F32");
  assert.equal(model.select({ dtype: (name) => name === "ids" ? "I32" : undefined }).info("ids").dtype, "I32");
});

test("a weight with a scale is not cast without it, however it is selected", async () => {
  const model = modelOf({ "l.weight": ones([2]), "l.scale_weight": f32([], [3]), bare: ones([1]) });
  const hidden = model.select({ names: ["l.weight"], rename: () => "x" });
  assert.throws(() => hidden.select({ dtype: () => "F32" }), {
    code: "scaled-weight",
    message: /l\.scale_weight.*dequantize/,
  });
  assert.deepEqual(valuesOf((await hidden.read({ dequantize: true })).get("x")), [3, 3]);
  assert.deepEqual(dtypesOf(model.select({ dequantize: true, dtype: "BF16" })), {
    "l.weight": "BF16",
    bare: "BF16",
  });
  assert.deepEqual(
    valuesOf((await model.select({ dequantize: true }).read({ dequantize: true, dtype: "F16" })).get("l.weight")),
    [3, 3],
  );
});

test("scales apply per tensor, per channel and per block, also to slices", async () => {
  const cases = [
    [[3, 5], [1], [3, 5]],
    [[3, 5], [3], [1, 5]],
    [[3, 5], [3, 1], [1, 5]],
    [[3, 5], [1, 5], [3, 1]],
    [[576, 300], [5, 3], [128, 128]],
    [[192, 256], [2, 2], [128, 128]],
    [[6, 64], [6, 2], [1, 32]],
    [[2, 8, 8], [2, 2, 2], [1, 4, 4]],
  ];
  for (const [shape, scaleShape, block] of cases) {
    const weight = noise("F8_E4M3", shape);
    const model = modelOf({ weight, weight_scale_inv: counting("BF16", scaleShape) });
    const factorAt = (flat) =>
      shape.reduce((index, length, axis) => {
        const coordinate = Math.floor(flat / shape.slice(axis + 1).reduce((a, b) => a * b, 1)) % length;
        return index * Math.ceil(length / block[axis]) + Math.floor(coordinate / block[axis]);
      }, 0);
    const expected = f32(shape, valuesOf(weight).map((value, flat) => value * factorAt(flat)));
    for (const specs of [[], [[1], [null, null, -3]], [-1], [null, 2]]) {
      const tensors = await model.read({ dequantize: true, slices: { weight: specs } });
      assert.deepEqual([...tensors.keys()], ["weight"]);
      assert.deepEqual(valuesOf(tensors.get("weight")), valuesOf(expected.slice(...specs)));
    }
  }
});

test("a scale that could be read two ways, or that needs more, is refused", async () => {
  const ambiguous = modelOf({ weight: ones([192, 192]), weight_scale: counting("F32", [2, 2]) });
  assert.throws(() => ambiguous.select({ dequantize: true }), { code: "scaled-weight", message: /96 or 128/ });
  const tensors = await ambiguous.read({ dequantize: { blockShape: [128, 128] } });
  assert.deepEqual(valuesOf(tensors.get("weight").slice(0, [127, 129])), [0, 1]);
  const one = f32([], [1]);
  for (
    const tensors of [
      { weight: ones([3, 5]), weight_scale: counting("F32", [4]) },
      { weight: counting("U8", [2]), weight_scale: one },
      { weight: counting("I8", [2]), weight_scale: one, weight_zero_point: one },
    ]
  ) assert.throws(() => modelOf(tensors).select({ dequantize: true }), { code: "scaled-weight" });
});

test("a scaled value that overflows is out of range", async () => {
  const model = modelOf({ weight: new Tensor("F8_E4M3", [1], new Uint8Array([0x7e])), weight_scale: f32([], [1e37]) });
  await assert.rejects(model.read({ dequantize: true }), { code: "out-of-range", message: /"weight"/ });
});
