// A real model as GGUF, against the files that PEFT, llama.cpp's converter and llama-quantize make of it.
import assert from "node:assert/strict";
import { copyFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { converterCommand, llamaProgram } from "../../tools/llama_cpp.ts";
import { runAsync, succeed, workplace } from "../support.ts";
import { python, smol, TOKENIZER_FILES } from "./real_model.ts";

/**
 * The chunks of 512 tokens for each scheme, of which the second halves are scored. Only the K-quants give other values
 * than the reference's, so only they need enough to tell 0.5% from noise.
 */
const CHUNKS = { BF16: 1, F16: 1, Q8_0: 1, Q4_0: 1, Q6_K: 8, Q5_K_M: 16, Q4_K_M: 16 };

async function perplexityOf(model, text, chunks) {
  const settings = ["-m", model, "-f", text, "-c", "512", "-b", "512", "--chunks", String(chunks), "--no-warmup"];
  const { stdout, stderr } = await runAsync([llamaProgram("llama-perplexity"), ...settings, "--threads", "1"]);
  const found = /Final estimate: PPL = ([\d.]+)/.exec(stdout + stderr);
  assert(found, stderr);
  return Number(found[1]);
}

for (const hasLora of [false, true]) {
  test(`each scheme's perplexity is at most 0.5% above the reference's, ${hasLora ? "with" : "without"} a LoRA`, async () => {
    using at = workplace();
    const base = smol();
    writeFileSync(at("text"), python("manual"));
    if (hasLora) {
      python("adapt", base, at("adapter"), JSON.stringify({ r: 16, lora_alpha: 16, target_modules: "all-linear" }));
      python("merge", base, at("adapter"), at("merged"));
      for (const name of TOKENIZER_FILES) copyFileSync(join(base, name), at("merged", name));
    }
    succeed([...converterCommand(), hasLora ? at("merged") : base, "--outtype", "bf16", "--outfile", at("wide.gguf")]);
    const worse = [];
    for (const [scheme, chunks] of Object.entries(CHUNKS)) {
      const job = hasLora ? `merge ${base} --lora adapter` : `convert ${base}`;
      at.cli(`${job} --scheme ${scheme} --force -o ours.gguf`);
      succeed([llamaProgram("llama-quantize"), at("wide.gguf"), at("theirs.gguf"), scheme]);
      const [ours, theirs] = await Promise.all(
        ["ours.gguf", "theirs.gguf"].map((name) => perplexityOf(at(name), at("text"), chunks)),
      );
      console.log(`${scheme}: ${ours} against ${theirs}`);
      if (!(ours <= 1.005 * theirs)) worse.push(scheme);
    }
    assert.deepEqual(worse, []);
  });
}
