// Averages two checkpoints. Only one tensor is in memory at a time, however large the models are.
//
//   deno run -A examples/average.ts FIRST SECOND OUTPUT
import process from "node:process";
import { type LazyTensor, open, save } from "../mod.ts";

const [firstPath, secondPath, output] = process.argv.slice(2);
using first = open(firstPath), second = open(secondPath);

function averaged(name: string): LazyTensor {
  const { dtype, shape } = first.info(name);
  if (String(shape) !== String(second.info(name).shape)) throw new Error(`The shapes of ${name} differ.`);
  if (/^F[468]($|_)/.test(dtype) || [first, second].some((model) => model.select({ names: [name] }).size > 1)) {
    throw new Error(`${name} is quantized. Dequantize the models first.`);
  }
  return {
    dtype,
    shape,
    load() {
      // Step counters, masks and token ids have no average.
      if (!["F64", "F32", "F16", "BF16"].includes(dtype)) return first.get(name);
      const working = dtype === "F64" ? "F64" : "F32";
      const sum = first.get(name).to(working), a = sum.data, b = second.get(name).to(working).data;
      for (let i = 0; i < a.length; i++) a[i] = (a[i] + b[i]) / 2;
      return sum.to(dtype);
    },
  };
}

const tensors = first.keys().map((name) => [name, averaged(name)] as const);
const { files } = await save(output, tensors, { metadata: { format: "pt" } });
console.log(`Wrote ${files}`);
