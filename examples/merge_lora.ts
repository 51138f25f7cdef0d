// Merges a PEFT LoRA into the linear layers of its base model, one tensor at a time: W + scale * B A.
//
//   deno run -A examples/merge_lora.ts BASE ADAPTER_FOLDER OUTPUT
import { readFileSync } from "node:fs";
import { join } from "node:path";
import process from "node:process";
import { type LazyTensor, open, save, type Tensor } from "../mod.ts";

const [basePath, adapterFolder, output] = process.argv.slice(2);
using base = open(basePath), adapter = open(adapterFolder);
const config = JSON.parse(readFileSync(join(adapterFolder, "adapter_config.json"), "utf8"));
const scale = config.lora_alpha / (config.use_rslora ? Math.sqrt(config.r) : config.r);

const factorName = (weight: string, factor: string): string =>
  `base_model.model.${weight.replace(/\.weight$/, "")}.lora_${factor}.weight`;
const adapted = new Set(base.keys().filter((name) => adapter.has(factorName(name, "A"))));
if (adapter.size !== 2 * adapted.size) throw new Error("The adapter holds more than LoRA factors of this base model.");

function merged(name: string): Tensor {
  const weight = base.get(name).to("F32"), w = weight.data;
  const down = adapter.get(factorName(name, "A")).to("F32"), up = adapter.get(factorName(name, "B")).to("F32");
  const [rank, inputs] = down.shape, [outputs] = up.shape, a = down.data, b = up.data;
  // GPT-2's layers keep their weights transposed.
  const [rowStride, columnStride] = config.fan_in_fan_out ? [1, outputs] : [inputs, 1];
  for (let row = 0; row < outputs; row++) {
    for (let column = 0; column < inputs; column++) {
      let sum = 0;
      for (let k = 0; k < rank; k++) sum += b[row * rank + k] * a[k * inputs + column];
      w[row * rowStride + column * columnStride] += scale * sum;
    }
  }
  return weight.to(base.info(name).dtype);
}

const tensors = base.keys().map((name): [string, LazyTensor] => [
  name,
  { ...base.info(name), load: () => adapted.has(name) ? merged(name) : base.get(name) },
]);
await save(output, tensors, { metadata: { format: "pt" } });
console.log(`Merged ${adapted.size} layers`);
