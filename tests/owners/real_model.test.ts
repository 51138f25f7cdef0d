// What we quantize and merge, loaded by transformers, against llmcompressor and PEFT.
import assert from "node:assert/strict";
import { test } from "node:test";
import { realModel } from "../../tools/peers.ts";
import { workplace } from "../support.ts";
import { python, smol } from "./real_model.ts";

for (const scheme of ["FP8_DYNAMIC", "FP8_BLOCK", "W8A8", "W4A16", "MXFP4A16"]) {
  test(`${scheme} loads, with a perplexity at most 1% above llmcompressor's`, () => {
    using at = workplace();
    at.cli(`quantize ${smol()} --scheme ${scheme} -o ours/`);
    const [ours, theirs] = python("perplexities", at("ours"), smol(), scheme, at("theirs"));
    console.log(`${scheme}: ${ours.toFixed(3)} against ${theirs.toFixed(3)}`);
    assert(ours <= 1.01 * theirs);
  });
}

for (const name of ["SmolLM2", "GPT-2"]) {
  test(`NVFP4A16 gives ${name} a lower perplexity than llmcompressor's`, () => {
    using at = workplace();
    const source = name === "GPT-2" ? at("gpt2") : smol();
    if (name === "GPT-2") python("linear_gpt2", realModel("openai-community/gpt2", "tokenizer.json"), source);
    at.cli(`quantize ${source} --scheme NVFP4A16 -o ours/`);
    const [ours, theirs] = python("perplexities", at("ours"), source, "NVFP4A16", at("theirs"), "long");
    console.log(`NVFP4A16 on ${name}: ${ours.toFixed(3)} against ${theirs.toFixed(3)}`);
    assert(ours < theirs);
  });
}

const ADAPTERS = {
  "patterns and rsLoRA": {
    target_modules: "all-linear",
    use_rslora: true,
    rank_pattern: { v_proj: 3 },
    alpha_pattern: { "layers.1.mlp.up_proj": 40 },
  },
  DoRA: { target_modules: ["q_proj", "down_proj"], use_dora: true },
  "factors on the tied embeddings and head": { target_modules: ["embed_tokens", "lm_head"] },
  "factors that stay tied": { target_modules: ["embed_tokens", "q_proj"], ensure_weight_tying: true },
  "saved modules with new tokens": {
    target_modules: ["q_proj"],
    modules_to_save: ["embed_tokens", "lm_head", "norm"],
    new_tokens: true,
  },
  "trainable tokens": { target_modules: ["q_proj"], trainable_token_indices: [7, 3, 4, 20] },
  "GPT-2 with DoRA and biases": { target_modules: ["c_attn", "c_proj"], use_dora: true, bias: "all" },
  "GPT-2 with a bias on the factor": { target_modules: ["c_fc"], lora_bias: true },
};

for (const [title, settings] of Object.entries(ADAPTERS)) {
  test(`a merged adapter gives PEFT's logits: ${title}`, () => {
    using at = workplace();
    const base = title.startsWith("GPT-2") ? realModel("openai-community/gpt2") : smol();
    python("adapt", base, at("adapter"), JSON.stringify(settings));
    at.cli(`merge ${base} --lora adapter --dtype F32 -o merged/`);
    const distance = python("distance", at("adapter"), at("merged"));
    assert(distance < 1e-4, `${distance}`);
  });
}
