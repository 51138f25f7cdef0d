// A selection: new descriptions of a model's tensors, in which each quantized weight moves as a unit.
import { FACTS } from "../format/dtype.ts";
import { aboutTensor, Fault, UsageError } from "../format/errors.ts";
import { type Metadata, toMetadata } from "../format/header_scanner.ts";
import { elementCount } from "../format/shape.ts";
import { quote } from "../format/text.ts";
import { cutPart, infoOf, isCut, originOf, type Part, partFrom, regionOf, type Stored } from "../listing/part.ts";
import { followCut, isSameRegion } from "../quantized/cut.ts";
import { catchLayoutError, layoutOf } from "../quantized/formats/table.ts";
import type { Grouping, Weight } from "../quantized/grouping.ts";
import { withLayersOf } from "../quantized/markers.ts";
import { decodedNameOf, followRename, leafOf, MODEL_MARKER, moduleOf, PACKED_LEAF } from "../quantized/names.ts";
import { refusal } from "../quantized/scheme.ts";
import { isQuantizationKey } from "../quantized/settings.ts";
import { castOf, type Expression } from "../tensor/expression.ts";
import { type Region, regionOfSpecs, type SliceSpec, wholeRegion } from "../tensor/region.ts";
import { checkWholeBytes } from "../tensor/strides.ts";
import { Caster } from "./casting.ts";
import type { Catalog } from "./catalog.ts";
import { type Chooser, chooser, keepNames, type Parts, splitter } from "./choices.ts";
import type { SelectOptions } from "./select_options.ts";
import { contextOf, groupingOf, weightOf } from "./weights.ts";

/** Applies `names` and `slices` to tensors as they are stored, with no regard for weights. Throws a `Fault`. */
export function selectTensors(parts: Parts, { names, slices }: Pick<SelectOptions, "names" | "slices">): Parts {
  const named = keepNames(parts, names);
  const specsOf = chooser("slices", slices, parts);
  return slices ? new Map(Array.from(named, ([name, part]) => [name, slice(name, part, specsOf(name, part))])) : named;
}

/** Applies `options` to `parts`, which come from `catalog`. No weight is read. Throws a `Fault`. */
export function selectParts(parts: Parts, options: SelectOptions, catalog: Catalog): Parts {
  const { names, slices, split, dtype, dequantize, rename } = options;
  if (names === undefined && !slices && !split && dtype === undefined && !dequantize && !rename) return parts;
  return new Selection(parts, options, catalog).run();
}

/** The metadata of a selection: what it says of quantized layers is about those that are left. */
export function metadataOf(parts: Parts, catalog: Catalog): Metadata {
  const { metadata } = catalog;
  if (parts === catalog.tensors || !Object.keys(metadata).some(isQuantizationKey)) return metadata;
  const grouping = groupingOf(catalog);
  const names = new Map<string, string>();
  if (grouping.weights.size === 0) return metadata;
  for (const [name, part] of parts) if (weightOf(part, grouping)) names.set(originOf(part).name, name);
  if (names.size > 0) return withLayersOf(metadata, names);
  return toMetadata(Object.entries(metadata).filter(([key]) => !isQuantizationKey(key)));
}

class Selection {
  readonly #parts: Parts;
  readonly #options: SelectOptions;
  readonly #catalog: Catalog;
  readonly #grouping: Grouping<Stored>;
  readonly #named: Parts;
  readonly #specsOf: Chooser<readonly SliceSpec[]>;
  readonly #shareOf: Chooser<Region>;
  readonly #caster: Caster;
  /** By the names from before `rename`. A companion that dequantizing removes has no part. */
  readonly #result = new Map<string, Part | undefined>();
  /** The weight of each companion in the result. */
  readonly #leaders = new Map<string, string>();
  /** Packed weights that `keep` exempts under either of their names. */
  readonly #keptPacked = new Set<string>();
  #currentNames: Map<Stored, string> | undefined;

