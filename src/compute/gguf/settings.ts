// The settings of a language model, read from its configuration as transformers reads them.

import { statedClass } from "../../architectures/classes.ts";
import { isGenerative } from "../../architectures/conventions.ts";
import { GGUF_FAMILIES } from "../../architectures/gguf/families.ts";
import type { GgufFamily, SizeName } from "../../architectures/gguf/family.ts";
import type { Config } from "../../architectures/lookup.ts";
import { Fault } from "../../format/errors.ts";
import { membersOf } from "../../format/json.ts";
import { escapeText, quote } from "../../format/text.ts";

/** A language model of a known family. */
export interface LanguageModel {
  readonly family: GgufFamily;
  /** Its own settings, with the family's defaults. */
  readonly settings: Config;
  /** Whether it is the language model of a larger one, which also sees or hears. */
  readonly isPart: boolean;
  readonly blocks: number;
  readonly keyHeads: number;
  readonly sizes: Readonly<Record<Exclude<SizeName, "vocabulary">, number>>;
}

/** The fault for a model that llama.cpp would not run as transformers does. `detail` completes "its". */
export function notAsLlamaCpp(detail: string): Fault {
  return new Fault("unsupported-job", `llama.cpp would run it differently: its ${detail}.`);
}

/** A value of a configuration, for a message. */
export function shown(value: unknown): string {
  return escapeText(String(JSON.stringify(value)).slice(0, 80));
}

/** The setting `key`, which must be a positive number. Throws a `Fault`. */
export function numberIn(settings: Config, key: string): number {
  const value = settings.get(key);
  if (typeof value === "number" && value > 0 && Number.isFinite(Math.fround(value))) return value;
  throw new Fault(
    "unsupported-job",
    `its configuration has ${shown(value)} for ${key}, which must be a positive number.`,
  );
}

/** The same for a whole number that fits GGUF's 32 bits. */
export function countIn(settings: Config, key: string): number {
  const value = numberIn(settings, key);
  if (Number.isInteger(value) && value < 2 ** 32) return value;
  throw new Fault(
    "unsupported-job",
    `its configuration has ${value} for ${key}, which must be a whole number of 32 bits.`,
  );
}

/** Whether a setting is there, and is not `null`. */
export function isGiven(settings: Config, key: string): boolean {
  return (settings.get(key) ?? undefined) !== undefined;
}

/** The language model that `config` describes. Throws a `Fault` unless llama.cpp would run it as transformers does. */
export function languageModelOf(config: Config): LanguageModel {
  const text = membersOf(config.get("text_config"));
  const outerType = config.get("model_type");
  const type = text.get("model_type") ?? outerType;
  const family = GGUF_FAMILIES.get(`${outerType}/${type}`) ?? GGUF_FAMILIES.get(String(type));
  if (!family) throw unknownFamily(type);
  const className = statedClass(config);
  // The bare model serves too, if its embeddings are tied to the output layer.
  if (className?.includes("For") && !isGenerative(className)) {
    throw new Fault(
      "unsupported-job",
      `it is a ${quote(className)}, and GGUF is written only for models that generate text.`,
    );
  }

  const settings = new Map([
    ...text.size > 0 ? config : [],
    ...Object.entries(family.defaults),
    ...text.size > 0 ? text : config,
  ]);
  for (const [key, assumed] of Object.entries(family.assumes)) {
    const value = settings.get(key) ?? assumed;
    if (shown(value) !== shown(assumed)) {
      throw notAsLlamaCpp(`${key} is ${shown(value)}, and llama.cpp assumes ${shown(assumed)}`);
    }
  }
  const countOr = (key: string, otherwise: number): number =>
    isGiven(settings, key) ? countIn(settings, key) : otherwise;
  const hidden = countIn(settings, "hidden_size");
  const inner = countIn(settings, "intermediate_size");
  const heads = countIn(settings, "num_attention_heads");
  const keyHeads = countOr("num_key_value_heads", heads);
  const head = countOr("head_dim", Math.floor(hidden / heads));
  const hasExperts = Object.values(family.block).some(({ shape }) => shape.length === 3);
  const sizes = {
    hidden,
    inner,
    doubleInner: 2 * inner,
    head,
    heads,
    queries: heads * head,
    keys: keyHeads * head,
    queriesKeysValues: (heads + 2 * keyHeads) * head,
    experts: hasExperts
      ? countIn(settings, settings.has("num_local_experts") ? "num_local_experts" : "num_experts")
      : 0,
    expertInner: countOr("moe_intermediate_size", inner),
  };
  const isPart = text.size > 0 || config.has("vision_config");
  return { family, settings, isPart, blocks: countIn(settings, "num_hidden_layers"), keyHeads, sizes };
}

function unknownFamily(type: unknown): Fault {
  const known = [...GGUF_FAMILIES.keys()].filter((name) => !name.includes("/")).join(", ");
  const what = type === undefined
    ? "its configuration has no model_type"
    : `its model_type ${quote(String(type))} is not written as GGUF`;
  return new Fault("unsupported-job", `${what}. Those that are: ${known}.`);
}
