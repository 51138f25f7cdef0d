// Writing GGUF: names, transforms, types, refusals, parts, and requantizing.
import assert from "node:assert/strict";
import { readdirSync, readFileSync } from "node:fs";
import { test } from "node:test";
import { open, Tensor } from "../../mod.ts";
import { recipeTypeOf } from "../../src/architectures/gguf/recipes.ts";
import { average, mergeAdapters, openModel, saveGguf } from "../../src/ops/mod.ts";
import { checkpoint, dict, raw, tensor } from "../checkpoints.ts";
import { languageFolder, llamaConfig, llamaTensors } from "../language_models.ts";
import { adapterFiles, wavy } from "../small_models.ts";
import { f32, valuesOf, workplace } from "../support.ts";

const BLOCK = "model.layers.0";
const read = (path) => open(path, { mmap: false });
const without = (tensors, pattern) =>
  Object.fromEntries(Object.entries(tensors).filter(([name]) => !pattern.test(name)));
/** Each element is the number of its row. */
const numbered = (rows, columns) =>
  f32([rows, columns], Array.from({ length: rows * columns }, (_, i) => Math.floor(i / columns)));

async function contentsOf(path) {
  using packed = await openModel(path, { skipUnsupported: true, mmap: false });
  using model = await openModel(path, { dequantize: true, mmap: false });
  const types = new Map(packed.summary.skipped.map(({ path, packed }) => [path, packed.type]));
  return {
    keys: Object.fromEntries(Object.entries(model.summary.gguf).map(([key, { value }]) => [key, value])),
    types: Object.fromEntries(model.keys().map((name) => [name, types.get(name) ?? model.info(name).dtype])),
    tensors: Object.fromEntries(Array.from(model, ([name, values]) => [name, valuesOf(values)])),
  };
}

async function written(tensors, settings = {}, scheme = "F16") {
  using at = workplace();
  at.put(languageFolder("m", tensors, { ...llamaConfig(), ...settings }));
  using model = read(at("m"));
  const saving = saveGguf(at("m.gguf"), model, { scheme });
  await saving.catch(() => assert.deepEqual(readdirSync(at()), ["m"]));
  return { notes: (await saving).notes.join("\n"), ...await contentsOf(at("m.gguf")) };
}

test("Llama's queries and keys get the halves of each head interleaved, and its values do not", async () => {
  const { tensors, keys, types } = await written({
    ...llamaTensors(),
    [`${BLOCK}.self_attn.q_proj.weight`]: numbered(32, 32),
    [`${BLOCK}.self_attn.k_proj.bias`]: f32([16], valuesOf(numbered(16, 1))),
    [`${BLOCK}.self_attn.v_proj.weight`]: numbered(16, 32),
    [`${BLOCK}.self_attn.rotary_emb.inv_freq`]: wavy([8]),
  });
  const head = [0, 8, 1, 9, 2, 10, 3, 11, 4, 12, 5, 13, 6, 14, 7, 15];
  const rowsOf = (name) => tensors[name].filter((_, i) => i % 32 === 0);
  assert.deepEqual(rowsOf("blk.0.attn_q.weight"), [...head, ...head.map((row) => row + 16)]);
  assert.deepEqual(tensors["blk.0.attn_k.bias"], head);
  assert.deepEqual(rowsOf("blk.0.attn_v.weight"), [...head.keys()]);
  assert.deepEqual([types["token_embd.weight"], types["output_norm.weight"], types["output.weight"]], [
    "F16",
    "F32",
    undefined,
  ]);
  assert.deepEqual(
    ["general.name", "general.file_type", "llama.vocab_size", "llama.rope.dimension_count", "llama.context_length"].map(
      (key) => keys[key],
    ),
    ["m", 1, 258, 16, 2048],
  );
});

test("Gemma's norms get their 1, and that of the queries makes up for another scale of attention", async () => {
  const norms = {
    "pre_feedforward_layernorm": 32,
    "post_feedforward_layernorm": 32,
    "self_attn.q_norm": 16,
    "self_attn.k_norm": 16,
  };
  const more = Object.entries(norms).map((
    [name, length],
  ) => [`${BLOCK}.${name}.weight`, f32([length], Array(length).fill(2))]);
  const settings = { model_type: "gemma3_text", head_dim: 16, query_pre_attn_scalar: 64 };
  const { tensors } = await written({ ...llamaTensors(), ...Object.fromEntries(more) }, settings);
  assert.deepEqual(["ffn_norm", "attn_k_norm", "attn_q_norm"].map((name) => tensors[`blk.0.${name}.weight`][0]), [
    3,
    3,
    1.5,
  ]);
});

