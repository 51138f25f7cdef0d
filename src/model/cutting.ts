// The part of a selection that changes shapes.
import { FACTS } from "../format/dtype.ts";
import { aboutTensor } from "../format/errors.ts";
import { elementCount } from "../format/shape.ts";
import { cutPart, isCut, originOf, type Part, partFrom, regionOf, type Stored } from "../listing/part.ts";
import { followCut, isSameRegion } from "../quantized/cut.ts";
import type { Grouping, Weight } from "../quantized/grouping.ts";
import { leafOf, moduleOf, PACKED_LEAF, type Role } from "../quantized/names.ts";
import { castOf, type Expression } from "../tensor/expression.ts";
import { type Region, regionOfSpecs, type SliceSpec, wholeRegion } from "../tensor/region.ts";
import { checkWholeBytes } from "../tensor/strides.ts";
import type { Catalog } from "./catalog.ts";
import { type Chooser, chooser, type Parts, splitter } from "./choices.ts";
import type { SelectOptions } from "./select_options.ts";
import { contextOf, groupingOf } from "./weights.ts";

/** Applies `slices` and `split`. Its methods throw a `Fault`. */
export class Cutter {
  /** Whether either option was given. */
  readonly isActive: boolean;
  readonly #options: SelectOptions;
  readonly #catalog: Catalog;
  readonly #grouping: Grouping<Stored>;
  readonly #specsOf: Chooser<readonly SliceSpec[]>;
  readonly #shareOf: Chooser<Region>;

  constructor(options: SelectOptions, parts: Parts, catalog: Catalog) {
    this.isActive = Boolean(options.slices || options.split);
    this.#options = options;
    this.#catalog = catalog;
    this.#grouping = groupingOf(catalog);
    this.#specsOf = chooser("slices", options.slices, parts);
    this.#shareOf = splitter(options.split, parts);
  }

  /** Cuts a tensor that does not have to follow a quantized weight. */
  apply(name: string, part: Part): Part {
    if (!this.isActive) return part;
    const sliced = slicePart(name, part, this.#specsOf(name, part));
    // A scale with one element applies to the whole tensor, so every rank needs it.
    const isPerTensorScale = this.#grouping.parameters.has(originOf(part)) && elementCount(part.shape) === 1;
    return isPerTensorScale ? sliced : checkedCut(name, sliced, this.#shareOf(name, sliced));
  }

  /** Cuts the codes or the decoded values of a quantized weight. `sliced` is the step before `split`. */
  applyToWeight(name: string, part: Part): { sliced: Part; share: Part } {
    const sliced = slicePart(name, part, this.#specsOf(name, part));
    return { sliced, share: checkedCut(name, sliced, this.#shareOfWeight(name, sliced)) };
  }

  /** The region to take of each companion, given the weight's codes at each step. Absent if the codes were not cut. */
  companionRegions(
    weight: Weight<Stored>,
    codes: { original: Part; sliced: Part; share: Part },
  ): Map<Stored, Region> | undefined {
    const [unsliced, unsplit, region] = [codes.original, codes.sliced, codes.share].map(regionOf);
    if (isSameRegion(unsliced, region)) return undefined;
    const worldSize = this.#options.split?.worldSize ?? 1;
    return followCut(weight, { region, unsliced, unsplit, worldSize }, contextOf(this.#catalog));
  }

  /** The slices that the caller has given for this very name. A function is a general rule, and does not count. */
  explicitSlicesOf(name: string, part: Part): ReturnType<Chooser<readonly SliceSpec[]>> {
    return typeof this.#options.slices === "function" ? undefined : this.#specsOf(name, part);
  }

  /**
   * Whether the options ask for another cut of a companion than `after`, which follows from its weight. General rules
   * count only for a companion whose role is unknown.
   */
  contradicts(name: string, { before, after, role }: { before: Part; after: Part; role: Role }): boolean {
    const specs = this.explicitSlicesOf(name, before);
    if (!specs && role !== "unknown") return false;
    const requested = specs ? slicePart(name, before, specs) : this.apply(name, before);
    return !isSameRegion(regionOf(requested), regionOf(after));
  }

  /** An `axis` function that matches `weight` is also meant for a packed weight, such as `qweight`. */
  #shareOfWeight(name: string, part: Part): Region | null | undefined {
    const share = this.#shareOf(name, part);
    const triesPlainName = !share && typeof this.#options.split?.axis === "function" && PACKED_LEAF.test(leafOf(name));
    return triesPlainName ? this.#shareOf(`${moduleOf(name)}weight`, part) : share;
  }
}

/** Cuts a companion to `region` of its stored tensor. That replaces its earlier cuts, and keeps its dtype. */
export function withRegion(part: Part, region: Region | undefined): Part {
  if (!region) return part;
  const origin = originOf(part);
  checkWholeBytes(origin, region);
  if (!isCut(part)) return cutPart(part, region);
  const again = cutPart(origin, region);
  return part.dtype === origin.dtype ? again : partFrom(again, castOf(again, part.dtype, { saturate: false }));
}

/** The part for `expression`, which `PackedLayout.cut` has made of `part`. Without one, `part` stays whole. */
export function withPackedCut(part: Part, expression: Expression<Part> | undefined): Part {
  if (!expression || expression === part) return part;
  if (expression.kind === "slice" && expression.inputs[0] === part) return cutPart(part, expression.region);
  return partFrom(part, expression, { region: wholeRegion(expression.shape) });
}

/** Applies the arguments of `Tensor.slice`, if there are any. `name` is for messages. */
export function slicePart(name: string, part: Part, specs: readonly SliceSpec[] | null | undefined): Part {
  if (specs === undefined || specs === null) return part;
  return checkedCut(name, part, aboutTensor(name, () => regionOfSpecs(part.shape, specs)));
}

function checkedCut(name: string, part: Part, region: Region | null | undefined): Part {
  if (!region) return part;
  const sliced = cutPart(part, region);
  const stored = originOf(part);
  // Refuse a cut inside a byte now, and not only when the tensor is read.
  if (FACTS[stored.dtype].bits < 8) aboutTensor(name, () => checkWholeBytes(stored, regionOf(sliced)));
  return sliced;
}
