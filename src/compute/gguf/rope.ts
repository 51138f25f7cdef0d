// Rotary position embeddings, or RoPE: from the settings of transformers to llama.cpp's keys and tables.

import type { OptionalKey, RopeType } from "../../architectures/gguf/family.ts";
import type { Config } from "../../architectures/lookup.ts";
import { Fault } from "../../format/errors.ts";
import { membersOf } from "../../format/json.ts";
import type { GgufValue } from "../../formats/gguf/values.ts";
import { f32, type KeyValues, u32 } from "./keys.ts";
import { countIn, isGiven, type LanguageModel, notAsLlamaCpp, numberIn, shown } from "./settings.ts";

/** What a file says of a model's RoPE. */
export interface RopeDescription {
  readonly keys: KeyValues;
  /** Tensors with a divisor for each frequency, by their names. */
  readonly tables: Readonly<Record<string, Float32Array>>;
}

/** Older names of the types. For text alone, `mrope` is the plain one. */
const ALIASES: ReadonlyMap<unknown, RopeType> = new Map([["su", "longrope"], ["mrope", "default"]]);
/** llama.cpp has these built in. */
const YARN_BETAS = { beta_fast: 32, beta_slow: 1 };
const ORIGINAL_LENGTH = "original_max_position_embeddings";

/** Throws a `Fault` if llama.cpp cannot rotate as the model does. */
export function ropeOf(model: LanguageModel): RopeDescription {
  const { family, settings, sizes } = model;
  const given = membersOf(
    settings.get("rope_scaling") ?? settings.get("rope_parameters") ?? family.defaults.rope_parameters,
  );
  const inherited = ["rope_theta", "partial_rotary_factor"].map((key) => [key, settings.get(key)] as const);
  const rope = new Map([...inherited, ...given.has("full_attention") ? membersOf(given.get("full_attention")) : given]);
  const original = settings.get(ORIGINAL_LENGTH) ?? rope.get(ORIGINAL_LENGTH) ??
    settings.get("max_position_embeddings");
  rope.set(ORIGINAL_LENGTH, original);

  const named = rope.get("rope_type") ?? rope.get("type") ?? "default";
  const type = family.ropeTypes.find((known) => known === (ALIASES.get(named) ?? named));
  if (!type) throw notAsLlamaCpp(`rope_type is ${shown(named)}, which it lacks for ${family.architecture}`);
  const share = isGiven(rope, "partial_rotary_factor") ? numberIn(rope, "partial_rotary_factor") : 1;
  if (share !== 1 && "partial_rotary_factor" in family.assumes) {
    throw notAsLlamaCpp(`partial_rotary_factor is ${share}`);
  }
  const width = Math.floor(sizes.head * share);
  if (width % 2 !== 0 || width > sizes.head) {
    throw notAsLlamaCpp(`RoPE would turn ${width} values of a head's ${sizes.head}`);
  }

  const { keys = {}, tables = {} } = SCALINGS[type]?.(rope, { model, width }) ?? {};
  const has = (key: OptionalKey): boolean => family.keys.includes(key);
  return {
    keys: {
      "rope.freq_base": f32(numberIn(rope, "rope_theta")),
      ...has("rope.dimension_count") && { "rope.dimension_count": u32(width) },
      ...has("rope.dimension_sections") && { "rope.dimension_sections": sectionsOf(rope) },
      ...has("rope.scaling.original_context_length") &&
        { "rope.scaling.original_context_length": u32(countIn(rope, ORIGINAL_LENGTH)) },
      ..."rope_local_base_freq" in family.defaults && { "rope.freq_base_swa": f32(slidingBaseOf(given, settings)) },
      ...keys,
    },
    tables,
  };
}

/** The base of the blocks with a sliding window, which llama.cpp never scales. */
function slidingBaseOf(given: Config, settings: Config): number {
  const sliding = membersOf(given.get("sliding_attention"));
  const type = sliding.get("rope_type") ?? "default";
  if (type !== "default") throw notAsLlamaCpp(`sliding blocks have the rope_type ${shown(type)}`);
  return isGiven(sliding, "rope_theta") ? numberIn(sliding, "rope_theta") : numberIn(settings, "rope_local_base_freq");
}

/** How many frequencies go to time, height and width, for a model that takes images. llama.cpp wants four. */
function sectionsOf(rope: Config): GgufValue {
  const sections = rope.get("mrope_section");
  if (Array.isArray(sections) && sections.length === 3 && sections.every(Number.isInteger)) {
    return { type: "i32", value: [...sections, 0] };
  }
  throw new Fault(
    "unsupported-job",
    `its configuration has ${shown(sections)} for mrope_section, which must be three counts.`,
  );
}

