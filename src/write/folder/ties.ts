// Tensors that a model holds twice.

import { EMBEDDINGS_NAME, HEAD_NAME } from "../../architectures/conventions.ts";
import { areIdentical } from "../../engine/scan.ts";
import type { Source } from "../../engine/source.ts";
import { firstRangeOf, originOf, resolve, type Stored } from "../../listing/part.ts";
import { contentsOf, type ModelSource } from "../../model/model_source.ts";
import { groupingOf, weightOf } from "../../model/weights.ts";

/**
 * The names of the head and the embeddings, if the model has both with identical bytes. A quantized head never counts.
 */
export async function findTiedHead(
  source: ModelSource,
  signal?: AbortSignal,
): Promise<{ head: string; embeddings: string } | undefined> {
  const { parts, catalog } = contentsOf(source);
  const names = [...parts.keys()];
  const heads = names.filter((name) => HEAD_NAME.test(name));
  const [head] = heads;
  const part = heads.length === 1 ? parts.get(head)! : undefined;
  if (!part || part.byteLength === 0 || weightOf(part, groupingOf(catalog))) return undefined;
  for (const embeddings of names.filter((name) => EMBEDDINGS_NAME.test(name))) {
    const other = parts.get(embeddings)!;
    if (other.dtype !== part.dtype || String(other.shape) !== String(part.shape)) continue;
    const [isSame] = await areIdentical([resolve(part)], [resolve(other)], { signal });
    if (isSame) return { head, embeddings };
  }
}

/**
 * The tensors of a checkpoint that share their storage with an earlier one, and the bytes that saving them as copies
 * adds.
 */
export function duplicatesOf(source: ModelSource): { names: string[]; byteLength: number } {
  const { parts, catalog } = contentsOf(source);
  const seen = new Map<Source, Map<number, Stored>>();
  const names: string[] = [];
  let byteLength = 0;
  if (!catalog.files.isCheckpoint) return { names, byteLength };
  for (const [name, part] of parts) {
    const stored = originOf(part);
    const { source, byteOffset } = firstRangeOf(stored);
    const starts = seen.get(source) ?? new Map<number, Stored>();
    seen.set(source, starts);
    const first = starts.get(byteOffset);
    if (part.byteLength === 0) continue;
    if (!first) starts.set(byteOffset, stored);
    else if (first.byteLength === stored.byteLength) {
      names.push(name);
      byteLength += part.byteLength;
    }
  }
  return { names, byteLength };
}
