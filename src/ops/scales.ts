import type { Stored } from "../listing/part.ts";
import { contentsOf, type ModelSource } from "../model/model_source.ts";
import { groupingOf, weightOf } from "../model/weights.ts";
import type { Companion } from "../quantized/grouping.ts";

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
