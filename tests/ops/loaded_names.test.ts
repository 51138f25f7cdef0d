// Adapters have the names of the loaded model: renamed, split and stacked layers, heads, and ties.
import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { test } from "node:test";
import { open, serialize } from "../../mod.ts";
import { mergeAdapters, saveModel } from "../../src/ops/mod.ts";
import { checkpoint, dict, raw, tensor } from "../checkpoints.ts";
import { adapterFiles, configIn, folderOf, llama } from "../small_models.ts";
import { f32, valuesOf, workplace } from "../support.ts";

const filled = (value, ...shape) => f32(shape, Array(shape.reduce((a, b) => a * b)).fill(value));
const zeros = (...shape) => filled(0, ...shape);
const factors = (layer, down = [1, 2], up = [1, 10], rank = 1) => ({
  [`${layer}.lora_A.weight`]: f32([rank, down.length / rank], down),
  [`${layer}.lora_B.weight`]: f32([up.length / rank, rank], up),
});
const PRODUCT = [1, 2, 10, 20];
const tensorsIn = (path) =>
  Object.fromEntries(Array.from(open(path, { mmap: false }), ([name, tensor]) => [name, valuesOf(tensor)]));

async function mergedFiles(files) {
  using at = workplace();
  at.put(files);
  using base = open(at("m"), { mmap: false });
  using adapter = open(at("a"), { mmap: false });
  const model = await mergeAdapters(base, [{ model: adapter }]);
  await saveModel(at("out/"), model);
  return { tensors: tensorsIn(at("out")), config: configIn(at("out")), notes: model.notes.join("\n") };
}

const merged = (base, config, adapter, settings, more) =>
  mergedFiles({
    ...folderOf("m", base, config),
    ...adapterFiles("a", adapter, { lora_alpha: 1, peft_version: "0.22.0", ...settings }),
    ...more,
  });

test("a layer is found under its name after loading, an older one, that of a text model, or inside a wrapper", async () => {
  const layer = "layers.0.self_attn.q_proj";
  const tower = `vision_tower.encoder.${layer}.weight`;
  const spellings = ["model.language_model", "language_model.model", "model", "_orig_mod.model"];
  for (const stored of [`language_model.model.${layer}.weight`, `model.language_model.${layer}.weight`]) {
    for (
      const name of [
        ...spellings.map((start) => `${start}.${layer}`),
        `model.layers.0._checkpoint_wrapped_module.self_attn.q_proj`,
      ]
    ) {
      const { tensors } = await merged(
        { [stored]: zeros(2, 2), [tower]: zeros(2, 2) },
        { model_type: "llava" },
        factors(name),
      );
      assert.deepEqual(tensors, { [stored]: PRODUCT, [tower]: [0, 0, 0, 0] }, name);
    }
  }
});

test("a tensor that the loader splits takes each part's factors in its own rows", async () => {
  const fused = "encoder.layers.0.attn.Wqkv.weight";
  const { tensors } = await merged(
    { [fused]: zeros(6, 2) },
    { model_type: "nomic_bert" },
    factors("layers.0.self_attn.k_proj"),
  );
  assert.deepEqual(tensors[fused], [0, 0, 0, 0, ...PRODUCT, 0, 0, 0, 0]);
});

test("target_parameters reach each expert, stored apart or stacked, whichever way round PEFT wrote them", async () => {
  const experts = "model.layers.0.mlp.experts";
  const settings = { target_parameters: ["experts.down_proj", "experts.gate_up_proj"] };
  // Two experts, with a hidden size of 3 and an inner one of 1. The columns of `up` alternate between them.
  const adapter = {
    ...factors(`${experts}.base_layer`, [1, 2, 3, 4, 5, 6], [1, 100, 10, 1000], 2),
    ...factors(experts, [1, 2], [1, 4, 2, 5, 3, 6], 2),
  };
  const older = {
    ...factors(`${experts}.base_layer`, [1, 10, 100, 1000], [1, 4, 2, 5, 3, 6], 2),
    ...factors(experts, [1, 2, 3, 4, 5, 6], [1, 2], 2),
  };
  const expected = {
    "0.w1": [1, 2, 3],
    "0.w3": [10, 20, 30],
    "1.w1": [400, 500, 600],
    "1.w3": [4000, 5000, 6000],
    "0.w2": [1, 2, 3],
    "1.w2": [8, 10, 12],
  };
  const nameOf = (key) => `model.layers.0.block_sparse_moe.experts.${key}.weight`;
  const apart = Object.fromEntries(
    Object.keys(expected).map((key) => [nameOf(key), key.endsWith("2") ? zeros(3, 1) : zeros(1, 3)]),
  );
  for (const [each, peft_version] of [[adapter, "0.22.0"], [older, "0.18.1"]]) {
    const { tensors } = await merged(apart, { model_type: "mixtral" }, each, { ...settings, peft_version });
    for (const [key, values] of Object.entries(expected)) assert.deepEqual(tensors[nameOf(key)], values, key);
  }
  const stacks = { [`${experts}.gate_up_proj`]: zeros(2, 3, 2), [`${experts}.down_proj`]: zeros(2, 1, 3) };
  assert.deepEqual((await merged(stacks, { model_type: "gpt_oss" }, adapter, settings)).tensors, {
    [`${experts}.gate_up_proj`]: [1, 10, 2, 20, 3, 30, 400, 4000, 500, 5000, 600, 6000],
    [`${experts}.down_proj`]: [1, 2, 3, 8, 10, 12],
  });
  await assert.rejects(merged(apart, { model_type: "mixtral" }, adapter, { ...settings, r: 2 }), {
    message: /do not fit/,
  });
});

