import { explain } from "../format/errors.ts";
import { checkOptions } from "../format/options.ts";
import { JOB_OPTIONS, type JobOptions } from "../model/execution.ts";
import { contentsOf, type ModelSource } from "../model/model_source.ts";
import { inStoredOrder } from "../model/read.ts";
import { runScan, type Scan } from "../model/scan.ts";
import { valueSupplyOf } from "../model/weights/catalog.ts";
import { mergeMoments, type Moments, noMoments, type Statistics, toStatistics } from "../tensor/statistics.ts";

/** Summarizes the values of every tensor, in one pass on all cores. The result is in the order of the data. */
export async function statistics(model: ModelSource, options: JobOptions = {}): Promise<Map<string, Statistics>> {
  checkOptions("statistics()", options, JOB_OPTIONS);
  const { catalog, parts } = contentsOf(model);
  try {
    const names = inStoredOrder(parts, catalog),
      columns = [names.map((name) => valueSupplyOf(parts.get(name)!, catalog))];
    const scan: Scan<Moments> = { columns, jobOf: ([pieces]) => ({ kind: "measure", pieces }), merge: mergeMoments };
    const results = await runScan(scan, catalog.host, options);
    return new Map(names.map((name, row) => [name, toStatistics(results[row] ?? noMoments())]));
  } catch (error) {
    throw explain(`read ${catalog.label}`, error);
  }
}
