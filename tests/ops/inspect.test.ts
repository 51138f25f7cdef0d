import assert from "node:assert/strict";
import { test } from "node:test";
import { serialize, Tensor } from "../../mod.ts";
import { combineStatistics, inspectModel, openModel } from "../../src/browser.ts";
import { SAMPLES } from "../blobs.ts";
import { f32, noise, workplace } from "../support.ts";

const shape = (...lengths) => new Tensor("I64", [2], BigInt64Array.from(lengths, BigInt));

/** Weights of 64 by 128 that cannot be decoded with no configuration, by the scheme that their shapes show. */
const UNDECODABLE = [
  ["GPTQ or AWQ INT4", { qweight: ["I32", 16, 64], qzeros: ["I32", 2, 8], scales: ["F16", 2, 64] }],
  ["GPTQ or AWQ INT4", { qweight: ["I32", 128, 8], qzeros: ["I32", 2, 8], scales: ["F16", 2, 64] }],
  ["GPTQ or AWQ INT3", { qweight: ["I32", 12, 64], qzeros: ["I32", 2, 6], scales: ["F16", 2, 64] }],
  ["compressed-tensors INT3", {
    weight_packed: ["I32", 64, 12],
    weight_scale: ["F32", 64, 1],
    weight_shape: shape(64, 128),
    weight_rotation: ["F32", 8, 8],
  }],
  ["NVFP4", { weight: ["U8", 64, 64], weight_scale: ["F8_E4M3", 64, 8], weight_scale_2: ["F32"] }],
  [undefined, { weight: ["F8_E4M3", 64, 128], weight_scale: ["F32", 2, 1, 2, 1] }],
];

function fileOf(layer) {
  return serialize(
    Object.entries(layer).map(([leaf, given]) => [
      `a.${leaf}`,
      given instanceof Tensor ? given : noise(given[0], given.slice(1)),
    ]),
  );
}

const inspected = async (layer) => inspectModel(await openModel(new Blob([fileOf(layer)])));

test("a weight that cannot be decoded counts its values, where its companions give the width of a code", async () => {
  for (const [scheme, layer] of UNDECODABLE) {
    const { totals, weights, companions } = await inspected(layer);
    const [weight] = weights.values();
    assert.deepEqual([weight.scheme, totals.parameters, totals.isLowerBound], [scheme, 64 * 128, undefined]);
    assert.equal(typeof weight.obstacle, "string");
    assert.deepEqual([...companions.keys()].sort(), Object.keys(layer).slice(1).map((leaf) => `a.${leaf}`).sort());
  }
});

test("a count that nothing confirms is given as a lower bound", async () => {
  using at = workplace();
  const mlx = { weight: ["U32", 64, 16], scales: ["F16", 64, 2], biases: ["F16", 64, 2] };
  const falseShape = { weight_packed: ["I32", 64, 16], weight_scale: ["F32", 64, 1], weight_shape: shape(1e6, 1e6) };
  for (const layer of [mlx, falseShape, { qweight: ["I32", 16, 64] }]) {
    const { parameters, isLowerBound } = (await inspected(layer)).totals;
    assert.deepEqual([parameters, isLowerBound], [1024, true]);
  }
  at.put({ "model.safetensors": fileOf(mlx) });
  assert.match(at.cli("inspect ."), /3 tensors, at least 1,024 parameters/);
  at.put({ "config.json": '{"quantization": {"bits": 4, "group_size": 64}}' });
  assert.match(at.cli("inspect ."), /3 tensors, 8,192 parameters/);
});

test("a scale for a block is not called one for a row or a tensor", async () => {
  const schemeOf = async (scales, config) => {
    const layer = { weight: ["F8_E4M3", 256, 128], weight_scale: ["F32", ...scales] };
    const files = [["model.safetensors", fileOf(layer)], [
      "config.json",
      JSON.stringify({ quantization_config: config }),
    ]];
    const model = await openModel(files.map(([name, content]) => [name, new Blob([content])]));
    return inspectModel(model).weights.get("a.weight").scheme.replace("F8_E4M3 with a scale for each ", "");
  };
  const blocks = { quant_method: "fp8", weight_block_size: [128, 128] };
  assert.equal(await schemeOf([2, 1], blocks), "block of 128 by 128");
  assert.equal(await schemeOf([2, 1]), "block of 128 by 128");
  assert.equal(await schemeOf([256, 1]), "row");
  assert.equal(await schemeOf([], blocks), "tensor");
});

test("stats and show say when they print codes", () => {
  using at = workplace();
  at.put({ m: serialize({ "a.weight": f32([1, 2], [1, 2]).to("F8_E4M3"), "a.weight_scale": f32([], [3]) }) });
  for (const line of ["stats m", "show m a.weight"]) {
    assert.match(at.cli(line), /"a\.weight" are quantized codes/);
    assert.doesNotMatch(at.cli(`${line} --dequantize`), /codes/);
  }
  assert.doesNotMatch(at.cli("show m a.weight_scale"), /codes/);
  at.put(SAMPLES.GGUF);
  assert.match(at.cli("show m.gguf q", 1), /For its values, add --dequantize/);
  assert.match(at.cli("show m.gguf q --dequantize"), /F32 \[2, 32\]/);
});

test("the statistics of pieces combine to those of the whole", () => {
  const pieces = [[], [NaN], [1, 0], [3, 8, -Infinity]].map((values) => f32([values.length], values).stats());
  const whole = { count: 6, min: 0, max: 8, mean: 3, std: Math.sqrt(9.5), nans: 1, infinities: 1, zeros: 1 };
  assert.deepEqual(combineStatistics(pieces), whole);
});
