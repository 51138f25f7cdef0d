// Applies the options of `select` to a model's tensors. A quantized weight and its companions are treated as one unit.
import { FACTS } from "../format/dtype.ts";
import type { Fault } from "../format/errors.ts";
import { type Metadata, toMetadata } from "../format/header_scanner.ts";
import { quote } from "../format/text.ts";
import { infoOf, isCut, isDecoded, originOf, type Part, partFrom, type Stored } from "../listing/part.ts";
import type { PackedLayout } from "../quantized/formats/format.ts";
import { catchLayoutError, layoutOf } from "../quantized/formats/table.ts";
import type { Grouping, Weight } from "../quantized/grouping.ts";
import { withLayersOf } from "../quantized/markers.ts";
import { decodedNameOf, leafOf, MODEL_MARKER } from "../quantized/names.ts";
import { refusal } from "../quantized/scheme.ts";
import { isQuantizationKey } from "../quantized/settings.ts";
import type { Expression } from "../tensor/expression.ts";
import type { Region } from "../tensor/region.ts";
import { transposed } from "../tensor/view.ts";
import { Caster } from "./casting.ts";
import type { Catalog } from "./catalog.ts";
import { chooser, keepNames, type Parts } from "./choices.ts";
import { Cutter, slicePart, withPackedCut, withRegion } from "./cutting.ts";
import { renameParts } from "./renaming.ts";
import type { SelectOptions } from "./select_options.ts";
import { cacheScalesOf, contextOf, groupingOf, weightOf } from "./weights.ts";

/** Applies `names` and `slices` to tensors as they are stored, ignoring quantization. Throws a `Fault`. */
export function selectTensors(parts: Parts, { names, slices }: Pick<SelectOptions, "names" | "slices">): Parts {
  const named = keepNames(parts, names);
  const specsOf = chooser("slices", slices, parts);
  if (!slices) return named;
  return new Map(Array.from(named, ([name, part]) => [name, slicePart(name, part, specsOf(name, part))]));
}

/** Applies `options` to `parts`, which come from `catalog`. No weight is read. Throws a `Fault`. */
export function selectParts(parts: Parts, options: SelectOptions, catalog: Catalog): Parts {
  const { names, slices, split, dtype, dequantize, rename } = options;
  if (names === undefined && !slices && !split && dtype === undefined && !dequantize && !rename) return parts;
  return new Selection(parts, options, catalog).run();
}

/** The metadata of a selection. Its quantization keys are reduced to the weights that are still there and quantized. */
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

/**
 * `parts` with each packed weight that will be decoded under the name of its values, such as `weight` for `qweight`, so
 * that the other options can use that name. `keptPacked` has those that stay packed, because `keep` matches either name
 * or because the new name is taken.
 */
function withDecodedNames(
  parts: Parts,
  options: SelectOptions,
  grouping: Grouping<Stored>,
): { parts: Parts; keptPacked: ReadonlySet<string> } {
  const keptPacked = new Set<string>();
  if (!options.dequantize || grouping.weights.size === 0) return { parts, keptPacked };
  const renamed = new Map<string, Part>();
  for (const [name, part] of parts) {
    const decoded = weightOf(part, grouping) && !FACTS[part.dtype].minifloat ? decodedNameOf(name) : name;
    const isRenamed = decoded !== name && asksToDecode(options, name, part) && asksToDecode(options, decoded, part) &&
      !parts.has(decoded);
    if (decoded !== name && !isRenamed) keptPacked.add(name);
    renamed.set(isRenamed ? decoded : name, part);
  }
  return { parts: renamed, keptPacked };
}

function asksToDecode({ dequantize, keep }: SelectOptions, name: string, part: Part): boolean {
  return Boolean(dequantize) && !keep?.(name, infoOf(name, part));
}

/** A quantized weight, with the name and the part that its codes have before the selection. */
interface SelectedWeight {
  readonly name: string;
  readonly codes: Part;
  readonly weight: Weight<Stored>;
}

