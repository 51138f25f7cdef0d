// Adapters as PEFT saves them: tensors under the names of the base's modules, and a configuration that has the scales.

import { PEFT_PREFIX } from "../../architectures/adapters.ts";
import { EMBEDDINGS_NAME, HEAD_NAME } from "../../architectures/conventions.ts";
import { Fault } from "../../format/errors.ts";
import { membersOf } from "../../format/json.ts";
import { pythonRegExp } from "../../format/python_regexp.ts";
import { escapeText, quote } from "../../format/text.ts";
import type { Unresolved } from "../../listing/part.ts";
import { isSet } from "../../quantized/settings.ts";
import { type AdapterChange, adapterFault, type LowRankDelta, type Magnitude } from "./change.ts";

/** Settings that we implement, that only choose which layers are adapted, or that matter only in training. */
const KNOWN_KEYS = [
  ...["r", "lora_alpha", "use_rslora", "use_dora", "rank_pattern", "alpha_pattern"],
  ...["fan_in_fan_out", "bias", "lora_bias"],
  ...["modules_to_save", "trainable_token_indices", "ensure_weight_tying", "peft_type", "init_lora_weights"],
  ...["target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"],
  ...["base_model_name_or_path", "revision", "task_type", "auto_mapping", "peft_version"],
  ...["inference_mode", "lora_dropout"],
  ...["megatron_core", "qalora_group_size", "eva_config", "runtime_config", "unsloth_fixed"],
];
/** The values of `init_lora_weights` that leave the base alone. Others, such as PiSSA, modify its weights. */
const BASE_PRESERVING_INITS: readonly unknown[] = [true, false, undefined, "gaussian", "eva", "orthogonal"];
const FACTOR = /^(.*)\.(lora_[AB]\.weight|lora_B\.bias|lora_embedding_[AB]|lora_magnitude_vector(?:\.weight)?)$/s;
const TOKENS = /^(.*?)(?:\.token_adapter)?\.trainable_tokens_delta$/s;

/**
 * The changes that a PEFT adapter makes. `isTransposed` is left unset for linear layers, for `withTransposition` to
 * decide. `find` maps the name of a tensor in PEFT's model to its name in the base. Throws a `Fault`.
 */
export function peftChanges(
  tensors: ReadonlyMap<string, Unresolved>,
  config: ReadonlyMap<string, unknown>,
  find: (name: string, from: string) => string,
): AdapterChange[] {
  checkSettings(config);
  const changes: AdapterChange[] = [];
  const modules = new Map<string, Map<string, string>>();
  // For one of `modules_to_save`, PEFT may also save the untrained original, which must be ignored.
  const isSuperseded = (name: string): boolean =>
    name.includes(".original_module.") && tensors.has(name.replace(".original_module.", "."));
  for (const [from, tensor] of tensors) {
    const name = from.startsWith(PEFT_PREFIX) ? from.slice(PEFT_PREFIX.length) : from;
    const [, module, role] = FACTOR.exec(name) ?? [];
    const [, table] = TOKENS.exec(name) ?? [];
    if (module !== undefined) {
      if (!modules.has(module)) modules.set(module, new Map());
      modules.get(module)!.set(role.replace("_vector.weight", "_vector"), from);
    } else if (table !== undefined) {
      const indices = tokenIndicesOf(config, table);
      if (!Array.isArray(indices)) throw adapterFault(from, "has no trainable_token_indices in the configuration");
      changes.push({ from, pieces: [{ target: find(`${table}.weight`, from) }], rows: tensor, indices });
    } else if (!isSuperseded(from)) {
      const target = find(name.replace(/(?:\.token_adapter)?\.base_layer(?=\.)|\.modules_to_save(?=\.)/g, ""), from);
      // An adapter with new tokens has more rows in its embeddings and its head.
      const mayResize = HEAD_NAME.test(target.replace(/bias$/, "weight")) || EMBEDDINGS_NAME.test(target);
      changes.push({ from, pieces: [{ target }], replacement: tensor, mayResize });
    }
  }
  const rankOf = settingOf(config, "r", "rank_pattern");
  const alphaOf = settingOf(config, "lora_alpha", "alpha_pattern");
  for (const [module, names] of modules) {
    const [from] = names.values();
    const rank = rankOf(module);
    const { bias, isTransposed, ...factors } = factorsOf(names, tensors, {
      rank,
      isDora: Boolean(config.get("use_dora")),
    });
    const scale = alphaOf(module) / (config.get("use_rslora") ? Math.sqrt(rank) : rank);
    changes.push({ from, pieces: [{ target: find(`${module}.weight`, from), isTransposed }], ...factors, scale });
    if (!bias) continue;
    const biasName = names.get("lora_B.bias")!;
    const pieces = [{ target: find(`${module}.bias`, biasName) }];
    changes.push({ from: biasName, pieces, delta: { kind: "dense", values: bias }, scale });
  }
  return changes;
}

/** The tokens that were trained in the embeddings `table`. The setting is one list, or a list for each table. */
function tokenIndicesOf(config: ReadonlyMap<string, unknown>, table: string): unknown {
  const given = config.get("trainable_token_indices");
  if (Array.isArray(given)) return given;
  return membersOf(given).entries().find(([key]) => `.${table}`.endsWith(`.${key}`))?.[1];
}

/** The tensors of one module, checked against the configuration. `names` gives each one's name by its role. */
function factorsOf(
  names: ReadonlyMap<string, string>,
  tensors: ReadonlyMap<string, Unresolved>,
  { rank, isDora }: { rank: number; isDora: boolean },
): { delta: LowRankDelta; magnitude?: Magnitude; bias?: Unresolved; isTransposed?: boolean } {
  const [from] = names.values();
  const isEmbedding = names.has("lora_embedding_A");
  const take = (role: string): Unresolved | undefined => tensors.get(names.get(role)!);
  const down = take(isEmbedding ? "lora_embedding_A" : "lora_A.weight");
  const up = take(isEmbedding ? "lora_embedding_B" : "lora_B.weight");
  const lengths = take("lora_magnitude_vector");
  const bias = take("lora_B.bias");
  if (!down || !up || names.size !== [down, up, lengths, bias].filter(Boolean).length) {
    throw adapterFault(from, "lacks its other factor");
  }
  if (down.shape[0] !== rank) {
    throw adapterFault(from, `has the rank ${down.shape[0]}, and the configuration says ${rank}`);
  }
  if (Boolean(lengths) !== isDora) throw adapterFault(from, "disagrees with use_dora on having a magnitude");
  if (lengths && isEmbedding) throw adapterFault(from, "is DoRA on embeddings, which is not implemented");
  const magnitude = lengths && { values: lengths, axis: "outputs" as const };
  return { delta: { kind: "lowRank", up, down }, magnitude, bias, isTransposed: isEmbedding || undefined };
}

function isImplemented(key: string, value: unknown): boolean {
  if (key === "peft_type") return value === "LORA";
  if (key === "init_lora_weights") return BASE_PRESERVING_INITS.includes(value);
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
