// Merging adapters and averaging.
import assert from "node:assert/strict";
import { test } from "node:test";
import { open, serialize, Tensor } from "../../mod.ts";
import { average, mergeAdapters } from "../../src/ops/mod.ts";
import { adapterFiles, configIn, modelOf, wavy } from "../small_models.ts";
import { assertSameTensors, f32, valuesOf, workplace } from "../support.ts";

const L = "model.layers.0.";
const LLAMA = {
  "model.embed_tokens.weight": wavy([8, 128]),
  [`${L}self_attn.q_proj.weight`]: wavy([200, 256]),
  [`${L}self_attn.k_proj.weight`]: wavy([16, 256], 5),
  [`${L}self_attn.o_proj.weight`]: f32([4, 128], Array(512).fill(0)),
  [`${L}mlp.gate.weight`]: wavy([4, 128]),
  [`${L}mlp.odd.weight`]: wavy([4, 7]),
  [`${L}norm.weight`]: wavy([128]),
  "vision_tower.layers.0.self_attn.q_proj.weight": wavy([4, 128]),
};
const CONFIG = { architectures: ["LlamaForCausalLM"], model_type: "llama", dtype: "float32", vocab_size: 8 };
const LLAMA_FILES = { "m/model.safetensors": serialize(LLAMA), "m/config.json": JSON.stringify(CONFIG) };
const FACTORS = { "l.lora_A.weight": f32([1, 2], [1, 2]), "l.lora_B.weight": f32([2, 1], [1, 10]) };
const BASE = { "l.weight": f32([2, 2], [1, 0, 0, 1]), "l.bias": f32([2], [0, 0]) };

test("each setting of PEFT gives its own sum", async () => {
  using at = workplace();
  const merged = async (tensors, settings, strength) => {
    at.put(adapterFiles("a", tensors, settings));
    const result = await (await mergeAdapters(modelOf(BASE), [{ model: open(at("a"), { mmap: false }), strength }]))
      .read();
    return [...result.get("l.weight").data, ...result.get("l.bias").data].map((value) => +value.toFixed(4));
  };
  assert.deepEqual(await merged(FACTORS), [3, 4, 20, 41, 0, 0]);
  assert.deepEqual(await merged(FACTORS, { fan_in_fan_out: true }, -0.5), [0, -10, -2, -19, 0, 0]);
  assert.deepEqual(await merged(FACTORS, { alpha_pattern: { "x.l": 9, "[k-m]": 1 } }), [2, 2, 10, 21, 0, 0]);
  assert.deepEqual(
    await merged({ ...FACTORS, "l.lora_B.bias": f32([2], [1, 2]), "l.base_layer.bias": f32([2], [5, 5]) }),
    [3, 4, 20, 41, 7, 9],
  );
  const dora = { ...FACTORS, "l.lora_magnitude_vector": f32([2], [10, 0]) };
  assert.deepEqual(await merged(dora, { use_dora: true }), [6, 8, 0, 0, 0, 0]);
  assert.deepEqual(await merged(dora, { use_dora: true }, 0), [1, 0, 0, 1, 0, 0]);
  assert.deepEqual(
    await merged({ "l.token_adapter.trainable_tokens_delta": f32([2, 2], [1, 2, 3, 4]) }, {
      trainable_token_indices: [1, 0],
    }),
    [3, 4, 1, 2, 0, 0],
  );
  for (
    const [tensors, settings, message] of [
      [FACTORS, { init_lora_weights: "pissa" }, /"init_lora_weights" is "pissa"/],
      [FACTORS, { something_new: true }, /"something_new"/],
      [FACTORS, { r: 2 }, /the configuration says 2/],
      [FACTORS, { use_dora: true }, /use_dora/],
      [FACTORS, { rank_pattern: { "(a+)+": 1 } }, /pattern/],
      [{ ...FACTORS, "score.weight": f32([1], [1]) }, {}, /"base_model.model.score.weight" finds no place/],
      [{ "l.lora_A.weight": FACTORS["l.lora_A.weight"] }, {}, /lacks its other factor/],
      [{ ...FACTORS, "l.lora_A.weight": wavy([1, 3]) }, {}, /does not fit "l.weight"/],
    ]
  ) await assert.rejects(merged(tensors, settings), { code: "unsupported-job", message });
  await assert.rejects(mergeAdapters(modelOf(BASE), [{ model: modelOf(FACTORS) }]), { message: /adapter_config.json/ });
});

test("adapters are summed in F32 and rounded once, each at its own strength", () => {
  using at = workplace();
  const small = { "l.lora_A.weight": f32([1, 1], [2 ** -9]), "l.lora_B.weight": f32([1, 1], [0.5]) };
  at.put({ base: serialize({ "l.weight": f32([1, 1], [1]).to("BF16") }), ...adapterFiles("a", small) });
  at.cli("merge base --lora a --lora a --strength 2 --lora a --strength -0.5 -o out");
  assert.deepEqual(valuesOf(open(at("out")).get("l.weight")), [1 + 2 ** -7]);
  assert.match(at.cli("merge base --strength 2 --lora a -o none", 2), /after the --lora/);
});

