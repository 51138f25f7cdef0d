// Which layers are quantized, for which loader, and how they are rounded.
import assert from "node:assert/strict";
import { existsSync, readdirSync, readFileSync } from "node:fs";
import { test } from "node:test";
import { open, serialize } from "../../mod.ts";
import { average, diff, mergeAdapters, quantize, saveModel } from "../../src/ops/mod.ts";
import {
  attention,
  configIn,
  folderOf,
  ignoredIn,
  layersUnder,
  llama,
  MIXTRAL,
  modelOf,
  wavy,
} from "../small_models.ts";
import { assertSameTensors, f32, valuesOf, workplace } from "../support.ts";

const L = "model.layers.0.";
const UNET = "model.diffusion_model.";
const ERRORS = {
  FP8_DYNAMIC: 0.03,
  FP8_BLOCK: 0.03,
  W8A8: 0.006,
  W4A16: 0.09,
  NVFP4A16: 0.12,
  MXFP4A16: 0.17,
  COMFY_FP8: 0.03,
  COMFY_INT8: 0.02,
};
const read = (path) => open(path, { mmap: false });
const quantizedIn = (model) =>
  [...model.keys()].filter((name) => name.endsWith(".weight_scale")).map((name) => name.slice(0, -13)).sort();
const refusal = (message) => ({ code: "unsupported-job", message });

/** Quantizes a model of `config` to the folder `out`. */
async function quantized(at, tensors, config, options) {
  at.put(folderOf("m", tensors, config));
  using model = read(at("m"));
  const result = await quantize(model, { scheme: "FP8_DYNAMIC", ...options });
  await saveModel(at("out/"), result);
  return { layers: quantizedIn(result), notes: result.notes.join("\n"), isIgnored: ignoredIn(at("out")) };
}

for (const [scheme, most] of Object.entries(ERRORS)) {
  test(`${scheme} decodes to near its input, in every dtype, and refuses a NaN`, async () => {
    const block = `${UNET}blocks.0.`;
    const tensors = {
      [`${block}q.weight`]: wavy([200, 256]),
      [`${block}k.weight`]: wavy([16, 256], 5),
      [`${block}o.weight`]: f32([4, 128], Array(512).fill(0)),
    };
    for (const dtype of ["BF16", "F16", "F32"]) {
      const base = modelOf(tensors).select({ dtype });
      const stored = modelOf(await quantize(base, { scheme }));
      const difference = await diff(base, stored.select({ dequantize: true }), { ignoreMetadata: true });
      const errors = difference.tensors.filter(({ values }) => values.differing > 0)
        .map(({ values }) => values.relativeError);
      assert(errors.length >= 2 && errors.every((error) => error < most && error > most / 10), `${dtype}: ${errors}`);
    }
    const damaged = modelOf({ [`${block}up.weight`]: f32([1, 128], Array(128).fill(1).with(77, NaN)) });
    await assert.rejects(async () => await (await quantize(damaged, { scheme })).read(), {
      code: "non-finite",
      tensor: `${block}up.weight`,
    });
  });

  test(`${scheme} keeps a weak change of a quantized model, and gives the same bytes each time`, async () => {
    const name = `${UNET}blocks.0.q.weight`;
    const base = modelOf(await quantize(modelOf({ [name]: wavy([512, 512]) }), { scheme }));
    const [up, down] = [
      wavy([512, 1], 0.1),
      f32([1, 512], Array.from({ length: 512 }, (_, i) => 0.1 * Math.cos(i ** 3))),
    ];
    const change = valuesOf(up).flatMap((row) => valuesOf(down).map((column) => row * column));
    const lora = modelOf({ "lora_unet_blocks_0_q.lora_up.weight": up, "lora_unet_blocks_0_q.lora_down.weight": down });
    const decoded = (model) => model.select({ dequantize: true }).get(name).data;
    const before = decoded(base);
    const sums = [
      await mergeAdapters(base, [{ model: lora }]),
      average([base, modelOf({ [name]: f32([512, 512], change) })], { weights: [1, 1] }),
    ];
    for (const sum of sums) {
      const tuned = await quantize(sum, { scheme });
      const after = decoded(modelOf(await tuned.read()));
      const kept = change.reduce((sum, x, i) => sum + x * (after[i] - before[i]), 0) /
        change.reduce((sum, x) => sum + x * x, 0);
      assert(Math.abs(kept - 1) < 0.1, `${kept} is left`);
      const codes = [...tuned.keys()].find((name) => /weight(_packed)?$/.test(name));
      assert.deepEqual(tuned.slice(codes, [301, 303]).bytes, tuned.get(codes).slice([301, 303]).bytes);
    }
  });
}

