// `validate` and `audit` compare a folder's `quantization_config` with its tensors.
import assert from "node:assert/strict";
import { test } from "node:test";
import { open } from "../../mod.ts";
import { audit, quantize, validate } from "../../src/ops/mod.ts";
import { attention, folderOf, layersUnder, llama, MIXTRAL, modelOf, wavy } from "../small_models.ts";
import { workplace } from "../support.ts";

const L = "model.layers.0.";

/** The error of `validate`, which `audit` must give too. */
async function faultOf(tensors, config) {
  using at = workplace();
  at.put(folderOf("m", tensors, config));
  const [{ error }] = await Array.fromAsync(validate(at("m")));
  const { numbers, objections } = await audit(at("m"));
  assert.deepEqual(
    numbers.findings.filter(({ kind }) => kind === "unusable").map(({ detail }) => detail),
    error ? [error.message] : [],
  );
  assert.equal(objections.length, error ? 1 : 0);
  return error?.message ?? "none";
}

/** Quantizes a model, and gives the fault after `changes` to its section. */
async function faultAfter(tensors, config, options, changes = {}) {
  using at = workplace();
  at.put(folderOf("m", tensors, config));
  using model = open(at("m"), { mmap: false });
  const result = await quantize(model, { scheme: "W4A16", ...options });
  const section = { ...JSON.parse(result.metadata.quantization_config), ...changes };
  return await faultOf(await result.read(), { ...config, quantization_config: section });
}

test("our own outputs pass, and fail once a layer that was left is no longer ignored", async () => {
  const first = (name) => name.includes(".0.");
  const modern = { ...layersUnder(L, "attn.Wqkv"), "model.embeddings.tok_embeddings.weight": wavy([8, 128]) };
  const stacked = { ...attention(L), [`${L}mlp.experts.down_proj`]: wavy([2, 128, 128]) };
  const vit = layersUnder("vit.encoder.layer.", "0.intermediate.dense 1.intermediate.dense");
  for (
    const [tensors, config, options, ignore, message] of [
      [llama(), { model_type: "llama" }, { keep: first }, [], /declares "model.layers.0/],
      [llama(), { model_type: "new" }, { keep: first, like: "llama" }, [], /declares "model.layers.0/],
      [
        vit,
        { model_type: "vit" },
        { keep: first },
        ["vit.encoder.layer.0.intermediate.dense"],
        /"vit.layers.0.mlp.fc1"/,
      ],
      [
        modern,
        { model_type: "modernbert", architectures: ["ModernBertForMaskedLM"] },
        { scheme: "W8A8" },
        ["lm_head"],
        /"decoder".*tied/,
      ],
      [stacked, { model_type: "gpt_oss" }, {}, ["lm_head"], /experts.down_proj" is not/],
      [
        MIXTRAL,
        { model_type: "mixtral" },
        { scheme: "FP8_DYNAMIC", keep: (name) => name.includes("w2") },
        [],
        /experts/,
      ],
    ]
  ) {
    assert.equal(await faultAfter(tensors, config, options), "none");
    assert.match(await faultAfter(tensors, config, options, { ignore }), message);
  }
});

test("codes must be declared, and be of the declared format and group size", async () => {
  const after = (changes) => faultAfter(llama(), { model_type: "llama" }, {}, changes);
  const group = (changes) => ({
    config_groups: {
      a: { targets: ["Linear"], weights: { num_bits: 4, strategy: "group", group_size: 128 }, ...changes },
    },
  });
  assert.equal(await after(group({})), "none");
  assert.match(await after({ ignore: ["re:.*o_proj$"] }), /does not declare.*taken for weights/);
  assert.match(await after(group({ targets: ["re:.*mlp"] })), /does not declare/);
  assert.match(await after(group({ format: "float-quantized" })), /as float-quantized, but/);
  assert.match(await after(group({ weights: { num_bits: 4, strategy: "group", group_size: 32 } })), /4 scales/);
  assert.equal(await after({ ignore: ["re:(a+)+$"] }), "none");
});

test("the experts of a block are all quantized, or none", async () => {
  const some = await quantize(modelOf(MIXTRAL), { scheme: "W4A16", keep: (name) => name.includes("experts.0.") });
  const config = { model_type: "mixtral", quantization_config: JSON.parse(some.metadata.quantization_config) };
  assert.match(await faultOf(await some.read(), config), /experts.0.w1" unquantized/);
});

test("Llama 4's stacks, and plain weights under any method, are not what is declared", async () => {
  const stacks = { [`${L}feed_forward.experts.down_proj`]: wavy([2, 8, 8]) };
  const ignoreAll = { quant_method: "compressed-tensors", ignore: ["re:.*"] };
  assert.match(await faultOf(stacks, { model_type: "llama4_text", quantization_config: ignoreAll }), /one by one/);
  assert.match(await faultOf(llama(), { quantization_config: { quant_method: "gptq" } }), /no weight is quantized/);
  const keep = (name) => name.includes("down_proj");
  const some = await (await quantize(modelOf(llama()), { scheme: "FP8_BLOCK", keep })).read();
  const fp8 = (more) => ({ model_type: "llama", quantization_config: { quant_method: "fp8", ...more } });
  assert.match(await faultOf(some, fp8()), /down_proj" quantized, but it is not/);
  assert.equal(await faultOf(some, fp8({ modules_to_not_convert: ["mlp.down_proj"] })), "none");
});
