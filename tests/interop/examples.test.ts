import assert from "node:assert/strict";
import { join } from "node:path";
import process from "node:process";
import { test } from "node:test";
import { save } from "../../mod.ts";
import { realModel } from "../../tools/peers.ts";
import { counting, IS_DENO, ROOT, RUNTIME, scratch, succeed } from "../support.ts";
import { pythonIn } from "./support.ts";

test("GPT-2 from the mapping gives the greedy tokens of transformers", () => {
  const folder = realModel("openai-community/gpt2", "tokenizer.json", "tokenizer_config.json");
  const prompt = "Alan Turing believed that";
  const output = succeed([...RUNTIME, join(ROOT, "examples/gpt2.ts"), folder, prompt, "16"]);
  const [text, ids] = pythonIn("peer.py")("greedy", folder, prompt, "16");
  assert.equal(output, `${text}\n\nTokens: ${ids.join(" ")}\n`);
});

// Bun has no WebGPU. Without a GPU, this takes Mesa's software Vulkan driver.
test("WebGPU sums the rows of mapped weights", { skip: !IS_DENO }, async () => {
  using at = scratch();
  await save(at("m"), ["F32", "F16", "BF16"].map((dtype) => [dtype, counting(dtype, [71, 3])]));
  for (const name of ["F32", "F16", "BF16"]) {
    const output = succeed([
      process.execPath,
      "run",
      "-A",
      "--unstable-webgpu",
      join(ROOT, "examples/webgpu.ts"),
      at("m"),
      name,
    ]);
    assert.match(output, /add up to 3, 12, 21, 30\n/);
  }
});