test("square experts go by the type and PEFT's version, and are refused for an unknown type", async () => {
  const experts = "model.layers.0.mlp.experts";
  const run = (model_type, peft_version) =>
    merged({ [`${experts}.down_proj`]: zeros(1, 2, 2) }, { model_type }, factors(experts), {
      target_parameters: ["down_proj"],
      peft_version,
    })
      .then(({ tensors }) => tensors[`${experts}.down_proj`]);
  const TURNED = [1, 10, 2, 20];
  assert.deepEqual([await run("gpt_oss", "0.22.0"), await run("gpt_oss", "0.18.0")], [TURNED, TURNED]);
  assert.deepEqual([await run("mixtral", "0.22.0"), await run("mixtral", "0.18.0")], [PRODUCT, TURNED]);
  await assert.rejects(run("unknown", "0.22.0"), { message: /more than one way/ });
});

test("a new head gives the model its class and labels, and takes the old head away", async () => {
  const base = { "model.embed_tokens.weight": zeros(1, 2), "lm_head.weight": filled(1, 1, 2) };
  const config = { model_type: "llama", architectures: ["LlamaForCausalLM"] };
  const head = { "score.weight": f32([2, 2], PRODUCT) };
  const task = { task_type: "SEQ_CLS", modules_to_save: ["score"] };
  const result = await merged(base, config, head, task);
  assert.deepEqual(result.tensors, { "model.embed_tokens.weight": [0, 0], "score.weight": PRODUCT });
  assert.deepEqual(result.config, {
    model_type: "llama",
    architectures: ["LlamaForSequenceClassification"],
    id2label: { 0: "LABEL_0", 1: "LABEL_1" },
    label2id: { LABEL_0: 0, LABEL_1: 1 },
  });
  const named = await merged(base, config, head, task, { "a/config.json": '{"id2label": {"1": "yes", "0": "no"}}' });
  assert.deepEqual(named.config.label2id, { no: 0, yes: 1 });
  const bare = await merged({ "wte.weight": zeros(1, 2) }, { model_type: "gpt2" }, head, task);
  assert.deepEqual(Object.keys(bare.tensors).sort(), ["score.weight", "transformer.wte.weight"]);
});

test("a head keeps its labels unless their number changes, and one that was never saved is not made up", async () => {
  const layer = "bert.encoder.layer.0.attention.self.query";
  const base = {
    [`${layer}.weight`]: zeros(2, 2),
    "bert.pooler.dense.weight": zeros(2, 2),
    "classifier.weight": zeros(2, 2),
  };
  const config = {
    model_type: "bert",
    architectures: ["BertForSequenceClassification"],
    id2label: { 0: "no", 1: "yes" },
  };
  const task = { task_type: "SEQ_CLS", modules_to_save: ["classifier"] };
  assert.deepEqual((await merged(base, config, { "classifier.weight": zeros(2, 2) }, task)).config, config);
  assert.deepEqual((await merged(base, config, { "classifier.weight": zeros(1, 2) }, task)).config.id2label, {
    0: "LABEL_0",
  });

  const masked = [{ [`${layer}.weight`]: zeros(2, 2) }, { model_type: "bert", architectures: ["BertForMaskedLM"] }];
  await assert.rejects(merged(...masked, { "classifier.weight": zeros(2, 2) }, task), { message: /needs "pooler"/ });
  assert.match((await merged(...masked, factors(layer), task)).notes, /did not save that head/);
});

