import { elementCount } from "../format/shape.ts";
import type { Stored } from "../listing/listing.ts";
import { contentsOf, type ModelSource } from "../model/model_source.ts";
import { contextOf, groupingOf, weightOf } from "../model/weights.ts";
import { layoutOf } from "../quantized/formats/table.ts";
import type { Companion } from "../quantized/grouping.ts";
import { schemeOf } from "../quantized/scheme.ts";
import type { Blocks } from "../tensor/block_scales.ts";
import { firstLeafOf } from "../tensor/expression.ts";

/** The companions of each weight of `model` that is still quantized, by the weight's name. */
export function companionsOf(model: ModelSource): Map<string, readonly Companion<Stored>[]> {
  const { catalog, parts } = contentsOf(model);
  const grouping = groupingOf(catalog);
  const found = new Map<string, Companion<Stored>[]>();
  if (grouping.weights.size === 0) return found;
  for (const [name, part] of parts) {
    const weight = weightOf(part, grouping);
    if (weight) found.set(name, weight.companions);
  }
  return found;
}

/** For each weight of `model` that is still quantized and was stored beside a scale, the scale's stored name. */
export function scalesOf(model: ModelSource): Map<string, string> {
  const scales = new Map<string, string>();
  for (const [name, companions] of companionsOf(model)) {
    const scale = companions.find(({ role }) => role === "scale");
    if (scale) scales.set(name, scale.tensor.name);
  }
  return scales;
}

/** What one scale covers, in words. */
function scaleUnitOf({ shape, blockShape }: Blocks): string {
  if (elementCount(shape) === 1) return "tensor";
  return shape.at(-1) === 1 ? "row" : `block of ${blockShape.join(" by ")}`;
}

/** A quantized weight in words. */
export interface WeightDescription {
  readonly scheme: string;
  /** The number of its values, or of its stored elements if its layout is not known. */
  readonly parameters: number;
}

/** The quantized weights of `model` by name. Their companions are listed with no scheme, as no parameters. */
export function describeWeights(model: ModelSource): Map<string, WeightDescription> {
  const { catalog, parts } = contentsOf(model);
  const grouping = groupingOf(catalog);
  const found = new Map<string, WeightDescription>();
  if (grouping.weights.size === 0) return found;
  const context = contextOf(catalog);
  for (const [name, part] of parts) {
    const weight = weightOf(part, grouping);
    const layout = weight && layoutOf(weight, context);
    const plain = weight && layout === undefined ? schemeOf(weight, context) : undefined;
    if (grouping.parameters.has(firstLeafOf(part))) found.set(name, { scheme: "", parameters: 0 });
    else if (typeof layout === "object") {
      found.set(name, { scheme: layout.scheme, parameters: elementCount(layout.shape) });
    } else if (weight?.companions.length) {
      const blocks = typeof plain === "object" && !plain.undecodable ? plain.scale : undefined;
      found.set(name, {
        scheme: blocks ? `${part.dtype} with a scale for each ${scaleUnitOf(blocks)}` : "not known",
        parameters: elementCount(part.shape),
      });
    }
  }
  return found;
}
