import { FACTS } from "../format/dtype.ts";
import { Execution, type JobOptions, workBytes } from "./execution.ts";
import type { Host } from "./host.ts";
import type { Job, Outcome } from "./job.ts";
import type { Piece, Supply } from "./plan.ts";

/** A multiple of 4, so that a cut falls on a byte in every dtype. */
const JOB_ELEMENTS = 2 ** 22;
const JOB_PIECES = 1024;

/** A job that looks at values and keeps none. */
export interface Scan {
  /** Each row is one tensor, or several with equally many elements that are looked at side by side. */
  readonly rows: readonly (readonly Supply[])[];
  /** Makes the job for some pieces, given column by column. */
  jobOf(columns: readonly Piece[][]): Job;
}

/** Runs a scan on all cores. Gives the results of each row's pieces, always in the same order. */
export async function runScan<T extends Outcome[number]>(
  { rows, jobOf }: Scan,
  host: Host,
  options: JobOptions,
): Promise<T[][]> {
  const results = rows.map((): T[] => []);
  const totalBytes = rows.reduce((sum, [first]) => sum + first.byteLength, 0);
  using execution = new Execution(host, { totalBytes, workBytes: workBytes(rows.flat(), true) }, options);
  await execution.forEach(batchesOf(rows), Math.max(1, execution.poolLanes), async ({ columns, places }) => {
    const outcome = await execution.run(jobOf(columns));
    places.forEach(([row, cut], i) => results[row][cut] = outcome[i] as T);
    return columns[0].reduce((sum, piece) => sum + piece.byteLength, 0);
  });
  return results;
}

interface Batch {
  readonly columns: Piece[][];
  readonly places: [row: number, cut: number][];
  elements: number;
}

function* batchesOf(rows: Scan["rows"]): Generator<Batch> {
  let batch: Batch | undefined;
  for (const [row, supplies] of rows.entries()) {
    const total = supplies[0].byteLength * 8 / FACTS[supplies[0].dtype].bits;
    for (let first = 0; first < total; first += JOB_ELEMENTS) {
      const count = Math.min(JOB_ELEMENTS, total - first);
      batch ??= { columns: supplies.map(() => []), places: [], elements: 0 };
      for (const [column, supply] of supplies.entries()) {
        const elementBytes = FACTS[supply.dtype].bits / 8;
        batch.columns[column].push({ supply, start: first * elementBytes, byteLength: count * elementBytes, at: 0 });
      }
      batch.places.push([row, first / JOB_ELEMENTS]);
      batch.elements += count;
      if (batch.elements < JOB_ELEMENTS && batch.places.length < JOB_PIECES) continue;
      yield batch;
      batch = undefined;
    }
  }
  if (batch) yield batch;
}
