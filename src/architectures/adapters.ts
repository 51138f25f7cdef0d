import { isInBlock } from "./conventions.ts";

/** The file that has the settings of a PEFT adapter. */
export const PEFT_CONFIG = "adapter_config.json";
/** The file that has its tensors. */
export const PEFT_WEIGHTS = "adapter_model.safetensors";
/** What PEFT puts before the names of the model. */
export const PEFT_PREFIX = "base_model.model.";
/** How PEFT, diffusers, kohya and LyCORIS name the tensors of an adapter. */
const ADAPTER_NAME = /(?:^|[._])(?:lora|lokr|hada|b?oft|ia3|vera)[._]|\.(?:alpha|dora_scale|diff|diff_b)$/;

/** Whether the tensors of these `names`, in the file at `path`, are an adapter. */
export function isAdapter(names: readonly string[], path = ""): boolean {
  const count = names.filter((name) => ADAPTER_NAME.test(name)).length;
  return /(?:^|[/\\])adapter_model\.[^/\\]*$/.test(path) || count > names.length / 2 ||
    (count > 0 && names.every((name) => name.startsWith("base_model.")));
}

/**
 * Whether `name` is a base model's weight inside PEFT's wrapper, which shows that the base was saved too. A bare adapter
 * may store its embeddings under such a name, but never a layer of a numbered block.
 */
export function isWrappedByAdapter(name: string): boolean {
  return name.endsWith(".base_layer.weight") && isInBlock(name);
}

/** Whether these are the names of a PEFT adapter, without its base. */
export function isPeftAdapter(names: Iterable<string>): boolean {
  let hasFactors = false;
  for (const name of names) {
    if (!name.startsWith(PEFT_PREFIX) || isWrappedByAdapter(name)) return false;
    hasFactors ||= ADAPTER_NAME.test(name);
  }
  return hasFactors;
}
