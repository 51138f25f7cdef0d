import { JOB_OPTIONS, type JobOptions } from "../engine/job_options.ts";
import { runScan } from "../engine/scan.ts";
import { explain } from "../format/errors.ts";
import { checkOptions } from "../format/options.ts";
import { inStoredOrder } from "../listing/read.ts";
import { contentsOf, type ModelSource } from "../model/model_source.ts";
import { resolveValues } from "../model/weights.ts";
import { mergeMoments, noMoments, type Statistics, toStatistics } from "../tensor/statistics.ts";

/** Summarizes the values of every tensor, in one pass on all cores. The result is in the order of the data. */
export async function statistics(model: ModelSource, options: JobOptions = {}): Promise<Map<string, Statistics>> {
  checkOptions("statistics()", options, JOB_OPTIONS);
  const { catalog, parts } = contentsOf(model);
  try {
    const { names, parts: ordered } = inStoredOrder(parts, catalog.files);
    const empty = toStatistics(noMoments());
    const column = ordered.map((part) => resolveValues(part, catalog));
    const results = new Map<string, Statistics>();
    // The keys go in first, so that the result has the order of the data.
    names.forEach((name, row) => results.set(name, column[row].byteLength === 0 ? { ...empty } : empty));
    await runScan<"measure">({
      columns: [column],
      taskOf: (pieces) => ({ kind: "measure", pieces }),
      merge: mergeMoments,
      onRow: (row, moments) => results.set(names[row], toStatistics(moments)),
    }, options);
    return results;
  } catch (error) {
    throw explain("read", error, catalog);
  }
}

/**
 * The statistics of all the values that `parts` describe, such as the pieces of one tensor.
 *
 * ```ts
 * import assert from "node:assert/strict";
 * import { Tensor } from "@tensorfile/tensorfile/core";
 *
 * const halves = [[1, 2], [3, 6]].map((values) => new Tensor("F32", [2], Float32Array.from(values)));
 * assert.equal(combineStatistics(halves.map((half) => half.stats())).mean, 3);
 * ```
 */
export function combineStatistics(parts: Iterable<Statistics>): Statistics {
  const total = noMoments();
  for (const { count, std, ...part } of parts) {
    const finite = count - part.nans - part.infinities;
    mergeMoments(total, { ...part, finite, squares: std * std * finite });
  }
  return toStatistics(total);
}
