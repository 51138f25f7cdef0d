// The settings in the `adapter_config.json` of PEFT.

import { Fault } from "../../format/errors.ts";
import { membersOf } from "../../format/json.ts";
import { pythonRegExp } from "../../format/python_regexp.ts";
import { escapeText, quote } from "../../format/text.ts";
import { isSet } from "../../quantized/settings.ts";
import { adapterFault } from "./change.ts";

/** Settings that we implement, that only choose which layers are adapted, or that matter only in training. */
const KNOWN_KEYS = [
  ...["r", "lora_alpha", "use_rslora", "use_dora", "rank_pattern", "alpha_pattern"],
  ...["fan_in_fan_out", "bias", "lora_bias"],
  ...["modules_to_save", "trainable_token_indices", "ensure_weight_tying", "peft_type", "init_lora_weights"],
  ...["target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern"],
  ...["base_model_name_or_path", "revision", "task_type", "auto_mapping", "peft_version"],
  ...["inference_mode", "lora_dropout", "velora_config", "monteclora_config"],
  ...["megatron_core", "qalora_group_size", "eva_config", "runtime_config", "unsloth_fixed"],
  ...["merge_weights", "lora_dtype", "lorap_lr_ratio", "lorap_emb_lr"],
  // These act only through `init_lora_weights`, and stay behind when PEFT converts an adapter to a plain one.
  ...["loftq_config", "corda_config"],
];
/** The values of `init_lora_weights` that leave the base alone. Others, such as PiSSA, modify its weights. */
const BASE_PRESERVING_INITS = ["true", "false", "null", "gaussian", "eva", "orthogonal", "mica", "nora"];

/** What a configuration says of the factors of one module. */
export interface LoraScale {
  readonly rank: number;
  /** What their product is multiplied by. */
  readonly scale: number;
}

/** Checks that all of a configuration is implemented, and gives a lookup for its modules. Both throw a `Fault`. */
export function loraScalesOf(config: ReadonlyMap<string, unknown>): (module: string) => LoraScale {
  checkSettings(config);
  const rankOf = settingOf(config, "r", "rank_pattern");
  const alphaOf = settingOf(config, "lora_alpha", "alpha_pattern");
  return (module) => {
    const rank = rankOf(module);
    return { rank, scale: alphaOf(module) / (config.get("use_rslora") ? Math.sqrt(rank) : rank) };
  };
}

/** Gives the scale of a module's factors, and throws a `Fault` if they disagree with the configuration. */
export type CheckedScales = (module: string, factors: { from: string; rank: number; isDora: boolean }) => number;

/** As `loraScalesOf`, for the factors of ordinary layers. */
export function checkedScalesOf(config: ReadonlyMap<string, unknown>): CheckedScales {
  const scaleOf = loraScalesOf(config);
  return (module, { from, rank, isDora }) => {
    const own = scaleOf(module);
    if (rank !== own.rank) throw adapterFault(from, `has the rank ${rank}, and the configuration says ${own.rank}`);
    if (isDora === Boolean(config.get("use_dora"))) return own.scale;
    throw adapterFault(from, "disagrees with use_dora on having a magnitude");
  };
}

/** The tokens that were trained in the embeddings `table`. The setting is one list, or a list for each table. */
export function tokenIndicesOf(config: ReadonlyMap<string, unknown>, table: string): unknown {
  const given = config.get("trainable_token_indices");
  if (Array.isArray(given)) return given;
  return membersOf(given).entries().find(([key]) => `.${table}`.endsWith(`.${key}`))?.[1];
}

/** The strings in the list `key`. */
export function settingListOf(config: ReadonlyMap<string, unknown>, key: string): string[] {
  return [config.get(key)].flat().filter((name) => typeof name === "string");
}

function isImplemented(key: string, value: unknown): boolean {
  if (key === "peft_type") return value === "LORA";
  if (key === "init_lora_weights") return BASE_PRESERVING_INITS.includes(String(value).toLowerCase());
  return KNOWN_KEYS.includes(key) || !isSet(value);
}

function checkSettings(config: ReadonlyMap<string, unknown>): void {
  const [key, value] = config.entries().find(([key, value]) => !isImplemented(key, value)) ?? [];
  if (key === undefined) return;
  throw new Fault(
    "unsupported-job",
    `its setting ${quote(key)} is ${
      escapeText(JSON.stringify(value).slice(0, 80))
    }, which is not implemented. Merge it with PEFT.`,
  );
}

/** Looks up `key` for a module. The first pattern in `patternsKey` that matches the end of its name overrides it. */
function settingOf(config: ReadonlyMap<string, unknown>, key: string, patternsKey: string): (module: string) => number {
  const patterns = Array.from(membersOf(config.get(patternsKey)), ([text, value]) => {
    const pattern = pythonRegExp(text, { before: "(?:^|\\.)", after: "$" });
    if (pattern) return [pattern, value] as const;
    throw new Fault("unsupported-job", `the pattern ${quote(text)} in its ${patternsKey} is not one that we match.`);
  });
  return (module) => {
    const value = patterns.find(([pattern]) => pattern.test(module))?.[1] ?? config.get(key);
    if (typeof value === "number" && Number.isFinite(value)) return value;
    throw new Fault("unsupported-job", `its configuration gives no ${key} for ${quote(module)}.`);
  };
}
