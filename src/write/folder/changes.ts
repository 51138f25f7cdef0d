// What a selection has changed about a model that affects its configuration and the other files of its folder.

import { basename } from "node:path";
import { isPeftAdapter, PEFT_WEIGHTS } from "../../architectures/adapters.ts";
import { type Dtype, FACTS, isWideFloat, parseDtype } from "../../format/dtype.ts";
import { elementCount } from "../../format/shape.ts";
import { EXTENSION, usualNameOf } from "../../format/shard_index.ts";
import { isCut, isDecoded, originOf, type Stored } from "../../listing/part.ts";
import type { Catalog } from "../../model/catalog.ts";
import type { ConfigEdit } from "../../model/config_edit.ts";
import { contentsOf, type ModelSource } from "../../model/model_source.ts";
import { cacheScalesOf, groupingOf, weightOf } from "../../model/weights.ts";
import { decodedNameOf } from "../../quantized/names.ts";
import { SECTION_KEY } from "../../quantized/settings.ts";

/** Whether the `components` of a selection are all of the model in `catalog`. */
export function isWholeModel(catalog: Catalog, components: ReadonlyMap<string, ModelSource>): boolean {
  return components.size === (catalog.components?.size ?? 1) && components.values().every(isWholeComponent);
}

/**
 * Whether a selection has every tensor uncut and under its own name. Scales and other companions may be missing, since
 * dequantizing removes them.
 */
function isWholeComponent(source: ModelSource): boolean {
  const { parts, catalog } = contentsOf(source);
  if (parts === catalog.tensors) return true;
  const taken = new Set<Stored>();
  for (const [name, part] of parts) {
    const stored = originOf(part);
    if (name !== stored.name && !(isDecoded(part) && name === decodedNameOf(stored.name))) return false;
    if (isCut(part)) return false;
    taken.add(stored);
  }
  return catalog.tensors.values().every((stored) => taken.has(stored) || groupingOf(catalog).parameters.has(stored));
}

/**
 * The edits that a component's configuration needs. Its new dtype is the one that most of its unquantized floats have.
 */
export function editOf(source: ModelSource, { isCast, notes }: { isCast?: boolean; notes: string[] }): ConfigEdit {
  const { parts, catalog } = contentsOf(source);
  const grouping = groupingOf(catalog);
  const counts = new Map<Dtype, number>();
  let changed = 0;
  let decoded = 0;
  for (const part of parts.values()) {
    const stored = originOf(part);
    if (part.dtype !== stored.dtype) changed++;
    if (isDecoded(part)) decoded++;
    if (FACTS[part.dtype].kind !== "float" || weightOf(part, grouping) || grouping.parameters.has(stored)) continue;
    // After a cast to one dtype, the cast tensors outweigh any that were exempted, however large those are.
    const weight = isCast && part.dtype !== stored.dtype ? 2 ** 40 : 1;
    counts.set(part.dtype, (counts.get(part.dtype) ?? 0) + weight * elementCount(part.shape));
  }
  const dtype = isCast || changed > 0 ? [...counts].sort((a, b) => b[1] - a[1]).at(0)?.[0] : undefined;
  if (dtype && !isWideFloat(dtype)) notes.push(`The configuration keeps its dtype: loaders widen ${dtype} to that.`);
  // A model may have nothing quantized but its KV cache.
  const cacheScales = cacheScalesOf(catalog);
  const losesCacheScales = cacheScales.size > 0 && !parts.values().some((part) => cacheScales.has(originOf(part)));
  const isDequantized = (decoded > 0 || losesCacheScales) && decoded === grouping.weights.size;
  if (decoded > 0 && !isDequantized) {
    notes.push(
      "Some weights are still quantized, so the configuration keeps its quantization. Make it exempt the others.",
    );
  }
  const earlier = catalog.config.pendingEdit;
  const { [SECTION_KEY]: _, ...plainValues } = earlier.values ?? {};
  return {
    dtype: dtype && isWideFloat(dtype) ? dtype : earlier.dtype,
    isMixed: counts.size > 1 || earlier.isMixed,
    isDequantized: isDequantized || earlier.isDequantized,
    values: isDequantized && earlier.values ? plainValues : earlier.values,
  };
}

/**
 * The file name that a model needs in a folder, if it cannot keep that of its input. An adapter takes PEFT's name, and
 * a variant such as `fp16` is dropped if the weights no longer have that dtype.
 */
export function fileNameOf(source: ModelSource, { dtype }: ConfigEdit = {}): string | undefined {
  if (isPeftAdapter(source.keys())) return PEFT_WEIGHTS;
  const [stem, variant] = usualNameOf(basename(contentsOf(source).catalog.path ?? "")).split(".");
  return dtype && (parseDtype(variant) ?? dtype) !== dtype ? stem + EXTENSION : undefined;
}
