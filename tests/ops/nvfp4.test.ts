// The search for NVFP4's block scales.
import assert from "node:assert/strict";
import { test } from "node:test";
import { average, quantize } from "../../src/ops/mod.ts";
import { distance, samples } from "../gguf_blocks.ts";
import { modelOf } from "../small_models.ts";
import { f32, valuesOf } from "../support.ts";

const NAME = "model.layers.0.mlp.down_proj.weight";
const CODES = [0, 0.5, 1, 1.5, 2, 3, 4, 6];
/** The positive values of FP8. */
const SCALES = Array.from(
  { length: 126 },
  (_, i) => i < 7 ? (i + 1) / 512 : (8 + (i + 1) % 8) * 2 ** ((i + 1 >> 3) - 10),
);
// Rows of 7 groups, so that fours of them cross rows and some are left over.
const SAMPLES = new Map(samples([31, 112]));

const quantized = async (model) => modelOf(await (await quantize(model, { scheme: "NVFP4A16" })).read());
const decoded = (model) => model.select({ dequantize: true, dtype: "F32" }).get(NAME).data;
const nearest = (grid, value) => grid.reduce((a, b) => Math.abs(b - value) < Math.abs(a - value) ? b : a);

function errorOf(magnitudes, scale) {
  return distance(magnitudes, magnitudes.map((value) => scale * nearest(CODES, value / scale)));
}

test("the error is lower than with each largest magnitude at 6, and near that of the best scales in FP8", async () => {
  for (const kind of ["normal", "heavy tails", "huge outliers", "zero blocks", "positive", "tiny"]) {
    const { data } = SAMPLES.get(kind);
    const model = await quantized(modelOf({ [NAME]: SAMPLES.get(kind) }));
    const [global] = valuesOf(model.get(`${NAME}_global_scale`));
    const result = decoded(model);
    const errors = { ours: [], plain: [], least: [] };
    for (let at = 0; at < data.length; at += 16) {
      const magnitudes = Array.from(data.subarray(at, at + 16), (value) => Math.abs(value) * global);
      const ours = global * distance(data.subarray(at, at + 16), result.subarray(at, at + 16));
      const plain = errorOf(magnitudes, nearest(SCALES, Math.max(...magnitudes) / 6));
      // The search judges magnitudes of 8 bits.
      assert(ours <= plain + 0.01 * Math.max(...magnitudes), `${kind} at ${at}: ${ours} against ${plain}`);
      errors.ours.push(ours);
      errors.plain.push(plain);
      errors.least.push(Math.min(...SCALES.map((scale) => errorOf(magnitudes, scale))));
    }
    const [ours, plain, least] = Object.values(errors).map((all) => Math.hypot(...all));
    assert(ours < 1.03 * least && ours <= plain, `${kind}: ${ours} against ${least}`);
    if (kind === "normal") assert(ours < 0.89 * plain, `${ours} against ${plain}`);
  }
});

test("decoded values keep their grid when they are quantized again, also stochastically", async () => {
  for (const kind of ["normal", "uniform", "heavy tails", "outliers"]) {
    const base = await quantized(modelOf({ [NAME]: SAMPLES.get(kind) }));
    const values = decoded(base);
    const zeros = new Float32Array(values.length);
    const unchanged = average([base, modelOf({ [NAME]: f32([31, 112], zeros) })], { weights: [1, 1] });
    for (const source of [modelOf({ [NAME]: f32([31, 112], values) }), unchanged]) {
      assert(distance(values, decoded(await quantized(source))) < 1e-6 * distance(values, zeros), kind);
    }
  }
});
