// Adapters for image models: their spellings, the names of their bases, strengths, and what has no place.
// `deno task comfy` compares every layer of each family with the real tools.
import assert from "node:assert/strict";
import { test } from "node:test";
import { open, serialize } from "../../mod.ts";
import { mergeAdapters } from "../../src/ops/mod.ts";
import { gguf } from "../distributed.ts";
import { adapterFiles, modelOf } from "../small_models.ts";
import { f32, valuesOf, workplace } from "../support.ts";

const zeros = (...shape) => f32(shape, Array(shape.reduce((a, b) => a * b)).fill(0));
const upTo = (count) => Array.from({ length: count }, (_, i) => i + 1);
/** Factors whose product has the rows `[1, 10]`, `[2, 20]` and so on. */
const lora = (module, outputs = 2, [down, up] = [".lora_down.weight", ".lora_up.weight"]) => ({
  [module + down]: f32([1, 2], [1, 10]),
  [module + up]: f32([outputs, 1], upTo(outputs)),
});
const PEFT = [".lora_A.weight", ".lora_B.weight"];
const PRODUCT = [1, 10, 2, 20];
const times = (factor) => PRODUCT.map((value) => factor * value);
const squares = (...modules) => Object.fromEntries(modules.map((module) => [`${module}.weight`, zeros(2, 2)]));
const under = (prefix, tensors) => Object.fromEntries(Object.entries(tensors).map(([name, t]) => [prefix + name, t]));

/** The values of the tensors that are no longer all zero, and the notes. */
async function merge(base, adapter, { strength, metadata, ...options } = {}) {
  const source = (given, metadata) => "select" in given ? given : modelOf(given, metadata);
  const merged = await mergeAdapters(source(base), [{ model: source(adapter, metadata), strength }], options);
  const all = Array.from(await merged.read(), ([name, tensor]) => [name, valuesOf(tensor)]);
  return { changed: Object.fromEntries(all.filter(([, values]) => values.some(Boolean))), notes: merged.notes.join() };
}
const changes = async (...args) => (await merge(...args)).changed;

const Q = "input_blocks.1.1.transformer_blocks.0.attn1.to_q";
const THEIR_ATTENTION = "down_blocks.0.attentions.0.transformer_blocks.0.attn1";
const THEIR_Q = `${THEIR_ATTENTION}.to_q`;
const UNET = squares(Q, "input_blocks.3.0.op");
const FC1 = "text_model.encoder.layers.0.mlp.fc1";
const IN_PROJ = "conditioner.embedders.1.model.transformer.resblocks.0.attn.in_proj_weight";
const SDXL = {
  ...under("model.diffusion_model.", UNET),
  ...squares(`conditioner.embedders.0.transformer.${FC1}`),
  [IN_PROJ]: zeros(6, 2),
  "conditioner.embedders.1.model.text_projection": zeros(2, 2),
};
const SDXL_LORA = {
  ...lora(`lora_unet_${Q.replaceAll(".", "_")}`),
  ...lora("lora_te1_text_model_encoder_layers_0_mlp_fc1"),
  ...lora("lora_te2_text_model_encoder_layers_0_self_attn_k_proj"),
};

test("every ending and every prefix gives the same sum", async () => {
  const endings = [
    PEFT,
    [".lora_A.default.weight", ".lora_B.default.weight"],
    [".lora_A", ".lora_B"],
    ...[".lora_", ".lora.", "_lora.", ".lora_linear_layer."].map((
      start,
    ) => [`${start}down.weight`, `${start}up.weight`]),
  ];
  const modules = [
    ...["diffusion_model.", "model.diffusion_model.", "unet.", "transformer.", "unet._orig_mod.", ""]
      .flatMap((prefix) => [prefix + Q, prefix + THEIR_Q]),
    ...["lora_unet_", "lora_unet__", "lycoris_", "lora_transformer_"]
      .flatMap((prefix) => [Q, THEIR_Q].map((name) => prefix + name.replaceAll(".", "_"))),
    `unet.${THEIR_ATTENTION}.processor.to_q`,
  ];
  const theirs = squares(THEIR_Q, "down_blocks.0.resnets.1.conv1");
  for (const [i, module] of modules.entries()) {
    const adapter = lora(module, 2, endings[i % endings.length]);
    assert.deepEqual(await changes(SDXL, adapter), { [`model.diffusion_model.${Q}.weight`]: PRODUCT }, module);
    const halved = { ...adapter, [`${module}.alpha`]: f32([], [0.5]) };
    assert.deepEqual(await changes(theirs, halved), { [`${THEIR_Q}.weight`]: times(0.5) }, module);
  }
});