test("new tokens reach all tied layers of an encoder-decoder, and a saved head unties them all", async () => {
  const base = { "model.shared.weight": f32([2, 1], [1, 2]), "final_logits_bias": f32([1, 2], [5, 6]) };
  const longer = f32([3, 1], [1, 2, 3]);
  const resized = await merged(base, { model_type: "bart" }, {
    "model.shared.weight": longer,
    "lm_head.weight": longer,
  });
  assert.deepEqual(resized.tensors, { "model.shared.weight": [1, 2, 3], "final_logits_bias": [5, 6, 0] });
  assert.deepEqual(resized.config, { model_type: "bart", vocab_size: 3 });

  const head = [{ "lm_head.weight": f32([2, 1], [7, 8]) }, { modules_to_save: ["lm_head"] }];
  const untied = await merged(base, { model_type: "bart" }, ...head);
  assert.deepEqual(untied.tensors, {
    "final_logits_bias": [5, 6],
    "lm_head.weight": [7, 8],
    "model.shared.weight": [1, 2],
    "model.encoder.embed_tokens.weight": [1, 2],
    "model.decoder.embed_tokens.weight": [1, 2],
  });
  assert.equal(untied.config.tie_word_embeddings, false);
  // For T5, that setting would also drop the scale before the head.
  const t5 = await merged({ "shared.weight": f32([2, 1], [1, 2]) }, { model_type: "t5" }, ...head);
  assert.deepEqual([t5.config, t5.tensors["lm_head.weight"]], [{ model_type: "t5" }, [7, 8]]);
});

test("a head that is stored with other values than the embeddings is not taken for tied", async () => {
  const base = { "shared.weight": f32([2, 1], [1, 2]), "lm_head.weight": f32([2, 1], [3, 4]) };
  const { tensors } = await merged(base, { model_type: "t5", tie_word_embeddings: true }, {
    "shared.weight": f32([2, 1], [5, 6]),
  });
  assert.deepEqual(tensors, { "shared.weight": [5, 6], "lm_head.weight": [3, 4] });
});

test("DoRA on embeddings gives each column its magnitude", async () => {
  const table = "model.embed_tokens";
  const { tensors } = await merged({ [`${table}.weight`]: f32([2, 2], [3, 0, 0, 2]) }, {}, {
    [`${table}.lora_embedding_A`]: f32([1, 2], [0, 4]),
    [`${table}.lora_embedding_B`]: f32([2, 1], [1, 0]),
    [`${table}.lora_magnitude_vector`]: f32([2], [10, 1]),
  }, { use_dora: true });
  assert.deepEqual(tensors[`${table}.weight`], [6, 0, 8, 1]);
});

test("mlx-lm's factors are transposed, carry their own scale, and are stacked for experts", async () => {
  const block = "model.layers.0";
  const base = Object.fromEntries(
    ["self_attn.q_proj", "mlp.experts.0.up_proj", "mlp.experts.0.gate_proj", "mlp.experts.0.down_proj"].map((
      layer,
    ) => [`${block}.${layer}.weight`, zeros(2, 2)]),
  );
  const { tensors } = await mergedFiles({
    ...folderOf("m", base, { model_type: "qwen3_moe" }),
    "a/adapter_config.json": JSON.stringify({ fine_tune_type: "lora", lora_parameters: { rank: 1, scale: 2 } }),
    "a/adapters.safetensors": serialize({
      [`${block}.self_attn.q_proj.lora_a`]: f32([2, 1], [1, 2]),
      [`${block}.self_attn.q_proj.lora_b`]: f32([1, 2], [1, 10]),
      [`${block}.mlp.switch_mlp.up_proj.lora_a`]: f32([1, 1, 2], [1, 2]),
      [`${block}.mlp.switch_mlp.up_proj.lora_b`]: f32([1, 2, 1], [1, 10]),
    }),
  });
  const changed = Object.entries(tensors).filter(([, values]) => values.some(Boolean));
  assert.deepEqual(Object.fromEntries(changed), {
    [`${block}.self_attn.q_proj.weight`]: [2, 4, 20, 40],
    [`${block}.mlp.experts.0.up_proj.weight`]: [2, 4, 20, 40],
  });
});

test("convert merges the LoRA that a checkpoint holds with its base", () => {
  using at = workplace();
  const names = ["base_layer.weight", "lora_A.default.weight", "lora_B.default.weight"];
  const tensors = names.map((name) => [`base_model.model.layers.0.q.${name}`, tensor([1, 1], [1, 1])]);
  at.put({
    "actor/model_world_size_1_rank_0.pt": checkpoint(dict(Object.fromEntries(tensors)), {
      "data/0": raw(Float32Array.of(3)),
    }),
    "actor/lora_train_meta.json": '{"r": 1, "lora_alpha": 2, "task_type": "CAUSAL_LM"}',
  });
  at.cli("convert actor -o out/");
  assert.deepEqual(tensorsIn(at("out")), { "layers.0.q.weight": [21] });
});

const EMBED = "model.embed_tokens";
const LLAMA = { model_type: "llama", architectures: ["LlamaForCausalLM"], tie_word_embeddings: true };
const SMALL = { [`${EMBED}.weight`]: zeros(2, 2), "model.layers.0.self_attn.q_proj.weight": zeros(2, 2) };

