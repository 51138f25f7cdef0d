// What a model's configuration says of its quantization.
import type { Metadata } from "../format/header_scanner.ts";
import { membersOf, parsePythonJson } from "../format/json.ts";
import { quote } from "../format/text.ts";

/** The file beside a model that has its configuration. */
export const CONFIG_NAME = "config.json";
/** Older exports of ModelOpt describe their quantization only in this file. */
export const MODELOPT_CONFIG_NAME = "hf_quant_config.json";
/** Configurations that list every layer or label reach a few megabytes. */
export const MAX_CONFIG_BYTES = 2 ** 26;
/** The section of a configuration, and the metadata key that holds a copy of it where the file needs one. */
export const SECTION_KEY = "quantization_config";
/** Every name of that section. Older compressed-tensors and MLX use their own. */
export const SECTION_KEYS: readonly string[] = [SECTION_KEY, "compression_config", "quantization"];

/** What a configuration's quantization section says that matters for cutting and decoding weights. */
export interface QuantizationSettings {
  /** The section as JSON. */
  readonly text: string;
  /** Its members. */
  readonly section: ReadonlyMap<string, unknown>;
  /** Its `quant_method`, under one name for all of ModelOpt's. */
  readonly method: string | undefined;
  /** The shapes of the blocks that share one scale, for the last axes of a weight. Layers may differ. */
  readonly blockShapes: readonly (readonly number[])[];
  /** The widths of the codes, in bits, that compressed-tensors states. Layers may differ. */
  readonly widths: readonly unknown[];
  /** If the values are not simply codes times scales: the reason, as a clause for a message. */
  readonly obstacle: string | undefined;
  /** A reason that rules out the packed formats too: rotated weights, or a configuration that cannot be read. */
  readonly blocker: string | undefined;
  /** The `model_type` beside the section. */
  readonly modelType?: unknown;
  /** Whether every weight has a zero point. */
  readonly isAsymmetric?: boolean;
  /**
   * Set for a verified model, whose seal does not cover the configuration. The shapes alone must then imply the same
   * blocks.
   */
  readonly isUntrusted?: boolean;
}

/** Methods whose scales lie in the order of the weight's own axes. */
const PLAIN_METHODS = [
  "fp8",
  "fbgemm_fp8",
  "compressed-tensors",
  "modelopt",
  "quark",
  "bitsandbytes",
  "mxfp4",
  "auto-round",
];
/** The keys by which compressed-tensors, ModelOpt, Quark and auto-round declare a quantized KV cache. */
const CACHE_KEY = /^(?:kv_cache_(?:scheme|quant_algo|quant_config|group)|static_(?:kv|attention)_dtype)$/;
const ROTATION = /rotat|hadamard|transform_config|convrot|quarot|spinquant/i;
const MAX_DEPTH = 8;

/** Whether a metadata key describes a quantization. */
export function isQuantizationKey(key: string): boolean {
  return /^_?quantization/.test(key);
}

/** Whether a JSON value switches something on. */
export function isSet(value: unknown): boolean {
  return typeof value === "object" && value !== null ? Object.keys(value).length > 0 : Boolean(value);
}

/** Reads the bytes of a configuration. Gives `undefined` if it has no quantization, and throws if it is not JSON. */
export function settingsOfConfig(bytes: Uint8Array): QuantizationSettings | undefined {
  const config = membersOf(parsePythonJson(new TextDecoder().decode(bytes)));
  // A multimodal model may have the section in its `text_config`.
  const sections = SECTION_KEYS.map((key) => config.get(key));
  // ModelOpt's own file may be nothing but the section.
  if (config.has("quant_algo")) sections.push(Object.fromEntries(config));
  const settings = settingsOf([...sections, membersOf(config.get("text_config")).get(SECTION_KEY)].find(isSet));
  return settings && { ...settings, modelType: config.get("model_type") };
}

/** Stands in for a configuration that could not be read, and makes any job that needs it fail with `reason`. */
export function unreadableSettings(reason: string, file: string = CONFIG_NAME): QuantizationSettings {
  const obstacle = `${file} cannot be read: ${reason}`;
  return { text: "", section: new Map(), method: undefined, blockShapes: [], widths: [], obstacle, blocker: obstacle };
}

/** Reads a section, which may be given as its text. */
export function settingsOf(given: unknown): QuantizationSettings | undefined {
  const section = membersOf(given);
  if (section.size === 0) return undefined;
  const method = methodOf(section);
  const schemes = Array.from(
    membersOf(section.get("config_groups")).values(),
    (group) => membersOf(membersOf(group).get("weights")),
  );
  const blockShapes = [
    section.get("weight_block_size"),
    ...schemes.flatMap((scheme) => [scheme.get("block_structure"), [1, scheme.get("group_size")]]),
  ].filter((shape): shape is number[] =>
    Array.isArray(shape) && shape.length > 0 && shape.every((length) => Number.isSafeInteger(length) && length > 0)
  );
  const rotation = findRotation(section, 0);
  const blocker = rotation && `its configuration has ${quote(rotation)}, so it is stored rotated`;
  const obstacle = method !== undefined && !PLAIN_METHODS.includes(method)
    ? `its configuration names the method ${quote(method)}, whose layout is not known here`
    : blocker;
  const isAsymmetric = schemes.length > 0 && schemes.every((scheme) => scheme.get("symmetric") === false);
  return {
    text: JSON.stringify(Object.fromEntries(section)),
    section,
    method,
    blockShapes,
    widths: schemes.map((scheme) => scheme.get("num_bits")),
    obstacle,
    blocker,
    isAsymmetric,
  };
}

function methodOf(section: ReadonlyMap<string, unknown>): string | undefined {
  if (!section.has("quant_method")) return section.has("quant_algo") ? "modelopt" : undefined;
  return String(section.get("quant_method")).replace(/^modelopt_.*/s, "modelopt").replace(/^intel\//, "");
}

/**
 * For image models, ModelOpt may pad NVFP4 weights and tile their scales after its export, and records neither. It then
 * writes its configuration into the `metadata`, spelled otherwise than the copy that we write there.
 */
export function isReworkedByModelOpt(metadata: Metadata): boolean {
  return settingsOf(metadata[SECTION_KEY])?.text !== metadata[SECTION_KEY];
}

/** Whether the settings declare a quantized KV cache. */
export function declaresCache({ section }: QuantizationSettings): boolean {
  return section.entries().some(([key, value]) => CACHE_KEY.test(key) && isSet(value));
}

/** The values that auto-round gives to the setting `key`: for the model, and for layers that have their own. */
export function statedValuesOf(section: ReadonlyMap<string, unknown>, key: string): unknown[] {
  const layers = Array.from(membersOf(section.get("extra_config")).values(), membersOf);
  return [section, ...layers].map((settings) => settings.get(key));
}

function findRotation(members: ReadonlyMap<string, unknown>, depth: number): string | undefined {
  for (const [key, value] of members) {
    if (ROTATION.test(key) && isSet(value)) return key;
    if (key === "name" && typeof value === "string" && ROTATION.test(value)) return value;
    const found = typeof value === "object" && depth < MAX_DEPTH && findRotation(membersOf(value), depth + 1);
    if (found) return found;
  }
}
