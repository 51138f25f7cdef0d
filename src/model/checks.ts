import { pauseIfDue } from "../engine/turns.ts";
import type { ByName } from "../format/entries.ts";
import type { Stored } from "../listing/listing.ts";
import type { Part } from "../listing/part.ts";
import { forEachLeaf } from "../tensor/expression.ts";
import { contentsOf, type ModelSource } from "./model_source.ts";
import { componentsOf } from "./pipeline.ts";

/** Checks the CRCs that a checkpoint has for the tensors of `source`, and lets the event loop turn meanwhile. */
export async function checkCrcs(source: ModelSource, signal?: AbortSignal): Promise<void> {
  for (const component of componentsOf(source).values()) {
    const { catalog, parts } = contentsOf(component);
    for (const _ of catalog.check?.(leavesOf(parts)) ?? []) {
      await pauseIfDue();
      signal?.throwIfAborted();
    }
  }
}

/** The stored tensors that `parts` are made from. */
export function leavesOf(parts: ByName<Part>): Stored[] {
  const tensors: Stored[] = [];
  for (const part of parts.values()) forEachLeaf(part, (stored) => tensors.push(stored));
  return tensors;
}
