import { pauseIfDue } from "../engine/turns.ts";
import { forEachStored, type Stored } from "../listing/part.ts";
import { type Contents, contentsOf, type ModelSource } from "./model_source.ts";
import { componentsOf } from "./pipeline.ts";

/** Checks the CRCs that a checkpoint has for the tensors of `source`, and lets the event loop turn meanwhile. */
export async function checkCrcs(source: ModelSource, signal?: AbortSignal): Promise<void> {
  for (const component of componentsOf(source).values()) {
    for (const _ of crcSteps(contentsOf(component))) {
      await pauseIfDue();
      signal?.throwIfAborted();
    }
  }
}

/** The steps of that check for one component, each with the number of bytes that it has read. */
export function crcSteps({ catalog: { files }, parts }: Contents): Iterable<number> {
  if (!files.isCheckpoint) return [];
  const tensors: Stored[] = [];
  for (const part of parts.values()) forEachStored(part, (stored) => tensors.push(stored));
  return files.checkCrcs(tensors);
}
