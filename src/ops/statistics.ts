import { JOB_OPTIONS, type JobOptions } from "../engine/job_options.ts";
import { runScan } from "../engine/scan.ts";
import { explain } from "../format/errors.ts";
import { checkOptions } from "../format/options.ts";
import { contentsOf, type ModelSource } from "../model/model_source.ts";
import { inStoredOrder } from "../model/read.ts";
import { resolveValues } from "../model/weights/catalog.ts";
import { mergeMoments, noMoments, type Statistics, toStatistics } from "../tensor/statistics.ts";

/** Summarizes the values of every tensor, in one pass on all cores. The result is in the order of the data. */
export async function statistics(model: ModelSource, options: JobOptions = {}): Promise<Map<string, Statistics>> {
  checkOptions("statistics()", options, JOB_OPTIONS);
  const { catalog, parts } = contentsOf(model);
  try {
    const names = inStoredOrder(parts, catalog), results = Array<Statistics | undefined>(names.length);
    await runScan<"measure">({
      columns: [names.map((name) => resolveValues(parts.get(name)!, catalog))],
      taskOf: (pieces) => ({ kind: "measure", pieces }),
      merge: mergeMoments,
      onRow: (row, moments) => results[row] = toStatistics(moments),
    }, options);
    return new Map(names.values().map((name, row) => [name, results[row] ?? toStatistics(noMoments())]));
  } catch (error) {
    throw explain("read", error, catalog);
  }
}
