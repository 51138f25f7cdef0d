import { explain } from "../format/errors.ts";
import type { JobOptions } from "../model/execution.ts";
import { contentsOf, type ModelSource } from "../model/model_source.ts";
import { inStoredOrder, planParts } from "../model/read.ts";
import { runScan } from "../model/scan.ts";
import { mergeMoments, type Moments, noMoments, type Statistics, toStatistics } from "../tensor/statistics.ts";

/** Summarizes the values of every tensor, in one pass on all cores. The result is in the order of the data. */
export async function statistics(model: ModelSource, options: JobOptions = {}): Promise<Map<string, Statistics>> {
  const { catalog, parts } = contentsOf(model);
  try {
    const plan = inStoredOrder(planParts(parts), catalog), rows = plan.map(({ supply }) => [supply]);
    const results = await runScan<Moments>(
      { rows, jobOf: ([pieces]) => ({ kind: "measure", pieces }) },
      catalog.host,
      options,
    );
    return new Map(plan.map(({ name }, row) => {
      const total = noMoments();
      for (const moments of results[row]) mergeMoments(total, moments);
      return [name, toStatistics(total)];
    }));
  } catch (error) {
    throw explain(`read ${catalog.label}`, error);
  }
}