/** `width` is the number of values in a head that are rotated. */
type RopeScaling = (rope: Config, context: { model: LanguageModel; width: number }) => Partial<RopeDescription>;

/** `dynamic` needs nothing, since it scales only beyond the model's context length. */
const SCALINGS: Partial<Record<RopeType, RopeScaling>> = {
  linear: (rope) => ({ keys: scalingKeys("linear", numberIn(rope, "factor")) }),

  yarn(rope, { model }) {
    const originalLength = countIn(rope, ORIGINAL_LENGTH);
    const factor = extensionOf(rope, model);
    const keys: KeyValues = {
      ...scalingKeys("yarn", factor),
      "rope.scaling.original_context_length": u32(originalLength),
    };
    // llama.cpp rounds the ends of the ramp either way. That is accepted for a family that is published like this.
    const isUsuallyTruncated = membersOf(model.family.defaults.rope_parameters).get("truncate") ?? true;
    if (rope.get("truncate") === false && isUsuallyTruncated) throw notAsLlamaCpp("YaRN is not truncated");
    if (isGiven(rope, "truncate")) {
      keys["rope.scaling.yarn_truncate"] = { type: "bool", value: Boolean(rope.get("truncate")) };
    }
    for (const [name, assumed] of Object.entries(YARN_BETAS).filter(([name]) => isGiven(rope, name))) {
      if (rope.get(name) !== assumed) {
        throw notAsLlamaCpp(`${name} is ${shown(rope.get(name))}, and llama.cpp assumes ${assumed}`);
      }
      keys[`rope.scaling.yarn_${name}`] = f32(assumed);
    }
    const ratio = yarnAttentionOf(rope, factor) / yarnMagnitude(factor, 1);
    return { keys: ratio === 1 ? keys : { ...keys, "rope.scaling.attn_factor": f32(ratio) } };
  },

  llama3(rope, { width }) {
    const [base, factor, low, high] = ["rope_theta", "factor", "low_freq_factor", "high_freq_factor"].map((key) =>
      numberIn(rope, key)
    );
    const length = countIn(rope, ORIGINAL_LENGTH);
    // A frequency that turns often enough within the original length stays, and a slow one is divided by the factor.
    const divisors = Float32Array.from({ length: width / 2 }, (_, i) => {
      const turns = length / (2 * Math.PI * base ** (2 * i / width));
      if (turns >= high) return 1;
      if (turns <= low) return factor;
      const kept = (turns - low) / (high - low);
      return 1 / (kept + (1 - kept) / factor);
    });
    return { tables: { "rope_freqs.weight": divisors } };
  },

  longrope(rope, { model, width }) {
    const factor = extensionOf(rope, model);
    const usual = factor > 1 ? Math.sqrt(1 + Math.log(factor) / Math.log(countIn(rope, ORIGINAL_LENGTH))) : 1;
    const attention = isGiven(rope, "attention_factor") ? numberIn(rope, "attention_factor") : usual;
    const tableOf = (key: string): Float32Array => {
      const values = rope.get(key);
      if (Array.isArray(values) && values.length === width / 2 && values.every(Number.isFinite)) {
        return Float32Array.from(values);
      }
      throw new Fault("unsupported-job", `its ${key} must be a list of ${width / 2} numbers.`);
    };
    return {
      keys: { "rope.scaling.attn_factor": f32(attention) },
      tables: {
        "rope_factors_long.weight": tableOf("long_factor"),
        "rope_factors_short.weight": tableOf("short_factor"),
      },
    };
  },
};

function scalingKeys(type: string, factor: number): KeyValues {
  return { "rope.scaling.type": { type: "string", value: type }, "rope.scaling.factor": f32(factor) };
}

/** By what factor the context has been extended. */
function extensionOf(rope: Config, { settings }: LanguageModel): number {
  if (isGiven(rope, "factor")) return numberIn(rope, "factor");
  return countIn(settings, "max_position_embeddings") / countIn(rope, ORIGINAL_LENGTH);
}

function yarnMagnitude(factor: number, weight: number): number {
  return factor > 1 ? 1 + 0.1 * weight * Math.log(factor) : 1;
}

/** What transformers multiplies queries and keys by under YaRN. */
function yarnAttentionOf(rope: Config, factor: number): number {
  if (isGiven(rope, "attention_factor")) return numberIn(rope, "attention_factor");
  if (!rope.get("mscale") || !rope.get("mscale_all_dim")) return yarnMagnitude(factor, 1);
  return yarnMagnitude(factor, numberIn(rope, "mscale")) / yarnMagnitude(factor, numberIn(rope, "mscale_all_dim"));
}