test("a UNet's blocks are numbered by how many resnets and what attention its levels have", async () => {
  const cases = [
    ["input_blocks.3.0.op", "output_blocks.2.1.conv", "up_blocks.0.upsamplers.0.conv"],
    ["input_blocks.3.0.op", "output_blocks.5.2.conv", "up_blocks.1.upsamplers.0.conv"],
    ["input_blocks.3.0.op", "input_blocks.4.0.in_layers.2", "down_blocks.1.resnets.0.conv1"],
    ["input_blocks.2.0.op", "input_blocks.3.0.in_layers.2", "down_blocks.1.resnets.0.conv1"],
  ];
  for (const [downsampler, native, theirs] of cases) {
    assert.deepEqual(await changes(squares(downsampler, native), lora(theirs)), { [`${native}.weight`]: PRODUCT });
  }
});

test("Flux's fused layers and swapped halves are matched in both directions", async () => {
  const native = { "single_blocks.0.linear1.weight": zeros(9, 2), ...squares("final_layer.adaLN_modulation.1") };
  const block = "single_transformer_blocks.0.";
  assert.deepEqual(
    await changes(native, { ...lora(`${block}attn.to_k`), ...lora(`${block}proj_mlp`, 3), ...lora("norm_out.linear") }),
    {
      "single_blocks.0.linear1.weight": [0, 0, 0, 0, ...PRODUCT, 0, 0, 0, 0, ...PRODUCT, 3, 30],
      "final_layer.adaLN_modulation.1.weight": [2, 20, 1, 10],
    },
  );
  const theirs = under(block, { ...squares("attn.to_q", "attn.to_k", "attn.to_v"), "proj_mlp.weight": zeros(1, 2) });
  assert.deepEqual(
    await changes(theirs, lora("lora_unet_single_blocks_0_linear1", 7)),
    under(block, {
      "attn.to_q.weight": PRODUCT,
      "attn.to_k.weight": [3, 30, 4, 40],
      "attn.to_v.weight": [5, 50, 6, 60],
      "proj_mlp.weight": [7, 70],
    }),
  );
});

test("differences, norms and replacements find weights, biases and bare tensors", async () => {
  const block = "double_blocks.0.img_attn.";
  const base = under(block, {
    "norm.query_norm.scale": zeros(2),
    "norm.key_norm.scale": zeros(2),
    "qkv.weight": zeros(6, 2),
    "qkv.bias": zeros(6),
    "proj.bias": zeros(2),
    gate: zeros(2),
  });
  const step = f32([2], [2, 4]);
  const adapter = {
    [`diffusion_model.${block}norm.query_norm.diff`]: step,
    [`diffusion_model.${block}norm.key_norm.set_weight`]: step,
    [`diffusion_model.${block}gate.diff`]: step,
    "lora_unet_double_blocks_0_img_attn_proj.b_norm": step,
    "transformer.transformer_blocks.0.attn.to_v.diff_b": step,
  };
  assert.deepEqual(
    await changes(base, adapter, { strength: 0.5 }),
    under(block, {
      "norm.query_norm.scale": [1, 2],
      "norm.key_norm.scale": [2, 4],
      "qkv.bias": [0, 0, 0, 0, 1, 2],
      "proj.bias": [1, 2],
      gate: [1, 2],
    }),
  );
});