test("kohya's flattened names find their layers, in a checkpoint and in a pipeline", () => {
  using at = workplace();
  const lora = (module) => ({
    [`${module}.lora_down.weight`]: f32([1, 1, 2, 1], [1, 2]),
    [`${module}.lora_up.weight`]: f32([2, 1, 1, 1], [1, 10]),
    [`${module}.alpha`]: f32([], [0.5]).to("F16"),
  });
  const weight = f32([2, 1, 2, 1], [0, 0, 0, 0]);
  at.put({
    whole: serialize({ "model.diffusion_model.in_layers.2.weight": weight }),
    twins: serialize({ "in_layers.2.weight": weight, "in.layers.2.weight": weight }),
    "p/model_index.json": '{"unet": []}',
    "p/unet/diffusion_pytorch_model.safetensors": serialize({ "in_layers.2.weight": weight }),
    lora: serialize(lora("lora_unet_in_layers_2")),
    more: serialize({ ...lora("lora_unet_in_layers_2"), "lora_unet_in_layers_2.oft_blocks": weight }),
  });
  at.cli("merge whole --lora lora -o a");
  at.cli("merge p --lora lora -o b/");
  for (const path of ["a", "b/unet"]) assert.deepEqual(valuesOf([...open(at(path))][0][1]), [0.5, 1, 5, 10]);
  assert.match(at.cli("merge twins --lora lora -o c", 1), /could be for any of/);
  assert.match(at.cli("merge whole --lora more -o c", 1), /oft_blocks/);
});

test("a tied head is untied if the adapter changes only the embeddings, and new tokens change the vocabulary", () => {
  using at = workplace();
  const E = "model.embed_tokens";
  at.put({
    ...LLAMA_FILES,
    ...adapterFiles("factors", { [`${E}.lora_embedding_A`]: wavy([1, 8]), [`${E}.lora_embedding_B`]: wavy([128, 1]) }),
    ...adapterFiles("longer", { [`${E}.base_layer.weight`]: wavy([9, 128]) }),
  });
  at.cli("merge m --lora factors -o a/");
  assert.deepEqual(valuesOf(open(at("a")).get("lm_head.weight")), valuesOf(LLAMA[`${E}.weight`]));
  assert.deepEqual(configIn(at("a")), { ...CONFIG, tie_word_embeddings: false });
  at.cli("merge m --lora longer -o b/");
  assert.deepEqual([open(at("b")).has("lm_head.weight"), configIn(at("b"))], [false, { ...CONFIG, vocab_size: 9 }]);
  at.put({ "m/config.json": JSON.stringify({ architectures: ["WhisperForConditionalGeneration"] }) });
  assert.match(at.cli("merge m --lora factors -o c/", 1), /apart from the layers that are tied/);
});

test("a quantized base, an adapter and a new scheme are one command", () => {
  using at = workplace();
  const Q = `${L}self_attn.q_proj`;
  at.put({
    ...LLAMA_FILES,
    ...adapterFiles("a", { [`${Q}.lora_A.weight`]: wavy([1, 256]), [`${Q}.lora_B.weight`]: wavy([200, 1]) }),
  });
  for (
    const line of [
      "quantize m --scheme W4A16 --max-shard-size 20KB -o w4/",
      "merge w4 --lora a -o plain/",
      "quantize plain --scheme FP8_DYNAMIC -o steps/",
    ]
  ) at.cli(line);
  at.cli("merge w4 --lora a --scheme FP8_DYNAMIC -o once/");
  assert.match(at.cli("diff steps once", 1), /q_proj/);
  at.cli("diff plain once --dequantize --ignore-metadata --atol 0.3");
  assert.deepEqual(Object.keys(open(at("plain")).metadata), ["format"]);
  at.put({ "taken/config.json": "{}" });
  assert.equal(at.json("quantize m --scheme W8A8 -o taken/", 1).error.code, "output-exists");
  assert.deepEqual([configIn(at("plain")), configIn(at("once"))], [CONFIG, configIn(at("steps"))]);
});

test("an average takes any weights, keeps the first model's integers, and refuses models that differ", async () => {
  const model = (value, more = {}) =>
    modelOf({
      w: f32([5], Array(5).fill(value)).to("BF16"),
      wide: new Tensor("F64", [], Float64Array.of(value + 2 ** -40)),
      steps: f32([1], [value]).to("I64"),
      ...more,
    });
  const mean = average([1, 2, 6].map((value) => model(value)));
  const sum = average([model(1), model(3)], { weights: [-1, 2], dtype: "F64" });
  assert.deepEqual(valuesOf((await mean.read()).get("w")), Array(5).fill(3));
  assert.match(mean.notes.join(), /"steps" from the first/);
  const result = await sum.read();
  assert.deepEqual([result.get("w").data[4], result.get("wide").data[0], result.get("steps").data[0]], [
    5,
    5 + 2 ** -40,
    1n,
  ]);
  const many = Array.from({ length: 200 }, (_, i) => modelOf({ w: f32([70_000], Array(70_000).fill(i)) }));
  assertSameTensors(await average(many, { weights: many.map(() => 1) }).read(), {
    w: f32([70_000], Array(70_000).fill(19_900)),
  });
  assert.throws(() => average([model(1), model(1, { x: f32([], [0]) })]), { message: /"x" is in only one/ });
  assert.throws(() => average([model(1), model(1, { w: f32([1, 5], Array(5).fill(0)) })]), { message: /\[1, 5\]/ });
  assert.throws(() => average([model(1), model(1)], { weights: [1] }), RangeError);
  const closed = model(1);
  const late = average([model(1), closed]);
  closed.close();
  await assert.rejects(late.read(), /closed/);
});