test("experts are stacked by their numbers, however they are stored", async () => {
  const dense = { ...without(llamaTensors(), /mlp/), [`${BLOCK}.block_sparse_moe.gate.weight`]: wavy([11, 32]) };
  const filled = (value, ...shape) => f32(shape, Array(shape.reduce((a, b) => a * b)).fill(value));
  const apart = Array.from(
    { length: 33 },
    (
      _,
      i,
    ) => [
      `${BLOCK}.block_sparse_moe.experts.${i % 11}.w${1 + i % 3}.weight`,
      filled(10 * (i % 11) + 1 + i % 3, 32, 32),
    ],
  );
  const settings = { model_type: "mixtral", num_local_experts: 11 };
  const { tensors, types } = await written({ ...dense, ...Object.fromEntries(apart) }, settings);
  const startsOf = (name) => tensors[`blk.0.ffn_${name}_exps.weight`].filter((_, i) => i % 1024 === 0);
  for (const [name, last] of [["gate", 1], ["down", 2], ["up", 3]]) {
    assert.deepEqual(startsOf(name), Array.from({ length: 11 }, (_, expert) => 10 * expert + last));
  }
  assert.equal(types["blk.0.ffn_gate_inp.weight"], "F32");
  await assert.rejects(written({ ...dense, ...Object.fromEntries(apart.slice(1)) }, settings), {
    code: "tensor-not-found",
  });
});

test("gpt-oss keeps its MXFP4 experts, also under an adapter for other layers", async () => {
  using at = workplace();
  const bytes = (shape, of) =>
    new Tensor("U8", shape, Uint8Array.from({ length: shape.reduce((a, b) => a * b) }, (_, i) => of(i)));
  const tensors = {
    ...without(llamaTensors(), /mlp/),
    [`${BLOCK}.self_attn.sinks`]: wavy([2]),
    [`${BLOCK}.mlp.router.weight`]: wavy([2, 32]),
  };
  for (
    const [layer, length] of Object.entries({
      "self_attn.q_proj": 32,
      "self_attn.k_proj": 16,
      "self_attn.v_proj": 16,
      "self_attn.o_proj": 32,
      "mlp.router": 2,
    })
  ) {
    tensors[`${BLOCK}.${layer}.bias`] = wavy([length]);
  }
  for (const [stack, outputs] of [["gate_up_proj", 64], ["down_proj", 32]]) {
    tensors[`${BLOCK}.mlp.experts.${stack}_blocks`] = bytes([2, outputs, 1, 16], (i) => (i * i + i) % 251);
    tensors[`${BLOCK}.mlp.experts.${stack}_scales`] = bytes([2, outputs, 1], (i) => 120 + i % 7);
    tensors[`${BLOCK}.mlp.experts.${stack}_bias`] = wavy([2, outputs]);
  }
  const query = `${BLOCK}.self_attn.q_proj`;
  at.put({
    ...languageFolder("m", tensors, {
      ...llamaConfig(),
      model_type: "gpt_oss",
      head_dim: 16,
      num_local_experts: 2,
      num_experts_per_tok: 1,
    }),
    ...adapterFiles("a", { [`${query}.lora_A.weight`]: wavy([1, 32]), [`${query}.lora_B.weight`]: wavy([32, 1]) }),
  });
  using base = read(at("m"));
  using adapter = read(at("a"));
  const decoded = valuesOf((await base.select({ dequantize: true }).read()).get(`${BLOCK}.mlp.experts.gate_up_proj`));
  const up = Array.from(
    { length: 2048 },
    (_, i) => decoded[2048 * (i >> 10) + 64 * (i % 32) + 2 * (i % 1024 >> 5) + 1] + 0,
  );
  for (const model of [base, await mergeAdapters(base, [{ model: adapter }])]) {
    await saveGguf(at("m.gguf"), model, { scheme: "Q4_K_M" });
    const result = await contentsOf(at("m.gguf"));
    assert.deepEqual([result.types["blk.0.ffn_up_exps.weight"], result.types["output.weight"]], ["MXFP4", "Q8_0"]);
    assert.deepEqual(result.tensors["blk.0.ffn_up_exps.weight"].map((value) => value + 0), up);
  }
});

