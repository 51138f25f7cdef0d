// From a plan to the tensors of the quantized model.

import type { JobOptions } from "../../engine/job_options.ts";
import type { Resolved } from "../../engine/source.ts";
import { storedOf } from "../../listing/listing.ts";
import { readParts } from "../../listing/read.ts";
import { contentsOf } from "../../model/model_source.ts";
import { simplify } from "../../tensor/evaluate.ts";
import { type Computed, type Plain, rounded } from "../derive.ts";
import { maximaOf, tensorsFor } from "./encode.ts";
import type { QuantizePlan } from "./plan.ts";
import { bitsOf, type SchemePreset } from "./schemes.ts";

/** A weight's largest magnitude is found in two steps: for each group of this many rows, then over the groups. */
const SCANNED_ROWS = 64;

/** The values to quantize. A weight that was decoded and changed skips its final cast, to avoid rounding it twice. */
export function exactValuesOf({ values }: Plain): Map<string, Resolved> {
  return new Map(Array.from(values, ([name, { expression, changedCodeBits }]) => {
    const isRounded = changedCodeBits !== undefined && expression.kind === "cast";
    return [name, isRounded ? expression.inputs[0] : expression];
  }));
}

/** The tensors of the result. If the scheme has a scale for a whole weight, the weights are read once now. */
export async function quantizedTensors(
  base: Plain,
  plan: QuantizePlan,
  { scheme, job }: { scheme: SchemePreset; job: JobOptions },
): Promise<Map<string, Computed>> {
  const largest = scheme.isGlobal ? await largestOf(base, plan, job) : undefined;
  const chosen = new Map(plan.chosen.map(({ name, expression }) => [name, expression]));
  const result = new Map<string, Computed>();
  for (const [stored, { expression: whole, listing, changedCodeBits = Infinity }] of base.values) {
    const dtype = base.dtypeOf(stored);
    // A decoded weight lies on its old grid, so rounding to the nearest code would erase a small change such as an
    // adapter's. Stochastic rounding keeps it on average. A coarser grid does not have the problem.
    const isStochastic = changedCodeBits <= bitsOf(scheme);
    for (const [name, expression] of plan.unstacked.get(stored) ?? [[stored, whole]]) {
      if (!chosen.has(name)) {
        result.set(name, { expression: simplify(rounded(expression, dtype, name)), listing });
        continue;
      }
      const options = { name, dtype, largest: largest?.get(plan.scaleKeyOf(name)), isStochastic };
      for (const [leaf, tensor] of tensorsFor(chosen.get(name)!, scheme, options)) {
        result.set(name.slice(0, -"weight".length) + leaf, { expression: simplify(tensor), listing });
      }
    }
  }
  return result;
}

/** The largest magnitude among the weights of each scale key. */
async function largestOf({ source, values }: Plain, plan: QuantizePlan, job: JobOptions): Promise<Map<string, number>> {
  const parts = new Map(plan.chosen.map(({ name, stored, expression }) => {
    const maxima = maximaOf(expression, { rows: SCANNED_ROWS, group: expression.shape[1], name });
    return [name, storedOf(name, simplify(maxima), values.get(stored)!.listing)];
  }));
  const largest = new Map<string, number>();
  for (const [name, { data }] of await readParts(parts, contentsOf(source).catalog, job)) {
    const key = plan.scaleKeyOf(name);
    largest.set(key, (data as Float32Array).reduce((most, value) => Math.max(most, value), largest.get(key) ?? 0));
  }
  return largest;
}
