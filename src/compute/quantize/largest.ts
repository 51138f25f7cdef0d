// The largest magnitude of a whole weight, from which some schemes take one scale.
import type { JobOptions } from "../../engine/job_options.ts";
import { isEditable, storedOf } from "../../listing/part.ts";
import { readParts, readPartSync } from "../../listing/read.ts";
import { contentsOf } from "../../model/model_source.ts";
import type { DecodedInput } from "../derive.ts";
import { maximaOf } from "./encode.ts";
import type { QuantizePlan } from "./plan.ts";

/** A weight's largest magnitude is found in two steps: for each group of this many rows, then over the groups. */
const SCANNED_ROWS = 64;

/**
 * Reads the chosen weights, and gives a function from a weight's name to the largest magnitude among those that share its
 * scale. That function reads a weight again if a user may have edited it.
 */
export async function measureLargest(
  { source, values }: DecodedInput,
  plan: QuantizePlan,
  job: JobOptions,
): Promise<(name: string) => number> {
  const maxima = new Map(plan.chosen.map(({ name, stored, expression }) => {
    const ofRows = maximaOf(expression, { rows: SCANNED_ROWS, group: expression.shape[1], name });
    return [name, storedOf(name, ofRows, values.get(stored)!.listing)];
  }));
  const read = await readParts(maxima, contentsOf(source).catalog.files, job);
  const measured = new Map(Array.from(read, ([name, { bytes }]) => [name, largestIn(bytes)]));
  const groups = Map.groupBy(maxima.keys(), (name) => plan.scaleKeyOf(name));

  function currentOf(name: string): number {
    const part = maxima.get(name)!;
    return isEditable(part) ? largestIn(readPartSync(name, part)) : measured.get(name)!;
  }

  return (name) => groups.get(plan.scaleKeyOf(name))!.reduce((most, other) => Math.max(most, currentOf(other)), 0);
}

function largestIn({ buffer, byteOffset, byteLength }: Uint8Array): number {
  return new Float32Array(buffer, byteOffset, byteLength / 4).reduce((most, value) => Math.max(most, value), 0);
}