test("with no configuration, layers go by their names, and fused ones share a global scale", async () => {
  const tensors = {
    "model.embed_tokens.weight": wavy([8, 128]),
    [`${L}self_attn.q_proj.weight`]: wavy([200, 256]),
    [`${L}self_attn.k_proj.weight`]: wavy([16, 256], 5),
    [`${L}mlp.gate.weight`]: wavy([4, 128]),
    [`${L}mlp.odd.weight`]: wavy([4, 7]),
    "vision_tower.layers.0.self_attn.q_proj.weight": wavy([4, 128]),
  };
  const all = await quantize(modelOf(tensors), { scheme: "NVFP4A16" });
  assert.deepEqual(quantizedIn(all), [`${L}self_attn.k_proj`, `${L}self_attn.q_proj`]);
  for (const reason of [/embeddings/, /routers/, /widths/, /vision/, /no loader is promised/]) {
    assert.match(all.notes.join(), reason);
  }
  const [q, k] = ["q", "k"].map((name) => all.get(`${L}self_attn.${name}_proj.weight_global_scale`).data[0]);
  assert(q === k && Math.abs(q - 448 * 6 / 5) < 0.1);
  const some = await quantize(modelOf(tensors), {
    scheme: "NVFP4A16",
    keep: (name) => name.includes("k_proj"),
    include: (name) => name.includes(".gate."),
  });
  assert.deepEqual(quantizedIn(some), [`${L}mlp.gate`, `${L}self_attn.q_proj`]);
  assert.match(some.notes.join(), /fuses/);
  await assert.rejects(quantize(modelOf(tensors), { scheme: "W8A8", for: "vllm" }), refusal(/the option like/));
});

test("what was quantized with no configuration can be merged into and quantized again", () => {
  using at = workplace();
  const layer = `${L}mlp.up_proj`;
  at.put({
    "bare.safetensors": serialize({ [`${layer}.weight`]: wavy([4, 128]) }),
    "adapter/adapter_config.json": '{"r": 1, "lora_alpha": 1}',
    "adapter/adapter_model.safetensors": serialize({
      [`${layer}.lora_A.weight`]: wavy([1, 128]),
      [`${layer}.lora_B.weight`]: wavy([4, 1]),
    }),
  });
  at.cli("quantize bare.safetensors --scheme W4A16 -o w4/");
  at.cli("merge w4 --lora adapter --scheme FP8_DYNAMIC -o fp8/");
  using model = open(at("fp8"));
  assert.equal(model.get(`${layer}.weight`).dtype, "F8_E4M3");
});

test("a layer that is kept takes those that vLLM fuses with it along, and exactly those are ignored", async () => {
  using at = workplace();
  const keep = (name) => name === `${L}self_attn.k_proj.weight`;
  const all = Object.keys(llama()).map((name) => name.slice(0, -7)).sort();
  for (const [loader, count] of [[undefined, 11], ["transformers", 13]]) {
    const { layers, isIgnored } = await quantized(at, llama(), { model_type: "llama" }, { keep, for: loader });
    assert.equal(layers.length, count);
    assert.deepEqual(layers, all.filter((layer) => !isIgnored(layer)));
    for (const layer of ["lm_head", "score", "qa_outputs", "layers.0.self_attn.k_proj"]) {
      assert(isIgnored(layer), layer);
    }
  }
  at.cli("cast out --dequantize --dtype F32 -o back/");
  assert.deepEqual(configIn(at("back")), { model_type: "llama" });
});

