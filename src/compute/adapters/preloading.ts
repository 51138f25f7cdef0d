// PEFT interleaves the factors of a stack's experts element by element. Reading one expert's then means reading all of
// them, so they are put in order once, and held in memory.

import type { JobOptions } from "../../engine/job_options.ts";
import type { Listing } from "../../listing/listing.ts";
import { deferred, isEditable, storedOf, type Unresolved } from "../../listing/part.ts";
import { readParts } from "../../listing/read.ts";
import type { ModelFiles } from "../../model/files.ts";
import { bytesAt, forEachLeaf } from "../../tensor/expression.ts";

/** The most that one merge holds. Further tensors are read from their files each time that they are needed. */
const MAX_PRELOADED_BYTES = 2 ** 30;

interface Preload {
  readonly original: Unresolved;
  held?: Unresolved;
}

const preloads = new WeakMap<object, Preload>();

/** A tensor with the values of `original`, which `preload` reads into memory. */
export function preloadable(original: Unresolved): Unresolved {
  const preload: Preload = { original };
  const leaf = deferred(original, () => preload.held && !isEditable(original) ? preload.held : original);
  preloads.set(leaf, preload);
  return leaf;
}

/** Reads the preloadable tensors that `expressions` are made from. */
export async function preload(
  expressions: Iterable<Unresolved>,
  { listing, files, job }: { listing: Listing; files: ModelFiles; job: JobOptions },
): Promise<void> {
  const found = new Set<Preload>();
  let room = MAX_PRELOADED_BYTES;
  for (const expression of expressions) {
    forEachLeaf(expression, (leaf) => {
      const one = preloads.get(leaf);
      if (!one || found.has(one) || leaf.byteLength > room) return;
      found.add(one);
      room -= leaf.byteLength;
    });
  }
  if (found.size === 0) return;
  const parts = new Map(Array.from(found, ({ original }, i) => [String(i), storedOf(String(i), original, listing)]));
  const read = await readParts(parts, files, job);
  for (const [i, one] of [...found].entries()) one.held = bytesAt(read.get(String(i))!.bytes, 0, one.original);
}