test("Wan's norm2 is the layer that the adapter's other names make it", async () => {
  const base = { ...squares("blocks.0.self_attn.q"), "blocks.0.norm3.weight": zeros(2) };
  const norm = { "blocks.0.norm2.diff": f32([2], [1, 2]) };
  assert.deepEqual((await changes(base, { ...lora("blocks.0.attn1.to_q"), ...norm }))["blocks.0.norm3.weight"], [1, 2]);
  await assert.rejects(merge(base, { ...lora("blocks.0.self_attn.q"), ...norm }), /norm2.diff" finds no place/);
});

test("LoKr has a scale only if a factor is a product, whatever its alpha", async () => {
  const lokr = (tensors, alpha) => changes(UNET, under(`${Q}.`, { ...tensors, alpha: f32([], [alpha]) }));
  const first = { lokr_w1: f32([1, 1], [3]) };
  assert.deepEqual(await lokr({ ...first, lokr_w2: f32([2, 2], PRODUCT) }, Infinity), { [`${Q}.weight`]: times(3) });
  const product = { ...first, ...lora("", 2, ["lokr_w2_b", "lokr_w2_a"]) };
  assert.deepEqual(await lokr(product, 2), { [`${Q}.weight`]: times(6) });
  await assert.rejects(lokr(product, Infinity), /is not one finite number/);
  await assert.rejects(lokr(first, 1), /lacks a factor/);
  await assert.rejects(lokr({ ...product, lokr_w2: zeros(2, 2) }, 1), /does not go with the other tensors/);
});

test("the settings in diffusers' metadata hold for their own component", async () => {
  const adapter = { ...lora(`unet.${THEIR_Q}`, 2, PEFT), ...lora(`text_encoder.${FC1}`, 2, PEFT) };
  const withSettings = (more) => {
    const settings = { "unet.r": 1, "unet.lora_alpha": 2, "text_encoder.r": 1, "text_encoder.lora_alpha": 3, ...more };
    return changes(SDXL, adapter, { metadata: { lora_adapter_metadata: JSON.stringify(settings) } });
  };
  assert.deepEqual(Object.values(await withSettings({})), [times(3), times(2)]);
  assert.deepEqual(Object.values(await withSettings({ "unet.alpha_pattern": { to_q: 5 } })), [times(3), times(5)]);
  await assert.rejects(withSettings({ "unet.r": 2 }), /has the rank 1/);
  await assert.rejects(withSettings({ "unet.use_dora": true }), /use_dora/);
  await assert.rejects(withSettings({ "unet.init_lora_weights": "pissa" }), /init_lora_weights/);
  await assert.rejects(merge(SDXL, adapter, { metadata: { lora_adapter_metadata: "{" } }), /is not JSON/);
});

test("a PEFT folder goes into a native checkpoint, and a lost configuration is refused", async () => {
  using at = workplace();
  const factors = lora(THEIR_Q, 2, PEFT);
  at.put({
    ...adapterFiles("peft", factors),
    "gpt/config.json": '{"model_type": "gpt2"}',
    "gpt/model.safetensors": serialize(squares("transformer.h.0.attn.c_proj")),
  });
  assert.deepEqual(await changes(UNET, open(at("peft"), { mmap: false })), { [`${Q}.weight`]: times(2) });
  const inner = { ...squares("transformer.q"), ...squares("time_embed.0") };
  at.put(adapterFiles("inner", lora("transformer.q", 2, PEFT), { alpha_pattern: { "transformer.q": 5 } }));
  assert.deepEqual(await changes(inner, open(at("inner"), { mmap: false })), { "transformer.q.weight": times(5) });
  const lost = /adapter_config.json beside it/;
  await assert.rejects(merge(UNET, under("base_model.model.", factors)), lost);
  await assert.rejects(merge(squares("layers.0.q_proj"), lora("layers.0.q_proj", 2, PEFT)), lost);
  const ofGpt = lora("transformer.h.0.attn.c_proj", 2, PEFT);
  await assert.rejects(merge(open(at("gpt"), { mmap: false }), ofGpt), lost);
  await assert.rejects(merge(squares("wte", "h.0.attn.c_proj"), ofGpt), lost);
});

test("OpenCLIP's attention is fused and its projection transposed", async () => {
  const adapter = { ...SDXL_LORA, ...lora("text_encoder_2.text_projection") };
  const changed = await changes(SDXL, adapter);
  assert.deepEqual(changed[IN_PROJ], [0, 0, 0, 0, ...PRODUCT, 0, 0, 0, 0]);
  assert.deepEqual(changed["conditioner.embedders.1.model.text_projection"], [1, 2, 10, 20]);
});

test("T5 is found under any number, and a lone text encoder by its size", async () => {
  const t5 = "encoder.block.0.layer.0.SelfAttention.q";
  const base = under("text_encoders.", squares(`clip_l.transformer.${FC1}`, `t5xxl.transformer.${t5}`));
  for (const prefix of ["lora_te2_", "lora_te3_", "text_encoder_2.", "text_encoders.t5xxl.transformer."]) {
    assert.deepEqual(await changes(base, lora(prefix + t5), { strength: { text_encoder_2: 2 } }), {
      [`text_encoders.t5xxl.transformer.${t5}.weight`]: times(2),
    });
  }
  const both = (outputs) => ({ ...lora(`text_encoder.${FC1}`, outputs), ...lora(`text_encoder_2.${FC1}`) });
  const { changed, notes } = await merge(squares(FC1), both(3));
  assert.deepEqual(changed, { [`${FC1}.weight`]: PRODUCT });
  assert.match(notes, /Left out .* for text_encoder, which the base lacks/);
  await assert.rejects(merge(squares(FC1), both(2)), /could be its text_encoder or its text_encoder_2/);
});

test("each component has its own strength", async () => {
  const strengths = async (strength) =>
    Object.values(await changes(SDXL, SDXL_LORA, { strength })).map((values) => values.find(Boolean));
  assert.deepEqual(await strengths({ unet: 2 }), [1, 1, 2]);
  assert.deepEqual(await strengths({ text_encoder_2: 4, text_encoders: 3, default: 2 }), [3, 4, 2]);
  await assert.rejects(strengths({ text_encoder_3: 1 }), /no such part. It has parts for .*"text_encoder_2"/);
  await assert.rejects(strengths({ unet: 1, transformer: 2 }), /are for one component/);
  await assert.rejects(strengths({ unet: NaN }), /not a finite number/);
  await assert.rejects(strengths("1"), /must be a number/);
});

test("only a component that the base lacks is left out unasked", async () => {
  const { changed, notes } = await merge(UNET, SDXL_LORA);
  assert.deepEqual(changed, { [`${Q}.weight`]: PRODUCT });
  assert.match(notes, /for text_encoder and text_encoder_2, which the base lacks/);
  await assert.rejects(merge(UNET, lora(`text_encoder.${FC1}`)), /it has no text_encoder/);
  await assert.rejects(merge({ ...UNET, ...squares(`clip.${FC1}`) }, SDXL_LORA), /lora_te1.* finds no place/);
});

test("a tensor with no place says whether the base or the name is at fault, and can be skipped", async () => {
  const cases = [
    [lora("lora_unet_input_blocks_1_1_gizmo"), /name is unknown.*\{ skipUnmatched: true \}/],
    [{ "lora_unet_input_blocks_3_0_op.oft_blocks": zeros(1) }, /kind that is not implemented.*name is unknown/],
    [lora("unet.add_embedding.linear_1"), /base looks wrong: only other variants/],
    [lora(`unet.${THEIR_Q.replace("_blocks.0.attn1", "_blocks.9.attn1")}`), /base looks wrong: .* another size/],
  ];
  for (const [stray, message] of cases) {
    const adapter = { ...SDXL_LORA, ...stray };
    await assert.rejects(merge(SDXL, adapter), { code: "unsupported-job", message });
    const { changed, notes } = await merge(SDXL, adapter, { skipUnmatched: true });
    assert.deepEqual(changed, await changes(SDXL, SDXL_LORA));
    assert(notes.includes("Skipped") && notes.includes(Object.keys(stray)[0]), notes);
  }
  const refused = (adapter, message) => assert.rejects(merge(SDXL, adapter, { skipUnmatched: true }), message);
  await refused(
    lora("lora_unet_double_blocks_0_img_attn_proj"),
    /base looks wrong: the adapter has the layers of Flux/,
  );
  await refused(lora(Q, 3), /does not fit .* base looks wrong/);
  await refused({ ...lora(Q), ...lora(`unet.${THEIR_Q}`) }, /is for the same layer as/);
  await refused(UNET, /it is no adapter/);
});

test("the command takes strengths and --skip-unmatched, on a pipeline and on GGUF", () => {
  using at = workplace();
  const theirs = serialize(squares(THEIR_Q, "down_blocks.0.resnets.1.conv1"));
  at.put({
    "p/model_index.json": '{"transformer": [], "transformer_2": [], "text_encoder": []}',
    "p/transformer/diffusion_pytorch_model.safetensors": theirs,
    "p/transformer_2/diffusion_pytorch_model.safetensors": theirs,
    "p/text_encoder/model.safetensors": serialize(squares("encoder.layers.0.mlp.fc1")),
    "unet.gguf": Buffer.from(gguf({}, [[`${Q}.weight`, [2, 2], 0, "\0\0\x80\x3f".repeat(4)]]), "latin1"),
    lora: serialize({ ...SDXL_LORA, "bundle_emb.word": zeros(2) }),
  });
  assert.match(at.cli("merge p --lora lora -o out/", 1), /pass --skip-unmatched/);
  const report = at.cli("merge p --lora lora --strength 2 --strength text_encoder=-3 --skip-unmatched -o out/");
  assert.match(report, /-3 for "text_encoder".*bundle_emb.word.*Left transformer_2.*for text_encoder_2, which/s);
  const valuesIn = (path, name) => valuesOf(open(at(path), { mmap: false }).get(`${name}.weight`));
  assert.deepEqual(valuesIn("out/transformer", THEIR_Q), times(2));
  assert.deepEqual(valuesIn("out/transformer_2", THEIR_Q), times(0));
  assert.deepEqual(valuesIn("out/text_encoder", "encoder.layers.0.mlp.fc1"), times(-3));
  at.cli("merge unet.gguf --lora lora --skip-unmatched -o unet.safetensors");
  assert.deepEqual(valuesIn("unet.safetensors", Q), [2, 11, 3, 21]);
  assert.match(at.cli("merge p --lora lora --strength unet=1 --strength unet=2 -o none/", 2), /COMPONENT=NUMBER/);
});