test("ignore has the names after loading, the tied head, and the layers of the type's other classes", async () => {
  using at = workplace();
  const vit = layersUnder("vit.encoder.layer.", "0.intermediate.dense 1.intermediate.dense");
  const renamed = await quantized(at, vit, { model_type: "vit" }, { keep: (name) => name.includes(".0.") });
  assert.deepEqual(["vit.layers.0.mlp.fc1", "layers.0.mlp.fc1", "vit.layers.1.mlp.fc1"].map(renamed.isIgnored), [
    true,
    true,
    false,
  ]);

  const modern = await quantized(at, layersUnder("model.layers.0.", "attn.Wqkv mlp.Wi"), { model_type: "modernbert" });
  assert.deepEqual(["decoder", "head.dense", "classifier", `${L}mlp.Wi`].map(modern.isIgnored), [
    true,
    true,
    true,
    false,
  ]);

  const bert = await quantized(at, layersUnder("encoder.layer.0.", "output.dense"), { model_type: "bert" });
  const layers = ["pooler.dense", "bert.pooler.dense", "cls.predictions.decoder", "bert.encoder.layer.0.output.dense"];
  assert.deepEqual(layers.map(bert.isIgnored), [true, true, true, false]);
});

test("BERT's attention is ignored under the name that vLLM gives it, and only if it is left", async () => {
  using at = workplace();
  const tensors = layersUnder("bert.encoder.layer.0.", "attention.self.query attention.output.dense output.dense");
  for (const kept of ["query", "attention.output"]) {
    const { isIgnored } = await quantized(at, tensors, { model_type: "bert" }, { keep: (name) => name.includes(kept) });
    assert.equal(isIgnored("model.encoder.layer.0.attention.output.qkv_proj"), kept === "query");
  }
});

test("an inner model is taken for the type that the configuration gives it", async () => {
  using at = workplace();
  const tensors = {
    ...layersUnder("language_model.model.layers.0.", "self_attn.qkv_proj mlp.gate_up_proj"),
    ...attention("vision_tower.vision_model.encoder.layers.0."),
  };
  const config = { model_type: "llava", text_config: { model_type: "phi3" } };
  const { layers, isIgnored } = await quantized(at, tensors, config);
  assert.deepEqual(layers, ["mlp.gate_up_proj", "self_attn.qkv_proj"].map((name) => `language_model.${L}${name}`));
  assert(isIgnored("model.vision_tower.encoder.layers.0.self_attn.q_proj"));
  const unknown = { ...config, text_config: { model_type: "not_yet_invented" } };
  await assert.rejects(quantized(at, tensors, unknown), refusal(/no layer is left/));
});

test("experts are quantized, and what only vLLM loads must be asked for", async () => {
  using at = workplace();
  const mixtral = (options) => quantized(at, MIXTRAL, { model_type: "mixtral" }, options);
  const keep = (name) => name.includes("experts.1.w2");
  assert.equal((await mixtral({ scheme: "W4A16" })).layers.length, 10);
  for (
    const options of [{ scheme: "NVFP4A16" }, { scheme: "W8A8" }, { scheme: "FP8_BLOCK" }, { scheme: "W4A16", keep }]
  ) {
    await assert.rejects(mixtral(options), refusal(/for: "vllm"/));
    assert.match((await mixtral({ ...options, for: "vllm" })).notes, /for vLLM alone/);
  }
  const { layers, isIgnored } = await mixtral({ keep });
  assert.equal(layers.length, 4);
  assert(isIgnored(`${L}block_sparse_moe.experts.0.w1`) && isIgnored(`${L}mlp.experts.0.gate_proj`));
});

