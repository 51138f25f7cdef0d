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

// Any other setting that is switched on would change the result, so it is refused.
const HANDLED = ["r", "lora_alpha", "use_rslora", "fan_in_fan_out"];
const IRRELEVANT = [
  ...[
    "base_model_name_or_path",
    "revision",
    "task_type",
    "auto_mapping",
    "peft_version",
    "inference_mode",
    "lora_dropout",
  ],
  // These only say which layers have factors, or belong to a feature that has its own switch.
  ...[
    "target_modules",
    "exclude_modules",
    "layers_to_transform",
    "layers_pattern",
    "megatron_core",
    "qalora_group_size",
  ],
];
const PLAIN: Record<string, unknown[]> = {
  peft_type: ["LORA"],
  bias: ["none"],
  init_lora_weights: [true, "gaussian", "eva", "orthogonal"],
};
const ignored = Object.entries(config).filter(([key, value]) =>
  (typeof value === "object" ? Object.keys(value ?? {}).length > 0 : Boolean(value)) &&
  !HANDLED.includes(key) && !IRRELEVANT.includes(key) && !PLAIN[key]?.includes(value)
);
if (ignored.length > 0) throw new Error(`This example does not implement ${ignored.map(([key]) => key).join(", ")}.`);
if (!(config.r > 0 && Number.isFinite(config.lora_alpha))) throw new Error("The configuration lacks r or lora_alpha.");
const scale = config.lora_alpha / (config.use_rslora ? Math.sqrt(config.r) : config.r);

const factorName = (weight: string, factor: string): string =>
  `base_model.model.${weight.replace(/\.weight$/, "")}.lora_${factor}.weight`;
const adapted = new Set(base.keys().filter((name) => name.endsWith(".weight") && adapter.has(factorName(name, "A"))));
if (adapter.size !== 2 * adapted.size) throw new Error("The adapter holds more than LoRA factors of this base model.");

function merged(name: string): Tensor {
  const weight = base.get(name).to("F32"), w = weight.data;
  const down = adapter.get(factorName(name, "A")).to("F32"), up = adapter.get(factorName(name, "B")).to("F32");
  const [rank, inputs] = down.shape, [outputs] = up.shape, a = down.data, b = up.data;
  const shape = config.fan_in_fan_out ? [inputs, outputs] : [outputs, inputs];
  const fits = rank === config.r && down.shape.length === 2 && String(weight.shape) === String(shape);
  if (!fits || !["F32", "F16", "BF16"].includes(base.info(name).dtype) || base.select({ names: [name] }).size > 1) {
    throw new Error(`${name} is not an unquantized linear layer of the adapter's shape and rank.`);
  }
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
