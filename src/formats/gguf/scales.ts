// Beside an NVFP4 weight, llama.cpp stores a scale for the whole tensor, or for each expert, and applies it to the product.
import type { Resolved } from "../../engine/source.ts";
import { isWideFloat } from "../../format/dtype.ts";
import { elementCount } from "../../format/shape.ts";
import { quote } from "../../format/text.ts";
import { scaledByEach } from "../../tensor/decoding.ts";
import { bytesAt } from "../../tensor/expression.ts";
import type { ContainerEntry } from "../container.ts";
import { corrupt } from "../faults.ts";

/** Scales for the inputs of a layer and for the KV cache, which a model with decoded weights has no use for. */
const ACTIVATION_SCALE = /\.(?:input|k|v)_scale$/;

/** `tensors`, such that dequantizing applies each of those scales to its weight, and leaves no scale behind. */
export function withScalesApplied(tensors: readonly ContainerEntry[]): ContainerEntry[] {
  const byPath = new Map(tensors.map((entry) => [entry.path, entry]));
  for (const entry of tensors) {
    const { path, found } = entry;
    if (ACTIVATION_SCALE.test(path)) byPath.set(path, { ...entry, isDroppedByDequantizing: true });
    if (!("code" in found) || found.packed?.type !== "NVFP4" || !found.decoded || !path.endsWith(".weight")) continue;
    const scale = byPath.get(path.replace(/weight$/, "scale"));
    // The parts of a split model come here one by one, and then together.
    if (!scale || scale.isDroppedByDequantizing) continue;
    const { decoded } = found;
    const factors = factorsOf(scale, decoded.shape);
    const join = (): Resolved => scaledByEach(decoded.join(), factors);
    byPath.set(path, { ...entry, found: { ...found, decoded: { ...decoded, join } } });
    byPath.set(scale.path, { ...scale, isDroppedByDequantizing: true });
  }
  // Repeated names must stay, to be refused.
  return byPath.size < tensors.length ? [...tensors] : [...byPath.values()];
}

/** The data of the scale for a weight of `shape`. Throws a `Fault`. */
function factorsOf({ path, found }: ContainerEntry, shape: readonly number[]): Resolved {
  const counts = shape.length === 3 ? [1, shape[0]] : [1];
  if (!("extent" in found) || !isWideFloat(found.dtype) || !counts.includes(elementCount(found.shape))) {
    throw corrupt(`${quote(path)} is neither one scale for its weight, nor one for each expert`);
  }
  const { source, byteOffset, byteLength } = found.extent;
  return bytesAt(source, byteOffset, { dtype: found.dtype, shape: found.shape, byteLength });
}