  constructor(parts: Parts, options: SelectOptions, catalog: Catalog) {
    this.#options = options;
    this.#catalog = catalog;
    this.#grouping = groupingOf(catalog);
    if (options.dequantize && this.#grouping.weights.size > 0) parts = this.#withDecodedNames(parts);
    this.#parts = parts;
    this.#named = keepNames(parts, options.names);
    this.#specsOf = chooser("slices", options.slices, parts);
    this.#shareOf = splitter(options.split, parts);
    this.#caster = new Caster(options, parts, catalog);
  }

  run(): Parts {
    const result = this.#result;
    const hasWeights = this.#grouping.weights.size > 0;
    const followers = hasWeights ? this.#companions() : undefined;
    const names = [...this.#named.keys()];
    const parts = [...this.#named.values()];
    const { slices, split } = this.#options;
    for (let i = 0; i < names.length; i++) {
      const name = names[i];
      const part = parts[i];
      const weight = hasWeights ? weightOf(part, this.#grouping) : undefined;
      if (weight) this.#addWeight(name, part, weight);
      else if (!followers?.has(originOf(part))) {
        const selected = this.#caster.apply(name, slices || split ? this.#cutAlone(name, part) : part);
        if (selected) result.set(name, selected);
      } else if (!result.has(name)) result.set(name, undefined);
    }
    if (hasWeights) { for (const [name, part] of result) if (!part) result.delete(name); }
    return this.#options.rename ? this.#renamed(result as Map<string, Part>) : result as Map<string, Part>;
  }

  /** The companions of the weights that are selected. */
  #companions(): Set<Stored> {
    const companions = this.#named.values().flatMap((part) => weightOf(part, this.#grouping)?.companions ?? []);
    return new Set(companions.map(({ tensor }) => tensor));
  }

  #isDecoding(name: string, part: Part): boolean {
    return Boolean(this.#options.dequantize) && !this.#options.keep?.(name, infoOf(name, part));
  }

  /** A packed weight that is to be decoded goes by the name of its values from the start. */
  #withDecodedNames(parts: Parts): Parts {
    const renamed = new Map<string, Part>();
    for (const [name, part] of parts) {
      const decoded = weightOf(part, this.#grouping) && !FACTS[part.dtype].minifloat ? decodedNameOf(name) : name;
      const own =
        decoded !== name && this.#isDecoding(name, part) && this.#isDecoding(decoded, part) && !parts.has(decoded)
          ? decoded
          : name;
      if (own === name && decoded !== name) this.#keptPacked.add(name);
      renamed.set(own, part);
    }
    return renamed;
  }

  /** Handles a weight of a packed format, unless it is only to be taken or cut as it is stored. Returns whether it has. */
  #addPacked(name: string, original: Part, weight: Weight<Stored>): boolean {
    const isDecoding = this.#isDecoding(name, original) && !this.#keptPacked.has(name);
    const { slices, split } = this.#options;
    if (!isDecoding && !slices && !split) return false;
    const partOf = (tensor: Stored): Part | undefined =>
      tensor === weight.codes ? original : this.#parts.get(this.#nameOf(tensor)!);
    const layout = layoutOf(weight, contextOf(this.#catalog), partOf);
    if (isDecoding && typeof layout === "string") throw refusal(weight.codes, "dequantized", layout);
    if (typeof layout !== "object" || !(isDecoding || layout.cut)) return false;
    const whole = partFrom(original, layout.decode(), { isDecoded: true, region: undefined });
    const sliced = slice(name, whole, this.#specsOf(name, whole));
    const values = cut(name, sliced, this.#shareOfWeight(name, sliced));
    if (isDecoding) {
      this.#result.set(name, this.#caster.applyToDecoded(name, values));
      return true;
    }
    const cuts = isCut(values)
      ? catchLayoutError(() => layout.cut!(values.region))
      : new Map<string, Expression<Part>>();
    if (typeof cuts === "string") throw refusal(weight.codes, "cut", cuts);
    this.#result.set(name, this.#caster.apply(name, recut(original, cuts.get(leafOf(weight.codes.name)))));
    for (const { tensor } of weight.companions) {
      const own = this.#nameOf(tensor);
      if (own === undefined) continue;
      const before = this.#parts.get(own)!;
      if (typeof slices !== "function" && this.#specsOf(own, before)) {
        throw refusal(weight.codes, "cut", `${quote(own)} belongs to it, and cannot be cut apart from it`);
      }
      this.#addCompanion(own, recut(before, cuts.get(leafOf(tensor.name))), { name, weight });
    }
    return true;
  }

  #addCompanion(own: string, part: Part, { name, weight }: { name: string; weight: Weight<Stored> }): void {
    this.#result.set(own, this.#named.has(own) ? this.#caster.applyToCompanion(own, part, weight) : part);
    if (!originOf(part).name.endsWith(MODEL_MARKER)) this.#leaders.set(own, name);
  }

  #cutAlone(name: string, part: Part): Part {
    const sliced = slice(name, part, this.#specsOf(name, part));
    // Every rank needs a scale that is for a whole tensor.
    const isShared = this.#grouping.parameters.has(originOf(part)) && elementCount(part.shape) === 1;
    return isShared ? sliced : cut(name, sliced, this.#shareOf(name, sliced));
  }

  #addWeight(name: string, original: Part, weight: Weight<Stored>): void {
    if (this.#addPacked(name, original, weight)) return;
    const sliced = slice(name, original, this.#specsOf(name, original));
    const share = cut(name, sliced, this.#shareOfWeight(name, sliced));
    const isKept = this.#keptPacked.has(name) && !this.#parts.has(decodedNameOf(name));
    const part = isKept ? share : this.#caster.apply(name, share)!;
    this.#result.set(name, part);
    if (!weightOf(part, this.#grouping)) return;

    const [unsliced, unsplit, region] = [original, sliced, part].map(regionOf);
    const worldSize = this.#options.split?.worldSize ?? 1;
    const regions = isSameRegion(unsliced, region)
      ? undefined
      : followCut(weight, { region, unsliced, unsplit, worldSize }, contextOf(this.#catalog));
    for (const { tensor, role } of weight.companions) {
      const own = this.#nameOf(tensor);
      if (own === undefined) continue;
      const before = this.#parts.get(own)!;
      const after = withRegion(before, regions?.get(tensor));
      if (this.#named.has(own) && this.#isCutOtherwise(own, { before, after, isUnknown: role === "unknown" })) {
        throw refusal(weight.codes, "cut", `${quote(own)} belongs to it, and cannot be cut apart from it`);
      }
      this.#addCompanion(own, after, { name, weight });
    }
  }

  /** A rule for the tensors called `weight` is also meant for a packed one, whose name has another ending. */
  #shareOfWeight(name: string, part: Part): Region | null | undefined {
    const share = this.#shareOf(name, part);
    const asksAgain = !share && typeof this.#options.split?.axis === "function" && PACKED_LEAF.test(leafOf(name));
    return asksAgain ? this.#shareOf(`${moduleOf(name)}weight`, part) : share;
  }

  /** Whether the caller has asked for another cut of a companion than the one that follows from its weight. */
  #isCutOtherwise(
    name: string,
    { before, after, isUnknown }: { before: Part; after: Part; isUnknown: boolean },
  ): boolean {
    // A function or a number is a rule for all tensors, which known companions are exempt from.
    const specs = typeof this.#options.slices === "function" ? undefined : this.#specsOf(name, before);
    if (!specs && !isUnknown) return false;
    return !isSameRegion(regionOf(specs ? slice(name, before, specs) : this.#cutAlone(name, before)), regionOf(after));
  }

  #nameOf(tensor: Stored): string | undefined {
    const part = this.#parts.get(tensor.name);
    if (part && originOf(part) === tensor) return tensor.name;
    this.#currentNames ??= new Map(Array.from(this.#parts, ([name, part]) => [originOf(part), name]));
    return this.#currentNames.get(tensor);
  }

  #renamed(parts: Parts): Parts {
    const nameOf = chooser("rename", this.#options.rename, this.#parts);
    const chosen = new Map<string, string>();
    const result = new Map<string, Part>();
    for (const [name, part] of parts) {
      const newName = this.#named.has(name) ? nameOf(name, part) ?? name : name;
      if (typeof newName !== "string") throw new UsageError(`The new name of ${quote(name)} must be a string.`);
      if (newName !== name) chosen.set(name, newName);
    }
    for (const [name, part] of parts) {
      const from = this.#leaders.get(name);
      const to = from && chosen.get(from);
      const newName = chosen.get(name) ?? (to && followRename(name, { from: from!, to }) || name);
      if (result.has(newName)) {
        throw new Fault("duplicate-name", `two tensors would be named ${quote(newName)}.`, newName);
      }
      result.set(newName, part);
    }
    return result;
  }
}

/** A companion, which may have been cast, with `region` of its stored tensor in place of its earlier cuts. */
function withRegion(part: Part, region: Region | undefined): Part {
  if (!region) return part;
  const origin = originOf(part);
  checkWholeBytes(origin, region);
  if (!isCut(part)) return cutPart(part, region);
  const again = cutPart(origin, region);
  return part.dtype === origin.dtype ? again : partFrom(again, castOf(again, part.dtype, { saturate: false }));
}

/** A tensor of a packed weight as its format has cut it, if it has. */
function recut(part: Part, expression: Expression<Part> | undefined): Part {
  if (!expression || expression === part) return part;
  if (expression.kind === "slice" && expression.inputs[0] === part) return cutPart(part, expression.region);
  return partFrom(part, expression, { region: wholeRegion(expression.shape) });
}

function slice(name: string, part: Part, specs: readonly SliceSpec[] | null | undefined): Part {
  if (specs === undefined || specs === null) return part;
  return cut(name, part, aboutTensor(name, () => regionOfSpecs(part.shape, specs)));
}

function cut(name: string, part: Part, region: Region | null | undefined): Part {
  if (!region) return part;
  const sliced = cutPart(part, region);
  const stored = originOf(part);
  // Refuses a cut inside a byte now, not when it is read.
  if (FACTS[stored.dtype].bits < 8) aboutTensor(name, () => checkWholeBytes(stored, regionOf(sliced)));
  return sliced;
}
