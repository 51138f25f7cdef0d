// Each family as GGUF, with the settings that change how it runs: llama.cpp must give the logits of transformers.
import assert from "node:assert/strict";
import { join } from "node:path";
import { test } from "node:test";
import { llamaProgram } from "../../tools/llama_cpp.ts";
import { transformersPython } from "../../tools/loaders.ts";
import { realModel } from "../../tools/peers.ts";
import { CLI, ROOT, scratch, succeed } from "../support.ts";

test("llama.cpp runs each family as transformers does", () => {
  using at = scratch();
  const tokenizer = realModel("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json", "tokenizer_config.json");
  const script = join(ROOT, "tests/owners/gguf_models.py");
  const command = [transformersPython(), script, JSON.stringify(CLI), llamaProgram("llama-debug"), tokenizer, "."];
  assert.deepEqual(JSON.parse(succeed(command, { cwd: at(), timeout: 900_000 }).trim().split("\n").at(-1)), []);
});
