// What `quantize` writes for the most used types, loaded by transformers under each class, and by vLLM.
import assert from "node:assert/strict";
import { join } from "node:path";
import { test } from "node:test";
import { open } from "../../mod.ts";
import { quantize, saveModel } from "../../src/ops/mod.ts";
import { LOADER_SCHEMES } from "../../src/compute/quantize/schemes.ts";
import { trialsPython } from "../../tools/loaders.ts";
import { ROOT, succeed, workplace } from "../support.ts";

const MOST_USED = `llama mistral qwen2 qwen3 gemma2 gemma3 phi3 granite qwen3_5 qwen2_5_vl qwen3_vl bert
  mixtral qwen3_moe qwen3_next qwen3_5_moe deepseek_v3 glm4_moe gpt_oss llama4_text`.split(/\s+/);
const CASES = [
  ...MOST_USED.map((type) => [type, {}]),
  ["qwen3_5_moe", { stacked: true }],
  ["qwen3_vl_moe", {}],
  ["granitemoe", {}],
  ["llava", { inner: "qwen3" }],
  ["llava", { inner: "qwen3_moe" }],
];
const JOBS = [
  ...LOADER_SCHEMES.flatMap((scheme) => [{ scheme }, { scheme, for: "vllm" }]),
  { scheme: "FP8_DYNAMIC", keep: (name) => /\.0\..*(k_proj|key)|experts\.1\./.test(name) },
  { scheme: "W4A16", groupSize: 32, keep: (name) => /\.1\..*(k_proj|key)/.test(name) },
];

function python(calls) {
  const output = succeed([trialsPython(), join(ROOT, "tests/owners/loaders.py"), JSON.stringify(calls)]);
  assert.deepEqual(JSON.parse(output.trim().split("\n").at(-1)), []);
}

for (const [type, options] of CASES) {
  test(`${type} ${JSON.stringify(options)} loads wherever it is not refused`, async () => {
    using at = workplace();
    python([["make", at("m"), type, options]]);
    const [inTransformers, inVllm] = [[], []];
    for (const [i, job] of JOBS.entries()) {
      const result = await quantize(open(at("m")), job).catch((error) => {
        assert(!["FP8_DYNAMIC", "W4A16"].includes(job.scheme) && !job.for, error.message);
        assert.match(error.message, /for: "vllm"/);
      });
      if (!result) continue;
      const folder = at(`${i}-${job.scheme}/`);
      await saveModel(folder, result);
      inVllm.push(["in_vllm", folder]);
      if (job.for) continue;
      await saveModel(at(`${i}-decoded/`), open(folder).select({ dequantize: true }));
      inTransformers.push(["in_transformers", at("m"), folder, at(`${i}-decoded`)], [
        "under_other_classes",
        at("m"),
        folder,
      ]);
    }
    at.cli("validate .");
    python(inTransformers);
    python(inVllm);
  });
}
