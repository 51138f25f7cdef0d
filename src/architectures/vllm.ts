// What vLLM asks of a quantized model, by the names that the checkpoint stores. model_types.ts says what it has loaded.

import type { Stacks } from "./row.ts";

/** Layers of one module that vLLM joins into one matrix, in its order. */
interface Fusion {
  readonly layers: readonly string[];
  /** The model types that it is for, if not all. */
  readonly types?: RegExp;
  /** The last step of the module's name, if another module has layers of the same names. */
  readonly module?: string;
}

/** The first entry that lists a layer applies to it. */
const FUSIONS: readonly Fusion[] = [
  { types: /^kimi_/, layers: ["q_proj", "k_proj", "v_proj", "b_proj", "f_a_proj", "g_proj"] },
  { types: /^glm5_next/, layers: ["q_proj", "k_proj", "v_proj", "b_proj", "f_a_proj", "g_a_proj"] },
  { types: /^bailing_hybrid$/, layers: ["q_proj", "k_proj", "v_proj", "b_proj"] },
  { types: /^olmo_hybrid$/, layers: ["q_proj", "k_proj", "v_proj", "g_proj"] },
  { types: /^beam$/, module: "self_attn", layers: ["q_proj", "k_proj", "v_proj", "gate_proj"] },
  { layers: ["q_proj", "k_proj", "v_proj"] },
  { layers: ["query", "key", "value"] },
  { layers: ["wq", "wk", "wv"] },
  { layers: ["gate_proj", "up_proj", "dense_h_to_4h"] },
  { layers: ["w1", "w3"] },
  { layers: ["q_a_proj", "kv_a_proj_with_mqa"] },
  { layers: ["wq_a", "wkv", "wkv_a_with_mqa", "wgate"] },
  { layers: ["in_proj_qkv", "in_proj_z"] },
  { layers: ["in_proj_b", "in_proj_a"] },
];

/** Layers that vLLM takes quantized only to the `schemes` given. */
const RESTRICTED: readonly { readonly name: RegExp; readonly schemes: readonly string[] }[] = [
  { name: /\.indexer\.weights_proj\.weight$/, schemes: [] },
  { name: /\.indexer\.wk\.weight$/, schemes: ["FP8_DYNAMIC", "FP8_BLOCK"] },
];

/** The sizes of an integer group that its kernels have. */
export const VLLM_GROUP_SIZES: readonly number[] = [128, 64, 32];

/** Steps that vLLM adds to the names of a model's layers. */
export const VLLM_WRAPPER_STEPS: readonly string[] = ["model", "language_model"];

/** The types whose experts transformers reads only stacked, and vLLM also one by one. */
export const VLLM_UNSTACKED_TYPES: readonly string[] = [
  "qwen3_vl_moe",
  "gemma4",
  "gemma4_text",
  "granitemoe",
  "granitemoeshared",
  "granitemoehybrid",
];
/** What vLLM calls the layers of those experts. */
export const VLLM_STACKS: Stacks = { gate_up_proj: ["gate_proj", "up_proj"], down_proj: ["down_proj"] };

/** A layer's place in the matrix that vLLM makes of it. */
export interface FusedPosition {
  /** The same for all parts of that matrix. */
  readonly key: string;
  /** Later parts have higher numbers. */
  readonly position: number;
}

/** Where the weight `name` goes, in a model of `type`. */
export function fusedPositionOf(name: string, type = ""): FusedPosition {
  const [, start, layer] = /^(.*\.|)([^.]*)\.weight$/s.exec(name) ?? [];
  const fusion = FUSIONS.find(({ layers, types, module }) =>
    layers.includes(layer) && (types?.test(type) ?? true) && (!module || start.endsWith(`${module}.`))
  );
  return fusion
    ? { key: start + fusion.layers[0], position: fusion.layers.indexOf(layer) }
    : { key: name, position: 0 };
}

/** Whether vLLM cannot take the weight `name` in `scheme`, whatever the model. */
export function isRestrictedInVllm(name: string, scheme: string): boolean {
  return RESTRICTED.some((rule) => rule.name.test(name) && !rule.schemes.includes(scheme));
}

/** Further names under which vLLM looks a layer up in `ignore`. It files BERT's fused attention under `output`. */
export function vllmNamesOf(layer: string): string[] {
  const fused = layer.replace(/\.attention\.self\.(?:query|key|value)$/, ".attention.output.qkv_proj");
  return fused === layer ? [] : [fused];
}