test("a vision-language model gives its language model, and says so", async () => {
  const tensors = Object.entries(llamaTensors()).map(([name, values]) => [`language_model.${name}`, values]);
  const tower = { "vision_tower.encoder.layers.0.self_attn.q_proj.weight": wavy([4, 4]) };
  const result = await written({ ...tower, ...Object.fromEntries(tensors) }, {
    model_type: "llava",
    text_config: llamaConfig(),
  });
  assert.deepEqual(result.tensors, (await written(llamaTensors())).tensors);
  assert.match(result.notes, /only the language model.*1 tensor/);
});

test("what llama.cpp lacks, or would run differently, is refused by name", async () => {
  const rope = (rope_scaling) => ({ rope_scaling });
  for (
    const [settings, message, tensors = llamaTensors()] of [
      [{ model_type: "gpt2" }, /model_type "gpt2"/],
      [{ architectures: ["LlamaForSequenceClassification"] }, /generate text/],
      [{ hidden_act: "relu" }, /hidden_act is "relu"/],
      [{ model_type: "qwen3_moe" }, /norm_topk_prob is false/],
      [{ model_type: "gemma3_text", attn_logit_softcapping: 50 }, /attn_logit_softcapping/],
      [rope({ rope_type: "proportional" }), /rope_type is "proportional"/],
      [rope({ type: "yarn", factor: 2, beta_fast: 16 }), /beta_fast is 16/],
      [rope({ type: "yarn", factor: 2, truncate: false }), /not truncated/],
      [rope({ partial_rotary_factor: 0.5 }), /partial_rotary_factor/],
      [{ num_key_value_heads: 2 }, /k_proj.*\[16, 32\].*\[32, 32\]/],
      [{ num_hidden_layers: 2 }, /lacks the tensor "layers\.1\./],
      [{ num_hidden_layers: "1" }, /num_hidden_layers/],
      [{ tie_word_embeddings: false }, /lacks the tensor "lm_head\.weight"/],
      [{}, /no place for "model\.layers\.1\./, llamaTensors({ blocks: 2 })],
      [{}, /no place for "lm_head\.bias"/, { ...llamaTensors(), "lm_head.bias": wavy([258]) }],
      [{}, /NaN/, { ...llamaTensors(), [`${BLOCK}.mlp.up_proj.weight`]: wavy([32, 32], NaN) }],
    ]
  ) {
    await assert.rejects(written(tensors, settings, "Q4_0"), { message });
  }
  assert.match((await written(llamaTensors(), { model_type: "mistral" })).notes, /only for 4096 tokens/);
});

test("each tensor gets llama.cpp's type", () => {
  const model = { architecture: "llama", blocks: 16, experts: 0, heads: 4, keyHeads: 2, isTied: false };
  const typeOf = (name, scheme, { columns = 256, ...more } = {}) =>
    recipeTypeOf({ name: `${name}.weight`, shape: [8, columns] }, scheme, { ...model, ...more });
  const raised = [...Array(16).keys()].filter((block) => typeOf(`blk.${block}.ffn_down`, "Q4_K_M") === "Q6_K");
  assert.deepEqual(raised, [0, 1, 4, 7, 10, 13, 14, 15]);
  assert.deepEqual([typeOf("token_embd", "Q4_0"), typeOf("token_embd", "Q4_0", { isTied: true })], ["Q4_0", "Q6_K"]);
  assert.deepEqual(["Q4_K_M", "Q5_K_M", "Q6_K"].map((scheme) => typeOf("blk.2.attn_q", scheme, { columns: 96 })), [
    "Q5_0",
    "Q5_1",
    "Q8_0",
  ]);
  assert.equal(typeOf("blk.2.attn_q", "Q8_0", { columns: 40 }), "F16");
  assert.deepEqual(["k", "v", "output"].map((layer) => typeOf(`blk.2.attn_${layer}`, "Q4_K_M", { experts: 8 })), [
    "Q8_0",
    "Q8_0",
    "Q5_K",
  ]);
  assert.equal(typeOf("blk.11.attn_v", "Q4_K_M", { blocks: 80 }), "Q5_K");
});

test("parts hold the same model, and replace all of an earlier one", async () => {
  using at = workplace();
  at.put(languageFolder("m"));
  at.cli("convert m --scheme Q8_0 -o out/m.gguf");
  const whole = await contentsOf(at("out/m.gguf"));
  assert.match(at.cli("convert m --scheme Q8_0 --max-shard-size 4KB -o out/m.gguf", 1), /output-exists/);
  for (const [size, count] of [["4KB", 3], ["9KB", 2]]) {
    at.cli(`convert m --scheme q8_0 --max-shard-size ${size} -o out/m.gguf --force`);
    const names = Array.from({ length: count }, (_, i) => `m-0000${i + 1}-of-0000${count}.gguf`);
    assert.deepEqual(readdirSync(at("out")).sort(), names);
    assert.deepEqual(await contentsOf(at("out", names[0])), whole);
  }
});

test("a checkpoint's tied output layer is written once", async () => {
  using at = workplace();
  const tensors = llamaTensors();
  const named = Object.entries({ ...tensors, "lm_head.weight": tensors["model.embed_tokens.weight"] });
  const stateDict = named.map((
    [name, { shape }],
  ) => [name, tensor(shape, shape.length > 1 ? [shape[1], 1] : [1])]);
  const { "m/model.safetensors": _, ...files } = languageFolder("m");
  const data = { "data/0": raw(tensors["model.embed_tokens.weight"].data) };
  at.put({ ...files, "m/pytorch_model.bin": checkpoint(dict(Object.fromEntries(stateDict)), data) });
  at.cli("convert m --scheme F16 -o m.gguf");
  assert.deepEqual((await contentsOf(at("m.gguf"))).tensors, (await written(tensors)).tensors);
});

test("a stream gets the same model as a file", async () => {
  using at = workplace();
  at.put(languageFolder("m"));
  using model = read(at("m"));
  const chunks = [];
  await saveGguf(new WritableStream({ write: (chunk) => void chunks.push(chunk) }), model, { scheme: "Q4_0" });
  await saveGguf(at("m.gguf"), model, { scheme: "Q4_0" });
  at.put({ "streamed.gguf": new Uint8Array(await new Blob(chunks).arrayBuffer()) });
  assert.deepEqual((await contentsOf(at("streamed.gguf"))).tensors, (await contentsOf(at("m.gguf"))).tensors);
});

test("a GGUF model is requantized with its keys, and blocks that keep their type are copied", async () => {
  using at = workplace();
  at.put(languageFolder("m", llamaTensors({ width: 256 }), llamaConfig({ width: 256 })));
  at.cli("convert m --scheme Q6_K -o six.gguf");
  assert.doesNotMatch(at.cli("convert six.gguf --scheme Q6_K -o same.gguf"), /precision/);
  assert.deepEqual(readFileSync(at("same.gguf")), readFileSync(at("six.gguf")));
  assert.match(at.cli("quantize six.gguf --scheme Q4_0 -o four.gguf"), /7 tensors .* precision is lost/);
  const [six, four] = [await contentsOf(at("six.gguf")), await contentsOf(at("four.gguf"))];
  assert.deepEqual(four.keys, { ...six.keys, "general.file_type": 2 });
  assert.deepEqual(four.tensors["token_embd.weight"], six.tensors["token_embd.weight"]);
  assert.equal(four.types["blk.0.attn_q.weight"], "Q4_0");
});

test("the scheme and the output must agree, and a model needs its folder", () => {
  using at = workplace();
  at.put(languageFolder("m"));
  for (
    const [line, message] of [
      ["convert m -o m.gguf", /needs --scheme.*Q4_K_M/],
      ["convert m --scheme W4A16 -o m.gguf", /no scheme "W4A16"/],
      ["quantize m --scheme Q4_0 -o out/", /must end in \.gguf/],
      ["convert m --scheme Q4_0 --dtype F16 -o m.gguf", /--dtype does not apply/],
      ["convert m --scheme Q4_0 -o m-00001-of-00002.gguf", /no number of a part/],
    ]
  ) assert.match(at.cli(line, 2), message);
  assert.match(at.cli("cast m --dtype F16 --max-shard-size 4KB -o m.gguf", 1), /For GGUF, use convert/);
  assert.match(at.cli("convert m/model.safetensors --scheme Q4_0 -o m.gguf", 1), /Give the folder/);
  assert.deepEqual(readdirSync(at()), ["m"]);
});

test("what is selected or computed from a GGUF model is refused as that", async () => {
  using at = workplace();
  at.put(languageFolder("m"));
  using model = read(at("m"));
  await saveGguf(at("m/a.gguf"), model, { scheme: "F16" });
  using gguf = await openModel(at("m/a.gguf"), { mmap: false });
  for (const changed of [gguf.select({ dtype: "F32" }), await average([gguf, gguf])]) {
    await assert.rejects(saveGguf(at("b.gguf"), changed, { scheme: "F16" }), /computed from a GGUF model/);
  }
});
