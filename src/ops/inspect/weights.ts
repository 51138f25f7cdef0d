// What can be said of a model's quantized weights without decoding them.
import { elementCount } from "../../format/shape.ts";
import type { Stored } from "../../listing/part.ts";
import { contentsOf, type ModelSource } from "../../model/model_source.ts";
import { contextOf, groupingOf } from "../../model/weights.ts";
import { layoutOf } from "../../quantized/formats/table.ts";
import type { Weight } from "../../quantized/grouping.ts";
import { decodedNameOf } from "../../quantized/names.ts";
import { type QuantizationContext, schemeOf } from "../../quantized/scheme.ts";
import type { Blocks } from "../../tensor/block_scales.ts";
import { packingOf } from "./packing.ts";

/** One quantized weight. */
export interface WeightDescription {
  /** What people call its scheme, such as `GPTQ INT4`. Absent if that is not known. */
  readonly scheme?: string;
  /** The number of its values. Absent if it is packed in an unknown way. */
  readonly parameters?: number;
  /** The shape of its values. Absent if its layout is not known. */
  readonly shape?: readonly number[];
  /** The name that its values have after dequantizing. */
  readonly decodedName: string;
  /** The names of the tensors that it needs beside its codes, such as scales. */
  readonly companions: readonly string[];
  /** Why it cannot be dequantized, if its layout shows that. It completes a sentence. */
  readonly obstacle?: string;
}

/** The quantized weights of a model. */
export interface QuantizedWeights {
  /** By the names of their codes. */
  readonly weights: ReadonlyMap<string, WeightDescription>;
  /** The scales, zero points and markers, which are no parameters. Each has the name of its weight, if that is there. */
  readonly companions: ReadonlyMap<string, string | undefined>;
}

type LayoutDescription = Omit<WeightDescription, "decodedName" | "companions">;

/** Describes the quantized weights of a model as it was opened. */
export function describeWeights(model: ModelSource): QuantizedWeights & { weights: Map<string, WeightDescription> } {
  const { catalog } = contentsOf(model);
  const grouping = groupingOf(catalog);
  const weights = new Map<string, WeightDescription>();
  const companions = new Map<string, string | undefined>(grouping.strays.values().map(({ name }) => [name, undefined]));
  for (const weight of grouping.weights.values()) {
    const { name } = weight.codes;
    const names = weight.companions.map(({ tensor }) => tensor.name);
    for (const companion of names) companions.set(companion, name);
    const layout = describeLayout(weight, contextOf(catalog));
    if (layout) weights.set(name, { ...layout, decodedName: decodedNameOf(name), companions: names });
  }
  return { weights, companions };
}

/** Gives `undefined` for FP8 or integers that need no scale, since those are ordinary numbers. */
function describeLayout(weight: Weight<Stored>, context: QuantizationContext): LayoutDescription | undefined {
  const packed = layoutOf(weight, context);
  if (typeof packed === "string") return describeUndecodable(weight, packed);
  if (packed) return { scheme: packed.scheme, shape: packed.shape, parameters: elementCount(packed.shape) };
  const scheme = schemeOf(weight, context);
  if (typeof scheme === "string") return describeUndecodable(weight, scheme);
  if (!scheme.scale) return undefined;
  const { dtype, shape } = weight.codes;
  if (scheme.undecodable === undefined) {
    const name = `${dtype} with a scale for each ${scaleUnitOf(shape, scheme.scale, context)}`;
    return { scheme: name, shape, parameters: elementCount(shape) };
  }
  const described = describeUndecodable(weight, scheme.undecodable);
  return scheme.packedAxis === undefined ? { ...described, parameters: elementCount(shape) } : described;
}

function describeUndecodable(weight: Weight<Stored>, obstacle: string): LayoutDescription {
  return { ...packingOf(weight), obstacle };
}

/** What one scale covers, in words. The configuration's block is preferred, since a small weight may be just one. */
function scaleUnitOf(
  weightShape: readonly number[],
  { shape, blockShape }: Blocks,
  { settings }: QuantizationContext,
): string {
  if (shape.at(-1) === 1 && blockShape.at(-2) === 1) return "row";
  const givesScales = (block: readonly number[]): boolean =>
    weightShape.every((length, axis) => Math.ceil(length / (block.at(axis - shape.length) ?? 1)) === shape[axis]);
  const stated = settings?.blockShapes.find(givesScales);
  if (stated) return `block of ${stated.join(" by ")}`;
  return elementCount(shape) === 1 ? "tensor" : `block of ${blockShape.join(" by ")}`;
}
