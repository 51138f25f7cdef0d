// Converts a language model to GGUF, and puts each line of the input to it through node-llama-cpp.
//
//   npm install --no-save node-llama-cpp
//   echo "What is the capital of France?" | bun examples/chat.ts hf://HuggingFaceTB/SmolLM2-135M-Instruct smol.gguf
import process from "node:process";
import { createInterface } from "node:readline";
import { getLlama, LlamaChatSession } from "node-llama-cpp";
import { openModel, saveGguf } from "../src/ops/mod.ts";

const [source, modelPath] = process.argv.slice(2);
using original = await openModel(source);
const { notes } = await saveGguf(modelPath, original, { scheme: "Q4_K_M" });
console.error(notes.join("\n"));

// The file has the tokenizer and the chat template, so nothing else is needed.
await using llama = await getLlama({ build: "never" });
const model = await llama.loadModel({ modelPath });
const context = await model.createContext({ contextSize: 2048, threads: llama.cpuMathCores });
const session = new LlamaChatSession({ contextSequence: context.getSequence() });
for await (const line of createInterface({ input: process.stdin })) {
  await session.prompt(line, { maxTokens: 200, onTextChunk: (text) => process.stdout.write(text) });
  console.log();
}
