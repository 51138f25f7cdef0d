// From a plan to the tensors of the quantized model.

import type { JobOptions } from "../../engine/job_options.ts";
import type { Resolved } from "../../engine/source.ts";
import { deferred, resolve, type Unresolved } from "../../listing/part.ts";
import { castOf } from "../../tensor/expression.ts";
import { type ComputedTensor, type DecodedInput, rounded } from "../derive.ts";
import { tensorsFor } from "./encode.ts";
import { measureLargest } from "./largest.ts";
import type { QuantizePlan } from "./plan.ts";
import { bitsOf, type SchemePreset } from "./schemes.ts";

/** The values to quantize. A weight that was decoded and changed skips its final cast, to avoid rounding it twice. */
export function exactValuesOf({ values }: DecodedInput): Map<string, Unresolved> {
  return new Map(Array.from(values, ([name, { expression, changedCodeBits }]) => {
    return [name, changedCodeBits === undefined ? expression : unrounded(expression)];
  }));
}

/** A tensor without its last cast. One that a user has been given has none, since the user's memory is its source. */
function unrounded(part: Unresolved): Unresolved {
  const beforeCast = (): Resolved => {
    const values = resolve(part);
    return values.kind === "cast" ? values.inputs[0] : values;
  };
  const exact = beforeCast();
  return deferred(exact, () => castOf(beforeCast(), exact.dtype, { saturate: false }));
}

/** The tensors of the result. If the scheme has a scale for a whole weight, the weights are read once now. */
export async function quantizedTensors(
  base: DecodedInput,
  plan: QuantizePlan,
  { scheme, job }: { scheme: SchemePreset; job: JobOptions },
): Promise<Map<string, ComputedTensor>> {
  const largestOf = scheme.isGlobal ? await measureLargest(base, plan, job) : undefined;
  const chosen = new Map(plan.chosen.map(({ name, expression }) => [name, expression]));
  const result = new Map<string, ComputedTensor>();
  for (const [stored, { expression: whole, listing, changedCodeBits = Infinity }] of base.values) {
    const dtype = base.dtypeOf(stored);
    // A decoded weight lies on its old grid, so rounding to the nearest code would erase a small change such as an
    // adapter's. Stochastic rounding keeps it on average. A coarser grid does not have the problem.
    const isStochastic = changedCodeBits <= bitsOf(scheme);
    for (const [name, expression] of plan.unstacked.get(stored) ?? [[stored, whole]]) {
      const weight = chosen.get(name);
      if (!weight) {
        result.set(name, { expression: rounded(expression, dtype, name), listing });
        continue;
      }
      const encode = (): [string, Unresolved][] =>
        tensorsFor(weight, scheme, { name, dtype, largest: largestOf?.(name), isStochastic });
      for (const [i, [leaf, tensor]] of encode().entries()) {
        // An edit of the weight may change its largest magnitude, so that is looked up when a job starts.
        const current = largestOf ? deferred(tensor, () => encode()[i][1]) : tensor;
        result.set(name.slice(0, -"weight".length) + leaf, { expression: current, listing });
      }
    }
  }
  return result;
}
