import assert from "node:assert/strict";
import { join } from "node:path";
import process from "node:process";
import { test } from "node:test";
import { nodeLlamaModules } from "../../tools/llama_cpp.ts";
import { ROOT, scratch, succeed } from "../support.ts";
import { smol } from "./real_model.ts";

test("the example converts a model, and node-llama-cpp chats with the result", () => {
  using at = scratch();
  // Bun finds a package through NODE_PATH, so the project need not depend on this one.
  const command = [join(ROOT, "node_modules/.bin/bun"), join(ROOT, "examples/chat.ts"), smol(), at("smol.gguf")];
  const input = "What is the capital of France?\nAnd what is the capital of Italy?\n";
  const output = succeed(command, { input, env: { ...process.env, NODE_PATH: nodeLlamaModules() } });
  // The second answer comes only after the first has ended by itself, well before its limit.
  assert.match(output, /^[^]{0,300}Paris[^]{0,300}Rome/);
  assert.doesNotMatch(output, /<\|im_/);
});