/** Merges each of the `stages`, a list of the folders of adapters, into the result of the one before. */
async function mergedInStages(files, stages) {
  using at = workplace();
  at.put({ ...folderOf("m", SMALL, LLAMA), ...files });
  let model = open(at("m"), { mmap: false });
  for (const names of stages) {
    model = await mergeAdapters(model, names.map((name) => ({ model: open(at(name), { mmap: false }) })));
  }
  await saveModel(at("out/"), model);
  return {
    tensors: tensorsIn(at("out")),
    config: configIn(at("out")),
    notes: model.notes.join("\n"),
    tokenizer: files["a/tokenizer.json"] && readFileSync(at("out/tokenizer.json"), "utf8"),
  };
}

test("a frozen copy in one adapter does not undo another's training, and a rival that is lost is named", async () => {
  const saved = (name, value) =>
    adapterFiles(name, { [`${EMBED}.weight`]: filled(value, 2, 2) }, {
      modules_to_save: ["embed_tokens"],
      ensure_weight_tying: true,
    });
  const onHead = { ...factors("lm_head"), "lm_head.base_layer.weight": zeros(2, 2) };
  const files = { ...saved("a", 100), ...saved("c", 7), ...adapterFiles("b", onHead, { lora_alpha: 1 }) };
  const { tensors, notes } = await mergedInStages(files, [["a", "b"]]);
  assert.deepEqual(tensors[`${EMBED}.weight`], [100, 100, 100, 100]);
  assert.deepEqual(tensors["lm_head.weight"], [101, 102, 110, 120]);
  assert.doesNotMatch(notes, /is lost/);
  assert.match((await mergedInStages(files, [["a", "c"]])).notes, /What ".*\ba\b.*" has trained in .*embed.* is lost/);
  assert.doesNotMatch((await mergedInStages(files, [["a", "a"]])).notes, /is lost/);
});

test("the tokenizer of the adapter with new tokens wins over that of a later one", async () => {
  const { tokenizer, config } = await mergedInStages({
    ...adapterFiles("a", { [`${EMBED}.weight`]: filled(1, 3, 2) }, {}),
    ...adapterFiles("b", factors("model.layers.0.self_attn.q_proj"), {}),
    "a/tokenizer.json": '"three"',
    "b/tokenizer.json": '"two"',
  }, [["a", "b"]]);
  assert.deepEqual([tokenizer, config.vocab_size], ['"three"', 3]);
});

test("a merge sees the class that an earlier one in the chain has given the model", async () => {
  const { config, notes } = await mergedInStages({
    ...adapterFiles("a", { "score.weight": filled(1, 3, 2) }, { task_type: "SEQ_CLS" }),
    "a/config.json": JSON.stringify({ id2label: { 0: "x", 1: "y", 2: "z" } }),
    ...adapterFiles("b", { "score.weight": filled(2, 3, 2) }, { task_type: "SEQ_CLS" }),
  }, [["a"], ["b"]]);
  assert.deepEqual(config.id2label, { 0: "x", 1: "y", 2: "z" });
  assert.doesNotMatch(notes, /is now a/);
});

test("a head for logits on a bare model unties it, unless it has the values of the embeddings", async () => {
  const bare = { "embed_tokens.weight": zeros(2, 2) };
  const settings = { auto_mapping: { base_model_class: "LlamaForCausalLM" }, modules_to_save: ["lm_head"] };
  for (const value of [0, 1]) {
    const head = { "lm_head.weight": filled(value, 2, 2) };
    const { config } = await merged(bare, { ...LLAMA, architectures: ["LlamaModel"] }, head, settings);
    assert.deepEqual([config.architectures, config.tie_word_embeddings], [["LlamaForCausalLM"], value === 0]);
  }
});

test("settings that a start or a trainer has left behind do not stop a merge", async () => {
  const layer = "model.layers.0.self_attn.q_proj";
  const left = { corda_config: { corda_method: "ipm" }, loftq_config: { loftq_bits: 4 }, merge_weights: true };
  for (const start of [true, null]) {
    const { tensors } = await merged(SMALL, LLAMA, factors(layer), { ...left, init_lora_weights: start });
    assert.deepEqual(tensors[`${layer}.weight`], PRODUCT);
  }
  await assert.rejects(merged(SMALL, LLAMA, factors(layer), { ...left, init_lora_weights: "corda" }), /init_lora/);
});

test("a merge that is quantized at once is quantized as its new class", () => {
  using at = workplace();
  at.put({
    ...folderOf("m", llama(), { model_type: "llama", architectures: ["LlamaForCausalLM"] }),
    ...adapterFiles("a", { "score.weight": zeros(2, 128) }, { task_type: "SEQ_CLS" }),
  });
  at.cli("merge m --lora a --scheme FP8_DYNAMIC -o out/");
  assert.equal(configIn(at("out")).quantization_config.dequantize, true);
});
