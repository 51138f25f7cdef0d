import { quoteSome } from "../format/text.ts";
import { contentsOf, type ModelSource } from "../model/model_source.ts";
import { groupingOf } from "../model/weights.ts";
import { companionsOf } from "../ops/scales.ts";

/** A note for a command that has printed the stored numbers of `model`, if some of them are codes and not values. */
export function codesNotes(model: ModelSource): string[] {
  if (groupingOf(contentsOf(model).catalog).parameters.size === 0) return [];
  const quantized = [...companionsOf(model)].filter(([, companions]) => companions.length > 0).map(([name]) => name);
  if (quantized.length === 0) return [];
  return [`The numbers of ${quoteSome(quantized, 3)} are quantized codes. For the values, add --dequantize.`];
}