for (
  const [type, start, isTransposed, loader] of [
    ["llama4_text", `${L}feed_forward.experts.`, true],
    ["qwen3_moe", `${L}mlp.experts.`, false],
    ["qwen3_vl_moe", "model.language_model.layers.0.mlp.experts.", false, "vllm"],
  ]
) {
  test(`${type}: stacked experts are written one by one, and decode to a model that loads`, async () => {
    using at = workplace();
    const shaped = (rows, columns) => wavy(isTransposed ? [2, columns, rows] : [2, rows, columns]);
    const stacks = { [`${start}gate_up_proj`]: shaped(64, 16), [`${start}down_proj`]: shaped(16, 32) };
    const { layers } = await quantized(at, stacks, { model_type: type }, { for: loader });
    assert.deepEqual(
      layers,
      ["0", "1"].flatMap((i) => ["down", "gate", "up"].map((name) => `${start}${i}.${name}_proj`)),
    );
    const up = read(at("out")).select({ dequantize: true }).get(`${start}1.up_proj.weight`);
    const index = isTransposed ? 16 * 64 + 5 * 64 + 32 + 3 : 64 * 16 + (32 + 3) * 16 + 5;
    assert.deepEqual(up.shape, [32, 16]);
    assert(Math.abs(up.data[3 * 16 + 5] - Math.sin(index * index)) < 0.04);

    at.cli("cast out --dequantize --dtype F32 -o back/");
    if (type === "qwen3_moe") assert(read(at("back")).has(`${start}1.up_proj.weight`));
    else at.cli("diff m back --ignore-metadata --atol 0.04");
  });
}

test("stacks that transformers cannot take quantized are left, ignored for vLLM, and counted", async () => {
  using at = workplace();
  const start = `${L}block_sparse_moe.`;
  const stacks = {
    [`${start}input_linear.weight`]: wavy([2, 256, 128]),
    [`${start}output_linear.weight`]: wavy([2, 128, 128]),
  };
  const { layers, notes, isIgnored } = await quantized(at, { ...attention(L), ...stacks }, {
    model_type: "granitemoe",
  });
  assert.equal(layers.length, 4);
  assert(isIgnored(`${start}experts.0.gate_proj`));
  assert.match(notes, /40% of the model[^]*for: "vllm"/);
});

test("vLLM's rules for blocks and for single layers hold by default", async () => {
  using at = workplace();
  const tensors = {
    ...layersUnder(`${L}linear_attn.`, "in_proj_qkv in_proj_z"),
    ...layersUnder(`${L}linear_attn.`, "in_proj_b in_proj_a", [32, 128]),
  };
  const { layers } = await quantized(at, tensors, { model_type: "qwen3_5_text" }, { scheme: "FP8_BLOCK" });
  assert.deepEqual(layers, [`${L}linear_attn.in_proj_qkv`, `${L}linear_attn.in_proj_z`]);
  const indexer = layersUnder(`${L}self_attn.indexer.`, "weights_proj wk wq_b");
  for (const [scheme, expected] of [["FP8_DYNAMIC", ["wk", "wq_b"]], ["W4A16", ["wq_b"]]]) {
    const { layers } = await quantized(at, indexer, { model_type: "deepseek_v32" }, { scheme });
    assert.deepEqual(layers.map((name) => name.split(".").at(-1)), expected);
  }
});

test("the report names a group size that fits, and says when a model grows", () => {
  using at = workplace();
  at.put(folderOf("m", llama(192), { model_type: "llama" }));
  assert.match(at.cli("quantize m --scheme W4A16 -o a/"), /Quantized 2 layers[^]*--group-size 64 fits/);
  assert.match(at.cli("quantize m --scheme FP8_BLOCK -o b/"), /These schemes fit those widths: FP8_DYNAMIC/);
  assert.match(at.cli("quantize m --scheme W4A16 --group-size 64 -o c/"), /Quantized 14 layers/);
  assert.equal(configIn(at("c")).quantization_config.config_groups.W4A16.weights.group_size, 64);
  at.cli("diff m c --dequantize --ignore-metadata --atol 0.14");
  assert.match(at.cli("quantize c --scheme W8A8 -o d/"), /larger than its input/);
  assert.match(at.cli("quantize m --scheme W4A16 --group-size 48 -o e/", 2), /one of 128, 64, 32/);
  assert.match(at.cli("quantize m --scheme W8A8 --group-size 64 -o e/", 2), /no choice of group size/);
});

