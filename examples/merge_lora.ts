// Merges a LoRA into its base model, and quantizes the result on its way out if a scheme is given.
//
//   deno run -A examples/merge_lora.ts BASE ADAPTER OUTPUT [SCHEME]
import process from "node:process";
import { mergeAdapters, openModel, quantize, saveModel, type SchemeName } from "../src/ops/mod.ts";

const [basePath, adapterPath, output, scheme] = process.argv.slice(2);
using base = await openModel(basePath);
using adapter = await openModel(adapterPath);
const merged = await mergeAdapters(base, [{ model: adapter }]);
const result = scheme ? await quantize(merged, { scheme: scheme as SchemeName }) : merged;
await saveModel(output, result, { metadata: { format: "pt", ...result.metadata } });
console.log(merged.notes.join("\n"));
