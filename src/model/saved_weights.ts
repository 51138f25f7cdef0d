// Keeps quantized weights decodable after a save. In the new file, only names, shapes and metadata show which tensors
// form one weight.
import type { ByName } from "../format/entries.ts";
import { type Metadata, toMetadata } from "../format/header_scanner.ts";
import { quote } from "../format/text.ts";
import { originOf, type Part, type Stored } from "../listing/part.ts";
import { isSameCover } from "../quantized/blocks.ts";
import { layoutOf } from "../quantized/formats/table.ts";
import { type Grouping, groupWeights, type Weight } from "../quantized/grouping.ts";
import { LAYERS_KEY } from "../quantized/markers.ts";
import { type QuantizationContext, refusal, schemeOf } from "../quantized/scheme.ts";
import { SECTION_KEY } from "../quantized/settings.ts";
import type { Catalog } from "./catalog.ts";
import { contextOf, groupingOf, weightOf } from "./weights.ts";

/** Throws a `Fault` if the names of `parts` would separate a quantized weight from one of its companions. */
export function checkWeightsHold(parts: ByName<Part>, catalog: Catalog): void {
  const before = groupingOf(catalog);
  if (parts === catalog.tensors || before.weights.size === 0 || keepsAllNames(parts, before)) return;
  const listed = Array.from(parts, ([name, part]) => ({ name, dtype: part.dtype, shape: part.shape, part }));
  const after = groupWeights(listed);
  for (const tensor of listed) {
    const weight = weightOf(tensor.part, before);
    if (!weight) continue;
    const roles = new Map(
      after.weights.get(tensor)?.companions.map(({ tensor, role }) => [originOf(tensor.part), role]),
    );
    // A companion with an unknown role may be renamed to a known one, by a user who knows what it is.
    const lost = weight.companions.find(({ tensor, role }) =>
      role === "unknown" ? !roles.has(tensor) : roles.get(tensor) !== role
    );
    if (!lost) continue;
    throw refusal(
      weight.codes,
      `saved as ${quote(tensor.name)}`,
      `${
        quote(lost.tensor.name)
      } would no longer be found as its companion. Keep the two in one layer, with the same endings`,
    );
  }
}

/** Whether each quantized weight in `parts` is there with all its companions, under their stored names. */
function keepsAllNames(parts: ByName<Part>, grouping: Grouping<Stored>): boolean {
  const isInPlace = (tensor: Stored): boolean => parts.has(tensor.name) && originOf(parts.get(tensor.name)!) === tensor;
  return parts.values().every((part) => {
    const weight = weightOf(part, grouping);
    return !weight || (isInPlace(weight.codes) && weight.companions.every(({ tensor }) => isInPlace(tensor)));
  });
}

/**
 * The metadata that a file of `parts` needs to be decoded correctly: ComfyUI's list of layers, taken from `metadata`,
 * and the quantization section of the configuration.
 */
export function neededMetadata(parts: ByName<Part>, catalog: Catalog, metadata: Metadata): Metadata {
  if (groupingOf(catalog).weights.size === 0) return toMetadata([]);
  const pairs = [[LAYERS_KEY, metadata[LAYERS_KEY]], [SECTION_KEY, settingsToCarry(parts, catalog)]];
  return toMetadata(pairs.filter((pair): pair is [string, string] => pair[1] !== undefined));
}

/** The quantization section as JSON, if some weight in `parts` cannot do without it. */
function settingsToCarry(parts: ByName<Part>, catalog: Catalog): string | undefined {
  const grouping = groupingOf(catalog);
  for (const part of parts.values()) {
    const weight = weightOf(part, grouping);
    if (!weight?.companions.length) continue;
    const context = contextOf(catalog);
    if (!context.settings?.text) return undefined;
    // A cut weight is saved without a `config.json`, so the file must carry the settings if its layout needs them.
    const isCut = String(part.shape) !== String(weight.codes.shape);
    if (isCut && layoutNeedsSettings(weight, context)) return context.settings.text;
    if (decodesWronglyAlone(weight, context)) return context.settings.text;
  }
}

/** Whether the weight has a packed layout that only its configuration settles. */
function layoutNeedsSettings(weight: Weight<Stored>, context: QuantizationContext): boolean {
  const alone = layoutOf(weight, { ...context, settings: undefined });
  return typeof alone === "string" || (alone === undefined && layoutOf(weight, context) !== undefined);
}

/** Whether the weight would decode without its configuration, and then to other values than with it. */
function decodesWronglyAlone(weight: Weight<Stored>, context: QuantizationContext): boolean {
  const alone = schemeOf(weight, { settings: undefined, isFragment: false });
  if (typeof alone === "string" || alone.undecodable) return false;
  const known = schemeOf(weight, context);
  return typeof known === "string" || known.undecodable !== undefined ||
    (known.scale !== undefined && !isSameCover(known.scale, alone.scale!));
}
