// What viewer.test.ts does with quantized models.
import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { open, save, Tensor } from "../../mod.ts";
import { quantize, saveModel } from "../../src/ops/mod.ts";
import { serve } from "../server.ts";
import { counting, f32 } from "../support.ts";
import { allowPages } from "./browser_support.ts";

const WEIGHT = "layers.0.up.weight";
const SCHEMES = {
  W4A16: "compressed-tensors INT4",
  NVFP4A16: "compressed-tensors NVFP4",
  FP8_BLOCK: "F8_E4M3 with a scale for each block of 128 by 128",
};

export async function makeQuantizedModels(at) {
  const values = Array.from({ length: 64 * 256 }, (_, i) => Math.sin(i * i) / 50);
  await save(at("plain.safetensors"), { [WEIGHT]: f32([64, 256], values), "norm.weight": counting("F32", [64]) });
  using plain = open(at("plain.safetensors"));
  for (const scheme in SCHEMES) await saveModel(at(`${scheme}/`), await quantize(plain, { scheme }));
  // Every code is 3, and every zero point is 1, which GPTQ stores as 0.
  await save(at("gptq/model.safetensors"), {
    "up.qweight": new Tensor("I32", [4, 8], new Int32Array(32).fill(0x33333333)),
    "up.qzeros": new Tensor("I32", [1, 1], Int32Array.of(0)),
    "up.scales": f32([1, 8], [1, 2, 3, 4, 5, 6, 7, 8]).to("F16"),
  });
  at.put({ "gptq/config.json": '{"quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": 32}}' });
}

export const QUANTIZED_JOBS = {
  async "a quantized model has the parameters of its original, and the values that stats gives"({ user, at }) {
    for (const [folder, scheme] of Object.entries(SCHEMES)) {
      await user.pick(`${folder}/`);
      await user.see(`Quantized: ${scheme} (1 weight)`);
      await user.see("16,448 parameters");
      await user.find(WEIGHT);
      await user.see("Measured all 16,384 dequantized values");
      const { Min, Max, Mean, Std } = await user.facts();
      const [{ min, max, mean, std }] = at.json(`stats ${folder} --dequantize --filter up`).tensors;
      assert.deepEqual([Min, Max, Mean, Std].map(Number), [min, max, mean, std].map((value) => +value.toPrecision(6)));
    }
    await user.look("quantized");
    await user.find(`${WEIGHT}_scale`);
    await user.see(`It belongs to the quantized weight ${WEIGHT}`);
    await user.pick("plain.safetensors");
    await user.see("2 tensors, 16,448 parameters");
    assert.equal(await user.text("#quantization"), "");
  },

  async "codes that cannot be decoded are never shown as values"({ page, user }) {
    await user.pick("gptq/model.safetensors");
    await user.see("3 tensors, 256 parameters");
    await user.see("choose config.json along with the weights");
    await user.find("up");
    await user.see("Its values cannot be shown");
    assert.equal(await page.locator(".facts").count(), 0);
    await user.press("Measure its codes");
    await user.see("Measured all 32 codes, as stored");
    await user.look("codes");
    await user.pick("gptq/model.safetensors", "gptq/config.json");
    await user.see("Quantized: GPTQ INT4");
    await user.find("up.weight");
    await user.see("Measured all 256 dequantized values");
    const { Min, Max, Mean } = await user.facts();
    assert.deepEqual([Min, Max, Mean], ["2", "16", "9"]);
  },

  async "the download of a quantized weight includes its companions"({ user, at }) {
    const files = ["model.safetensors", "config.json"].map((name) => [name, readFileSync(at("gptq", name))]);
    await using server = await serve(Object.fromEntries(files), allowPages);
    await user.visit(server.url("model.safetensors"));
    await user.press("qweight GPTQ INT4 [8, 32] · 128 B");
    await user.see("downloads 148 B");
    await user.press("Download and measure");
    assert.equal((await user.facts()).Max, "16");
  },
};
