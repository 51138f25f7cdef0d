import { pauseIfDue } from "../engine/turns.ts";
import { forEachLeaf } from "../tensor/expression.ts";
import type { Stored } from "./listing.ts";
import { contentsOf, type ModelSource } from "./model_source.ts";
import { componentsOf } from "./pipeline.ts";

/** Checks the CRCs that a checkpoint has for the tensors of `source`, and lets the event loop turn meanwhile. */
export async function checkCrcs(source: ModelSource, signal?: AbortSignal): Promise<void> {
  for (const component of componentsOf(source).values()) {
    const { catalog, parts } = contentsOf(component), tensors: Stored[] = [];
    if (!catalog.check) continue;
    for (const part of parts.values()) forEachLeaf(part, (stored) => tensors.push(stored));
    for (const _ of catalog.check(tensors)) {
      await pauseIfDue();
      signal?.throwIfAborted();
    }
  }
}
