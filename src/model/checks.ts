import { pauseIfDue } from "../engine/turns.ts";
import { forEachStored, type Stored } from "../listing/part.ts";
import { type Contents, contentsOf, type ModelSource } from "./model_source.ts";
import { componentsOf } from "./pipeline.ts";

/** Checks the CRCs that a checkpoint has for the tensors of `source`, without blocking the event loop. */
export async function checkCrcs(source: ModelSource, signal?: AbortSignal): Promise<void> {
  for (const component of componentsOf(source).values()) {
    for (const _ of crcSteps(contentsOf(component))) {
      await pauseIfDue();
      signal?.throwIfAborted();
    }
  }
}

/** Checks the CRCs of one component step by step, and yields the number of bytes that each step has read. */
export function crcSteps({ catalog: { files }, parts }: Contents): Iterable<number> {
  if (!files.isCheckpoint) return [];
  const tensors: Stored[] = [];
  for (const part of parts.values()) forEachStored(part, (stored) => tensors.push(stored));
  return files.checkCrcs(tensors);
}