/** One run of `selectParts`. It leaves shapes to a `Cutter` and dtypes to a `Caster`, and keeps weights whole. */
class Selection {
  readonly #options: SelectOptions;
  readonly #catalog: Catalog;
  readonly #grouping: Grouping<Stored>;
  /** All tensors to choose from, and those that `names` asks for. */
  readonly #available: Parts;
  readonly #requested: Parts;
  readonly #keptPacked: ReadonlySet<string>;
  readonly #cutter: Cutter;
  readonly #caster: Caster;
  /** By the names from before `rename`. `undefined` reserves a companion's position until its weight is added. */
  readonly #result = new Map<string, Part | undefined>();
  /** For each companion in the result, the name of its weight. */
  readonly #weightNames = new Map<string, string>();
  #namesByOrigin: Map<Stored, string> | undefined;

  constructor(given: Parts, options: SelectOptions, catalog: Catalog) {
    this.#options = options;
    this.#catalog = catalog;
    this.#grouping = groupingOf(catalog);
    const { parts, keptPacked } = withDecodedNames(given, options, this.#grouping);
    this.#available = parts;
    this.#keptPacked = keptPacked;
    this.#requested = keepNames(parts, options.names);
    this.#cutter = new Cutter(options, parts, catalog);
    this.#caster = new Caster(options, parts, catalog);
  }

  run(): Parts {
    if (this.#grouping.weights.size > 0) this.#addAllWithWeights();
    else this.#addAll();
    const result = this.#result as Map<string, Part>;
    if (this.#options.dequantize) this.#dropCacheScales(result);
    if (!this.#options.rename) return result;
    const newNameOf = chooser("rename", this.#options.rename, this.#available);
    return renameParts(
      result,
      (name, part) => this.#requested.has(name) ? newNameOf(name, part) : undefined,
      this.#weightNames,
    );
  }

  /** While any weight stays quantized, so does the configuration, and a loader then expects those scales. */
  #dropCacheScales(result: Map<string, Part>): void {
    const scales = cacheScalesOf(this.#catalog);
    if (scales.size === 0 || result.values().some((part) => weightOf(part, this.#grouping))) return;
    for (const [name, part] of result) {
      if (scales.has(originOf(part)) && asksToDecode(this.#options, name, part)) result.delete(name);
    }
  }

  /** For a model with no quantized weight. */
  #addAll(): void {
    const names = [...this.#requested.keys()];
    const parts = [...this.#requested.values()];
    for (let i = 0; i < names.length; i++) this.#addTensor(names[i], parts[i]);
  }

  #addAllWithWeights(): void {
    const result = this.#result;
    const companions = new Set(
      this.#requested.values().flatMap((part) => weightOf(part, this.#grouping)?.companions ?? [])
        .map(({ tensor }) => tensor),
    );
    for (const [name, part] of this.#requested) {
      const weight = weightOf(part, this.#grouping);
      if (weight) this.#addWeight({ name, codes: part, weight });
      else if (!companions.has(originOf(part))) this.#addTensor(name, part);
      else if (!result.has(name)) result.set(name, undefined);
    }
    // A position that is still reserved is that of a companion whose weight was decoded.
    for (const [name, part] of result) if (!part) result.delete(name);
  }

  #addTensor(name: string, part: Part): void {
    const selected = this.#caster.apply(name, this.#cutter.apply(name, part));
    if (selected) this.#result.set(name, selected);
  }

  #addWeight(selected: SelectedWeight): void {
    const { name, codes, weight } = selected;
    const isDecoding = asksToDecode(this.#options, name, codes) && !this.#keptPacked.has(name);
    const layout = isDecoding || this.#cutter.isActive ? this.#layoutOf(selected) : undefined;
    if (isDecoding && typeof layout === "string") throw refusal(weight.codes, "dequantized", layout);
    if (typeof layout !== "object" || !(isDecoding || layout.cut)) return this.#addByCodes(selected);

    // For a packed weight, `slices` and `split` count its values, and not the words that hold them.
    const expression = isDecoding && layout.isTransposedUnquantized ? transposed(layout.decode()) : layout.decode();
    const decoded = partFrom(codes, expression, { isDecoded: true, region: undefined });
    const values = this.#cutter.applyToWeight(name, decoded).share;
    if (isDecoding) this.#result.set(name, this.#caster.applyToDecoded(name, values));
    else this.#addPacked(selected, isCut(values) ? cutsOf(weight, layout, values.region) : new Map());
  }

  #layoutOf({ codes, weight }: SelectedWeight): PackedLayout | string | undefined {
    const partOf = (tensor: Stored): Part | undefined =>
      tensor === weight.codes ? codes : this.#available.get(this.#currentNameOf(tensor)!);
    return layoutOf(weight, contextOf(this.#catalog), partOf);
  }

  /** Adds a weight that stays packed. `cuts` has those of its tensors that its format has cut, by their leaves. */
  #addPacked(selected: SelectedWeight, cuts: ReadonlyMap<string, Expression<Part>>): void {
    const { name, codes, weight } = selected;
    this.#result.set(name, this.#caster.apply(name, withPackedCut(codes, cuts.get(leafOf(weight.codes.name)))));
    for (const { tensor } of weight.companions) {
      const own = this.#currentNameOf(tensor);
      if (own === undefined) continue;
      const before = this.#available.get(own)!;
      if (this.#cutter.explicitSlicesOf(own, before)) throw cannotCutApart(weight, own);
      this.#addCompanion(own, withPackedCut(before, cuts.get(leafOf(tensor.name))), selected);
    }
  }

  /** Adds a weight that is cut along the axes of its codes, and its companions unless it is decoded. */
  #addByCodes(selected: SelectedWeight): void {
    const { name, codes, weight } = selected;
    const { sliced, share } = this.#cutter.applyToWeight(name, codes);
    const isKept = this.#keptPacked.has(name) && !this.#available.has(decodedNameOf(name));
    const part = isKept ? share : this.#caster.apply(name, share)!;
    this.#result.set(name, part);
    if (isDecoded(part)) return;

    const regions = this.#cutter.companionRegions(weight, { original: codes, sliced, share });
    for (const { tensor, role } of weight.companions) {
      const own = this.#currentNameOf(tensor);
      if (own === undefined) continue;
      const before = this.#available.get(own)!;
      const after = withRegion(before, regions?.get(tensor));
      if (this.#requested.has(own) && this.#cutter.contradicts(own, { before, after, role })) {
        throw cannotCutApart(weight, own);
      }
      this.#addCompanion(own, after, selected);
    }
  }

  #addCompanion(own: string, part: Part, { name, weight }: SelectedWeight): void {
    this.#result.set(own, this.#requested.has(own) ? this.#caster.applyToCompanion(own, part, weight) : part);
    // Many weights share the marker of the whole model, so it is not renamed with any of them.
    if (!originOf(part).name.endsWith(MODEL_MARKER)) this.#weightNames.set(own, name);
  }

  /** The name of a stored tensor after the earlier selections, unless one of them has left it out. */
  #currentNameOf(tensor: Stored): string | undefined {
    const part = this.#available.get(tensor.name);
    if (part && originOf(part) === tensor) return tensor.name;
    this.#namesByOrigin ??= new Map(Array.from(this.#available, ([name, part]) => [originOf(part), name]));
    return this.#namesByOrigin.get(tensor);
  }
}

function cutsOf(weight: Weight<Stored>, layout: PackedLayout, region: Region): Map<string, Expression<Part>> {
  const cuts = catchLayoutError(() => layout.cut!(region));
  if (typeof cuts === "string") throw refusal(weight.codes, "cut", cuts);
  return cuts;
}

function cannotCutApart({ codes }: Weight<Stored>, companion: string): Fault {
  return refusal(codes, "cut", `${quote(companion)} belongs to it, and cannot be cut apart from it`);
}
