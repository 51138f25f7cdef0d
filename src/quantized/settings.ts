// What a model's configuration says of its quantization.
import { membersOf, parsePythonJson } from "../format/json.ts";
import { quote } from "../format/text.ts";

/** The file beside a model that has its configuration. */
export const CONFIG_NAME = "config.json";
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
  /** Its `quant_method`. */
  readonly method: string | undefined;
  /** The shapes of the blocks that share one scale, for the last axes of a weight. Layers may differ. */
  readonly blockShapes: readonly (readonly number[])[];
  /** If the values are not simply codes times scales: the reason, as a clause for a message. */
  readonly obstacle: string | undefined;
  /** A reason that rules out the packed formats too: rotated weights, or a configuration that cannot be read. */
  readonly blocker: string | undefined;
  /** Whether every weight has a zero point. */
  readonly isAsymmetric?: boolean;
  /**
   * Set for a verified model, whose seal does not cover the configuration. The shapes alone must then imply the same
   * blocks.
   */
  readonly isUntrusted?: boolean;
}

/** Methods whose scales lie in the order of the weight's own axes. */
const PLAIN_METHODS = ["fp8", "fbgemm_fp8", "compressed-tensors", "modelopt", "quark", "bitsandbytes", "mxfp4"];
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
  return settingsOf([...sections, membersOf(config.get("text_config")).get(SECTION_KEY)].find(isSet));
}

/** Stands in for a configuration that could not be read, and makes any job that needs it fail with `reason`. */
export function unreadableSettings(reason: string): QuantizationSettings {
  const obstacle = `${CONFIG_NAME} cannot be read: ${reason}`;
  return { text: "", section: new Map(), method: undefined, blockShapes: [], obstacle, blocker: obstacle };
}

/** Reads a section, which may be given as its text. */
export function settingsOf(given: unknown): QuantizationSettings | undefined {
  const section = membersOf(given);
  if (section.size === 0) return undefined;
  const method = section.has("quant_method") ? String(section.get("quant_method")) : undefined;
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
    obstacle,
    blocker,
    isAsymmetric,
  };
}

function findRotation(members: ReadonlyMap<string, unknown>, depth: number): string | undefined {
  for (const [key, value] of members) {
    if (ROTATION.test(key) && isSet(value)) return key;
    if (key === "name" && typeof value === "string" && ROTATION.test(value)) return value;
    const found = typeof value === "object" && depth < MAX_DEPTH && findRotation(membersOf(value), depth + 1);
    if (found) return found;
  }
}
