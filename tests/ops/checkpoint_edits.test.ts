// Block merges, pruning and swapping a VAE: what users do to the checkpoints of image models.
import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { test } from "node:test";
import { deserialize, open, serialize } from "../../mod.ts";
import { average, merge } from "../../src/ops/mod.ts";
import { assertSameTensors, counting, f32, valuesOf, workplace } from "../support.ts";

const UNET = "model.diffusion_model.";
const filled = (shape, value) => f32(shape, Array(shape.reduce((a, b) => a * b, 1)).fill(value));
const modelOf = (tensors, metadata) => deserialize(serialize(tensors, { metadata }));
const read = (path) => open(path, { mmap: false });
const firstValues = (model) => Object.fromEntries(model.keys().map((name) => [name, valuesOf(model.get(name))[0]]));
const under = (prefix, tensors) => Object.fromEntries(Object.entries(tensors).map(([name, t]) => [prefix + name, t]));
const unet = (value) => under(UNET, { "input_blocks.0.w": filled([2], value), "middle_block.0.w": filled([2], value) });
const SCHEDULE = { alphas_cumprod: f32([2], [0.99915, 0.9983]), betas: f32([2], [0.00085, 0.00086]) };

test("average takes the weights of the first pattern that matches, and refuses a pattern that does nothing", () => {
  using at = workplace();
  at.put({
    a: serialize({ ...unet(8), "first_stage_model.w": filled([2], 3), [`${UNET}out.w`]: filled([9], 5) }),
    b: serialize({ ...unet(16), "extra.w": filled([2], 1), [`${UNET}out.w`]: filled([4], 7) }),
  });
  const own = "--weights first_stage*=1,0 --weights extra.*=1,0 --weights *.out.*=1,0";
  const report = at.cli(`average a b --weights 0.75,0.25 --weights *.middle_block.*=0,1 ${own} -o ab.safetensors`);
  assert.match(report, /Left out "extra.w"/);
  assert.deepEqual(firstValues(read(at("ab.safetensors"))), {
    [`${UNET}input_blocks.0.w`]: 10,
    [`${UNET}middle_block.0.w`]: 16,
    [`${UNET}out.w`]: 5,
    "first_stage_model.w": 3,
  });
  assert.match(at.cli(`average a b ${own} --weights *.midle*=0,1 -o no.safetensors`, 1), /No tensor matches/);
  assert.match(at.cli("average a b --weights *=1,0 --weights *.out.*=0,1 -o no.safetensors", 2), /Put it first/);
  assert.match(at.cli(`average a b ${own} --weights *.middle*=1 -o no.safetensors`, 2), /2 and 1 for "model/);
  assert.match(at.cli("average a b --weights *.out.*=1,0 -o no.safetensors", 1), /is in only one of/);
});

test("average takes bookkeeping from the first model, unrounded, and says when the samplers differ", async () => {
  const ids = "cond_stage_model.transformer.text_model.embeddings.position_ids";
  const first = {
    ...unet(8),
    ...SCHEDULE,
    [ids]: f32([2], [0, 76]),
    "model_ema.w": filled([2], 4),
    ztsnr: f32([0], []),
  };
  const second = {
    ...unet(16),
    alphas_cumprod: filled([2], 0),
    [ids]: counting("I64", [2]),
    "model_ema.decay": f32([], [1]),
    v_pred: f32([0], []),
  };
  const mean = average([modelOf(first), modelOf(second)], { weights: [0.5, 0.75], dtype: "BF16" });
  const halved = Object.entries({ ...unet(16), "model_ema.w": filled([2], 4) }).map((
    [name, t],
  ) => [name, t.to("BF16")]);
  assertSameTensors(await mean.read(), { ...first, ...Object.fromEntries(halved) });
  assert.match(mean.notes.join("\n"), /Left out "model_ema.decay".*"ztsnr".*has it.*"v_pred".*lacks it/s);

  const trained = [2, 4].map((value) => modelOf({ logvar: filled([1], value), "model_ema.w": filled([1], value) }));
  assert.deepEqual(firstValues(modelOf(average(trained))), { logvar: 3, "model_ema.w": 3 });
});

test("cast --prune drops an EMA if there is one, and never rounds the schedule", () => {
  using at = workplace();
  const ema = { "model_ema.diffusion_modelinput_blocks0w": filled([2], 1), "model_ema.decay": f32([], [1]) };
  at.put({
    full: serialize({ ...unet(8), ...SCHEDULE, ...ema }),
    plain: serialize({ ...unet(8), ...SCHEDULE }),
    only: serialize({ ...ema, "first_stage_model.w": filled([2], 1) }),
  });
  const halved = Object.fromEntries(Object.entries(unet(8)).map(([name, tensor]) => [name, tensor.to("BF16")]));
  for (const [input, note] of [["full", /Left out the EMA: 2 tensors/], ["plain", /no EMA/]]) {
    assert.match(at.cli(`cast ${input} --prune --dtype BF16 -o ${input}.safetensors`), note);
    assertSameTensors(read(at(`${input}.safetensors`)), { ...halved, ...SCHEDULE });
  }
  assert.match(at.cli("cast only --prune --dtype F16 -o no.safetensors", 1), /only copy/);
});

/** The layers of a VAE, natively and in diffusers. */
const VAE_LAYERS = [
  ["encoder.down.0.block.1.nin_shortcut", "encoder.down_blocks.0.resnets.1.conv_shortcut"],
  ["encoder.down.0.downsample.conv", "encoder.down_blocks.0.downsamplers.0.conv"],
  ["decoder.conv_in", "decoder.conv_in"],
  ["decoder.mid.block_2.conv1", "decoder.mid_block.resnets.1.conv1"],
  ["decoder.mid.attn_1.proj_out", "decoder.mid_block.attentions.0.to_out.0"],
  ["decoder.up.1.upsample.conv", "decoder.up_blocks.0.upsamplers.0.conv"],
  ["decoder.up.1.block.0.conv1", "decoder.up_blocks.0.resnets.0.conv1"],
  ["decoder.up.0.block.0.conv1", "decoder.up_blocks.1.resnets.0.conv1"],
  ["decoder.norm_out", "decoder.conv_norm_out"],
  ["post_quant_conv", "post_quant_conv"],
];
const [NATIVE, DIFFUSERS] = [0, 1];
const vae = (naming, first) =>
  Object.fromEntries(VAE_LAYERS.map((names, i) => {
    const shape = names[naming].includes("attentions") ? [2, 2] : [2, 2, 1, 1];
    return [`${names[naming]}.weight`, filled(shape, first + i)];
  }));

test("a VAE replaces that of a checkpoint under either naming, without its leftovers or its metadata", async () => {
  using at = workplace();
  for (const prefix of ["first_stage_model.", "vae."]) {
    for (const given of [vae(NATIVE, 50), vae(DIFFUSERS, 50), under("vae.", vae(DIFFUSERS, 50))]) {
      const leftovers = "decoder.conv_in.weight" in given ? { "loss.logvar": f32([], [0]) } : {};
      const checkpoint = modelOf({ ...unet(8), ...under(prefix, vae(NATIVE, 0)) }, { title: "checkpoint" });
      const lone = modelOf({ ...given, ...leftovers }, { architecture: "vae" });
      const merged = await merge(at("out"), [checkpoint, lone], { replace: true });
      assertSameTensors(read(at("out")), { ...unet(8), ...under(prefix, vae(NATIVE, 50)) });
      assert.equal(read(at("out")).metadata.architecture, undefined);
      assert.deepEqual([merged.replaced.length, merged.added], [VAE_LAYERS.length, []]);
    }
  }
});

test("a VAE that is built otherwise is refused, and a lone decoder leaves the encoder", async () => {
  using at = workplace();
  const swap = (tensors) =>
    merge(at("out"), [modelOf(under("vae.", vae(NATIVE, 0))), modelOf(tensors)], { replace: true });
  const without = (start) =>
    Object.fromEntries(Object.entries(vae(NATIVE, 50)).filter(([name]) => !name.startsWith(start)));
  await assert.rejects(
    swap({ ...vae(NATIVE, 50), "decoder.conv_in.weight": filled([2, 16, 1, 1], 0) }),
    /\[2, 16, 1, 1\]/,
  );
  await assert.rejects(swap({ ...vae(NATIVE, 50), "decoder.more.weight": filled([2], 0) }), /no place/);
  await assert.rejects(swap(without("decoder.up.0")), /nothing for "vae.decoder.up.0/);
  assert.match((await swap(without("encoder"))).notes.join(), /Kept "vae.encoder/);
  const models = [modelOf(unet(8)), modelOf(vae(NATIVE, 50))];
  await assert.rejects(merge(at("out"), models, { replace: true }), /no VAE to replace.*"first_stage_model."/);
});

test("a VAE under the older names of diffusers replaces all of one under the present names", async () => {
  using at = workplace();
  const older = Object.entries(vae(DIFFUSERS, 50)).map((
    [name, tensor],
  ) => [name.replace("to_out.0", "proj_attn"), tensor]);
  await merge(at("out"), [modelOf(vae(DIFFUSERS, 0)), modelOf(older)], { replace: true });
  assertSameTensors(read(at("out")), vae(DIFFUSERS, 50));
});

test("the advice for a pipeline swaps its VAE", () => {
  using at = workplace();
  at.put({
    "p/model_index.json": JSON.stringify({
      _class_name: "StableDiffusionPipeline",
      vae: ["diffusers", "AutoencoderKL"],
    }),
    "p/vae/config.json": JSON.stringify({ _class_name: "AutoencoderKL" }),
    "p/vae/diffusion_pytorch_model.safetensors": serialize(vae(DIFFUSERS, 0)),
    lone: serialize({ ...vae(NATIVE, 50), "model_ema.decay": f32([], [1]) }),
  });
  assert.match(at.cli("merge p lone --replace -o no/", 1), /name its folder "vae\/" as the first input/);
  assert.match(at.cli("merge p/vae lone --replace -o new/"), /Left out "model_ema.decay"/);
  assertSameTensors(read(at("new/diffusion_pytorch_model.safetensors")), vae(DIFFUSERS, 50));
  assert.match(readFileSync(at("new/config.json"), "utf8"), /AutoencoderKL/);
});
