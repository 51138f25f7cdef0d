import { contentsOf, type ModelSource } from "../model/model_source.ts";
import { toDerived } from "../model/part.ts";
import { findScale } from "../model/quantization.ts";

/** For each weight of `model` that is still quantized and was stored beside a scale, the scale's stored name. */
export function scalesOf(model: ModelSource): Map<string, string> {
  const { catalog, parts } = contentsOf(model), scales = new Map<string, string>();
  for (const [name, part] of parts) {
    const { stored, scale: applied } = toDerived(part),
      scale = applied ? undefined : findScale(stored, catalog.tensors);
    if (scale) scales.set(name, scale.name);
  }
  return scales;
}
