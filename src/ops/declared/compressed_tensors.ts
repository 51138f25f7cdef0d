// compressed-tensors declares a layer quantized if it matches a target of some group, and no entry of `ignore`.

import { type LayerKind, parentOf } from "../../architectures/row.ts";
import { VLLM_STACKS } from "../../architectures/vllm.ts";
import { membersOf } from "../../format/json.ts";
import { pythonRegExp } from "../../format/python_regexp.ts";
import { formatShape, quote } from "../../format/text.ts";
import type { ModelSource } from "../../model/model_source.ts";
import type { DeclaredLayer } from "./layers.ts";

type ConfigSection = ReadonlyMap<string, unknown>;
/** Whether an entry matches a layer's name. */
type LayerMatcher = (name: string) => boolean;

/** The kinds of layer that a class name in `targets` or `ignore` matches. vLLM counts experts as linear layers. */
const CLASSES: ReadonlyMap<string, readonly (LayerKind | undefined)[]> = new Map([
  ["Linear", ["linear", "router", "tower", "outer", "tied", "head", "experts"]],
  ["Embedding", ["embedding"]],
]);
/** The leaf and the dtype of the codes, for each format. */
const FORMATS: ReadonlyMap<unknown, readonly [leaf: string, dtype: string]> = new Map([
  ["float-quantized", ["weight", "F8_E4M3"]],
  ["mxfp8-quantized", ["weight", "F8_E4M3"]],
  ["int-quantized", ["weight", "I8"]],
  ["pack-quantized", ["weight_packed", "I32"]],
  ["nvfp4-pack-quantized", ["weight_packed", "U8"]],
  ["mxfp4-pack-quantized", ["weight_packed", "U8"]],
]);
/** Longer names are skipped: no real layer has one, and matching them would be slow. */
const MAX_NAME_LENGTH = 256;

/** A test that says how a layer differs from what `section` declares. It completes a sentence about the section. */
export function compressedTensorsMismatch(
  section: ConfigSection,
  model: ModelSource,
): (layer: DeclaredLayer) => string | undefined {
  const groups = Array.from(membersOf(section.get("config_groups")).values(), membersOf)
    .filter((group) => group.get("weights"));
  const ignore = listOf(section.get("ignore"));
  const entries = new Set([...ignore, ...groups.flatMap((group) => listOf(group.get("targets")))]);
  const matchers = new Map(Array.from(entries, (entry) => [entry, matcherOf(entry)]));
  // A layer may be declared by an entry that cannot be matched here, so then nothing is certain.
  if (matchers.values().some((matcher) => !matcher) || isSparse(section)) {
    return () => undefined;
  }
  const plainIgnored = new Set(ignore);
  const ignorePatterns = ignore.filter((entry) => entry.startsWith("re:"));
  const matchesAny = (some: readonly string[], name: string): boolean =>
    some.some((entry) => matchers.get(entry)!(name));

  return (layer) => {
    const { name, kind, tensor, isQuantized } = layer;
    if (kind === undefined || name.length > MAX_NAME_LENGTH) return undefined;
    if (layer.mayBeStacked === false) return `needs the experts of ${quote(name)} one by one, but they are stacked`;
    const spellings = spellingsOf(layer);
    const isOfClass = (some: readonly string[]): boolean => some.some((entry) => CLASSES.get(entry)?.includes(kind));
    const isIgnored = (some: string[]): boolean =>
      some.some((each) => plainIgnored.has(each) || matchesAny(ignorePatterns, each));
    const open = spellings.filter((some) => !isIgnored(some)).flat();
    const group = open.length === 0 ? undefined : groups.find((group) => {
      const targets = listOf(group.get("targets"));
      return isOfClass(targets) || open.some((each) => matchesAny(targets, each));
    });
    if (!group) {
      return isQuantized ? `does not declare ${quote(name)}, whose codes would be taken for weights` : undefined;
    }
    if (tensor === undefined) return `declares ${quote(name)} quantized, but that is tied and has no scale`;
    if (!isQuantized) return `declares ${quote(open[0])} quantized, but ${quote(tensor)} is not`;
    return layer.mayBeStacked === undefined
      ? layoutMismatch(layer, new Map([...section, ...nonNull(group)]), model)
      : undefined;
  };
}

function listOf(value: unknown): string[] {
  return Array.isArray(value) ? value.map(String) : [];
}

function nonNull(members: ConfigSection): [string, unknown][] {
  return [...members].filter(([, value]) => value !== null);
}

function isSparse(section: ConfigSection): boolean {
  return (membersOf(section.get("sparsity_config")).get("format") ?? "dense") !== "dense";
}

/** Gives `undefined` for a pattern that is not matched here, and for a class that the table does not know. */
function matcherOf(entry: string): LayerMatcher | undefined {
  if (/^[A-Z]\w*$/.test(entry) && !CLASSES.has(entry)) return undefined;
  if (!entry.startsWith("re:")) return (name) => name === entry;
  const pattern = pythonRegExp(entry.slice("re:".length), { before: "^" });
  return pattern && ((name) => pattern.test(name));
}

/** For each module that a layer becomes, the names under which an entry may mean it. */
function spellingsOf({ name, kind, loaded, optionalPrefix = "", mayBeStacked }: DeclaredLayer): string[][] {
  if (kind !== "experts") {
    return loaded.map((each) => each.startsWith(optionalPrefix) ? [each, each.slice(optionalPrefix.length)] : [each]);
  }
  const parent = parentOf(loaded[0]);
  const first = Object.values(VLLM_STACKS).flat().map((projection) => `${parent}.0.${projection}`);
  // vLLM tests the name of the first expert, also where the checkpoint has a stack.
  return [[...mayBeStacked ? first : [name, loaded[0]], parent]];
}

/** `settings` are those of the section, overridden by those of the layer's group. */
function layoutMismatch(
  { name, tensor }: DeclaredLayer,
  settings: ConfigSection,
  model: ModelSource,
): string | undefined {
  const format = settings.get("format");
  const [leaf, dtype] = FORMATS.get(format) ?? [];
  if (!model.has(`${name}.weight_scale`)) return `declares ${quote(name)} quantized, but it has no weight_scale`;
  if (leaf === undefined || settings.get("quantization_status") !== "compressed") return undefined;
  const codes = model.info(tensor!);
  if (tensor !== `${name}.${leaf}` || codes.dtype !== dtype) {
    return `declares ${quote(name)} as ${format}, but it is stored as ${quote(tensor!)} in ${codes.dtype}`;
  }
  const weights = membersOf(settings.get("weights"));
  const scale = model.info(`${name}.weight_scale`);
  const isPacked = leaf === "weight_packed";
  const columns = isPacked ? 8 * codes.byteLength / codes.shape[0] / Number(weights.get("num_bits")) : codes.shape[1];
  const groups = groupsPerRow(weights, columns);
  if (groups === undefined || scale.shape.length !== 2 || scale.shape[1] === groups) return undefined;
  return `gives each row of ${quote(name)} ${groups} scales, but its weight_scale is ${formatShape(scale.shape)}`;
}

function groupsPerRow(weights: ConfigSection, columns: number): number | undefined {
  const sizes = new Map([
    ["channel", columns],
    ["group", weights.get("group_size")],
    ["tensor_group", weights.get("group_size")],
    ["block", membersOf(weights.get("block_structure")).get("1")],
  ]);
  const size = sizes.get(String(weights.get("strategy")));
  // If the codes do not fill whole words, the number of columns cannot be derived from the size.
  return typeof size === "number" && size > 0 && Number.isInteger(columns) ? Math.ceil(columns / size) : undefined;
}