test("a model whose result would not load is not quantized", async () => {
  using at = workplace();
  const gpt2 = { "h.0.attn.c_attn.weight": wavy([128, 384]), "h.0.attn.c_attn.bias": wavy([384]) };
  const head = { ...llama(), "lm_head.weight": wavy([8, 128]) };
  for (
    const [tensors, config, options, message] of [
      [gpt2, { model_type: "gpt2" }, {}, /transposed/],
      [llama(), { model_type: "not_yet_invented" }, {}, /"not_yet_invented" is none.*the option like/],
      [llama(), { hidden_size: 128 }, {}, /no model_type/],
      [llama(), { _class_name: "UNet2DModel", _diffusers_version: "1" }, {}, /diffusers/],
      [llama(), { architecture: "resnet18", pretrained_cfg: {} }, { like: "llama" }, /timm/],
      [MIXTRAL, { model_type: "new" }, { like: "llama" }, /not built like a llama/],
      [llama(), { model_type: "t5" }, { scheme: "W4A16" }, /These schemes load: FP8_DYNAMIC/],
      [llama(), { model_type: "llama" }, { scheme: "COMFY_FP8" }, /without their scales/],
      [head, { model_type: "gemma" }, { include: () => true }, /tied to the embeddings/],
    ]
  ) await assert.rejects(quantized(at, tensors, config, options), refusal(message));
  assert(!existsSync(at("out")));
  await assert.rejects(quantize(modelOf(gpt2), { scheme: "W8A8" }), refusal(/transposed/));
  await assert.rejects(quantize(modelOf({ w: wavy([2, 2]) }), { scheme: "W8A8" }), refusal(/no layer is left/));
  await assert.rejects(quantized(at, llama(), {}, { like: "lama" }), { name: "TypeError", message: /"llama"/ });
  assert.match(at.cli("quantize m --scheme Q4 -o out/", 2), /none of FP8_DYNAMIC/);
  assert.equal((await quantized(at, llama(), { model_type: "new" }, { like: "llama" })).layers.length, 14);
  assert.equal(configIn(at("out")).model_type, "new");
});

test("a model that is called in parts is decoded as it loads", async () => {
  using at = workplace();
  const decodesOnLoad = async (config, options) => {
    await quantized(at, llama(), { model_type: "llama", architectures: ["LlamaForCausalLM"], ...config }, options);
    return configIn(at("out")).quantization_config.dequantize ?? false;
  };
  assert.equal(await decodesOnLoad({}), false);
  assert.equal(await decodesOnLoad({ is_encoder_decoder: true }), true);
  assert.equal(await decodesOnLoad({ architectures: ["LlamaModel"] }), true);
  at.put({ "m/modules.json": '[{"path": ""}]' });
  assert.equal(await decodesOnLoad({}), true);
  assert.equal(await decodesOnLoad({}, { for: "vllm" }), false);
});

test("Mistral's own format gets the section in its params.json", () => {
  using at = workplace();
  const tensors = layersUnder("layers.0.attention.", "wq wk wv wo");
  at.put({ "m/consolidated.safetensors": serialize(tensors), "m/params.json": '{"dim": 128}' });
  at.cli("quantize m --scheme FP8_DYNAMIC -o out/");
  assert.equal(JSON.parse(readFileSync(at("out/params.json"), "utf8")).quantization_config.format, "float-quantized");
  at.cli("cast out --dequantize --dtype F32 -o back/");
  assert.deepEqual(JSON.parse(readFileSync(at("back/params.json"), "utf8")), { dim: 128 });
});

