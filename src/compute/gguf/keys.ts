// The keys of a GGUF file that describe a model's architecture, apart from its RoPE.

import type { OptionalKey } from "../../architectures/gguf/family.ts";
import type { Config } from "../../architectures/lookup.ts";
import { membersOf } from "../../format/json.ts";
import type { GgufValue } from "../../formats/gguf/values.ts";
import { countIn, isGiven, type LanguageModel, notAsLlamaCpp, numberIn, shown } from "./settings.ts";

/** Values by their keys. */
export type KeyValues = Record<string, GgufValue>;

/** A count as a value of GGUF. */
export function u32(value: number): GgufValue {
  return { type: "u32", value };
}

/** A real number as a value of GGUF. */
export function f32(value: number): GgufValue {
  return { type: "f32", value };
}

/** The keys, without the architecture's name before them, and what the user should know. Throws a `Fault`. */
export function architectureKeysOf(model: LanguageModel, vocabularySize: number): { keys: KeyValues; notes: string[] } {
  const { family, settings, sizes, blocks } = model;
  const contextLength = countIn(settings, "max_position_embeddings");
  const keys: KeyValues = {
    "block_count": u32(blocks),
    "context_length": u32(contextLength),
    "embedding_length": u32(sizes.hidden),
    "feed_forward_length": u32(sizes.inner),
    "attention.head_count": u32(sizes.heads),
    "attention.head_count_kv": u32(model.keyHeads),
    "attention.layer_norm_rms_epsilon": f32(numberIn(settings, "rms_norm_eps")),
  };
  if (family.statesHeadSize === "always" || (family.statesHeadSize === "ifGiven" && isGiven(settings, "head_dim"))) {
    keys["attention.key_length"] = u32(sizes.head);
    keys["attention.value_length"] = u32(sizes.head);
  }
  if (sizes.experts > 0) {
    keys["expert_count"] = u32(sizes.experts);
    keys["expert_used_count"] = u32(countIn(settings, "num_experts_per_tok"));
  }

  const window = windowOf(model);
  const visionLayers = membersOf(settings.get("vision_config")).get("deepstack_visual_indexes");
  const optional: Partial<Record<OptionalKey, () => GgufValue | undefined>> = {
    "vocab_size": () => u32(vocabularySize),
    "expert_feed_forward_length": () => u32(sizes.expertInner),
    "attention.sliding_window": () => window > 0 || !family.windowPeriod ? u32(window) : undefined,
    "attention.rope_pattern": () => ({ type: "bool", value: ropePatternOf(model) }),
    "final_logit_softcapping": () =>
      isGiven(settings, "final_logit_softcapping") ? f32(numberIn(settings, "final_logit_softcapping")) : undefined,
    "n_deepstack_layers": () => u32(Array.isArray(visionLayers) ? visionLayers.length : 0),
  };
  for (const key of family.keys) {
    const value = optional[key]?.();
    if (value) keys[key] = value;
  }
  const isWindowIgnored = !family.windowPeriod && window > 0 && window < contextLength;
  const note =
    `llama.cpp has no sliding window for ${family.architecture}, so it follows the original only for ${window} tokens.`;
  return { keys, notes: isWindowIgnored ? [note] : [] };
}

/** The length of the sliding window, or 0 if no block has one. */
function windowOf({ family: { windowPeriod, defaults }, settings, blocks }: LanguageModel): number {
  const isOff = "use_sliding_window" in defaults && !settings.get("use_sliding_window");
  const window = isOff || !isGiven(settings, "sliding_window") ? 0 : countIn(settings, "sliding_window");
  if (!windowPeriod) return window;

  const kindsEvery = (period: number): string[] =>
    everyNth(blocks, period).map((isNth) => isNth ? "full_attention" : "sliding_attention");
  const period = isGiven(settings, "sliding_window_pattern")
    ? countIn(settings, "sliding_window_pattern")
    : windowPeriod;
  const kinds = String(settings.get("layer_types") ?? kindsEvery(period));
  if (kinds === String(kindsEvery(windowPeriod)) && window > 0) return window;
  // Only Gemma's loader can do without a window.
  if (kinds === String(kindsEvery(1)) && "rope_local_base_freq" in defaults) return 0;
  throw notAsLlamaCpp(`layer_types are not a sliding window with full attention in one block of ${windowPeriod}`);
}

/** For each block, whether it has RoPE. */
function ropePatternOf({ family, settings, blocks }: LanguageModel): boolean[] {
  const assumed = everyNth(blocks, family.noRopePeriod!).map((isNth) => !isNth);
  const given = settings.get("no_rope_layers") ?? assumed;
  if (Array.isArray(given) && String(given.slice(0, blocks).map(Boolean)) === String(assumed)) return assumed;
  throw notAsLlamaCpp(
    `no_rope_layers are ${shown(given)}, and llama.cpp leaves RoPE out of one block of ${family.noRopePeriod}`,
  );
}

function everyNth(length: number, period: number): boolean[] {
  return Array.from({ length }, (_, i) => (i + 1) % period === 0);
}

/** The settings of a `generation_config.json` that llama.cpp takes as its defaults for sampling. */
export function samplingKeysOf(generation: Config): KeyValues {
  const names = { top_k: "top_k", top_p: "top_p", min_p: "min_p", temperature: "temp" };
  const keys: KeyValues = {};
  for (const [name, key] of Object.entries(names)) {
    const value = generation.get(name);
    if (typeof value === "number") keys[`general.sampling.${key}`] = { type: name === "top_k" ? "i32" : "f32", value };
  }
  return keys;
}