test("COMFY_FP8 takes only the components whose scales ComfyUI applies, and leaves activations whole", async () => {
  const comfy = (tensors) => quantize(modelOf(tensors), { scheme: "COMFY_FP8", include: () => true });
  const taken = [`${UNET}input_blocks.4.1.proj_in`, "text_encoders.t5xxl.transformer.encoder.block.0.q"];
  const others =
    "conditioner.embedders.1.model.resblocks.0.c_fc text_encoders.clip_l.layers.0.fc1 vae.blocks.0.q new.0.q";
  const result = await comfy(layersUnder("", `${taken.join(" ")} ${others}`));
  assert.deepEqual(quantizedIn(result), taken);
  const marker = JSON.parse(new TextDecoder().decode(result.get(`${taken[0]}.comfy_quant`).bytes));
  assert.deepEqual(marker, { format: "float8_e4m3fn", full_precision_matrix_mult: true });
  assert.equal(quantizedIn(await comfy(layersUnder("", "double_blocks.0.img_attn.qkv"))).length, 1);
  for (
    const [layers, message] of [
      ["text_model.encoder.layers.0.mlp.fc1", /text encoder/],
      ["double_blocks.0.img_attn.qkv controlnet_blocks.0", /ControlNet/],
      ["input_blocks.1.1.proj_in zero_convs.0.0", /ControlNet/],
      ["single_transformer_blocks.0.attn.to_q", /diffusers' names/],
      [`${UNET}down_blocks.0.attentions.0.proj_in`, /diffusers' names/],
      ["decoder.mid.0.q", /known family/],
    ]
  ) await assert.rejects(comfy(layersUnder("", layers)), refusal(message));
});

test("COMFY_FP8 of a diffusers folder is one file, and no folder that diffusers would load", () => {
  using at = workplace();
  const tensors = { ...layersUnder("transformer_blocks.", "0.attn.to_q 1.attn.to_q"), "txt_norm.weight": wavy([8]) };
  at.put({
    "one/diffusion_pytorch_model.safetensors": serialize(tensors),
    "one/config.json": '{"_diffusers_version": "1"}',
  });
  at.cli("shard one --max-shard-size 70KB -o m/");
  at.cli("quantize m --scheme COMFY_FP8 -o out/");
  assert.deepEqual(readdirSync(at("out")), ["model.safetensors"]);
  assert.equal(quantizedIn(read(at("out"))).length, 2);
  assert.match(at.cli("quantize m --scheme COMFY_FP8 --max-shard-size 1GB -o more/", 2), /no shards/);
});

test("what transformers holds in F32 is not rounded by a cast, by decoding or by an average", async () => {
  using at = workplace();
  const bias = `${L}mlp.gate.e_score_correction_bias`;
  const tensors = { [bias]: f32([2], [1 + 2 ** -20, 3]), ...layersUnder(`${L}self_attn.`, "o_proj") };
  at.put(folderOf("m", tensors, { model_type: "deepseek_v3", dtype: "float32" }));
  at.cli("quantize m --scheme FP8_DYNAMIC -o fp8/");
  for (const line of ["cast m", "cast fp8 --dequantize", "convert m", "average m m"]) {
    assert.match(at.cli(`${line} --dtype BF16 -o out/ --force`), /e_score_correction_bias" in F32/);
    using out = read(at("out"));
    assertSameTensors(out.select({ names: [bias] }), { [bias]: tensors[bias] });
    assert.deepEqual([out.info(`${L}self_attn.o_proj.weight`).dtype, configIn(at("out")).dtype], ["BF16", "bfloat16"]);
  }
  const wo = "encoder.block.0.layer.1.DenseReluDense.wo.weight";
  at.put(folderOf("t5", { [wo]: wavy([2, 2]) }, { model_type: "t5" }));
  for (const [dtype, expected] of [["F16", [wo]], ["BF16", []]]) {
    assert.deepEqual((await saveModel(at(`${dtype}/`), read(at("t5")).select({ dtype }))).keptInF32, expected);
  }
  assert.match(at.cli("cast m --dtype F8_E4M3 -o narrow/"), /use quantize/);
});
