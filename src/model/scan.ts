import { FACTS } from "../format/dtype.ts";
import { Execution, type JobOptions } from "./execution.ts";
import type { Host } from "./host.ts";
import type { Job, Outcome } from "./job.ts";
import type { Piece, Supply } from "./plan.ts";

/** A multiple of 4, so that a cut falls on a byte in every dtype. */
const JOB_ELEMENTS = 2 ** 22;
const JOB_PIECES = 1024;

/** A job that looks at values and keeps none. */
export interface Scan<T> {
  /** One list of tensors, or several whose tensors are looked at side by side and have equally many elements. */
  readonly columns: readonly (readonly Supply[])[];
  /** Makes the job for some pieces of each column. */
  jobOf(columns: readonly Piece[][]): Job;
  /** Adds the result of a later piece of a tensor to that of its first. */
  merge(total: T, more: T): void;
}

/** Runs a scan on all cores. Gives each tensor's result, or none for an empty one. */
export async function runScan<T extends Outcome[number]>(
  scan: Scan<T>,
  host: Host,
  options: JobOptions,
): Promise<(T | undefined)[]> {
  const { columns } = scan, firsts = Array<T | undefined>(columns[0].length), laters = new Map<number, T[]>();
  const totalBytes = columns[0].reduce((sum, { byteLength }) => sum + byteLength, 0);
  using execution = new Execution(host, { supplies: columns.flat(), totalBytes, scans: true }, options);
  await execution.forEach(batchesOf(columns), Math.max(1, execution.busyLanes), async ({ pieces, places }) => {
    const outcome = await execution.run(scan.jobOf(pieces)) as T[];
    for (const [i, [row, cut]] of places.entries()) {
      if (cut === 0) firsts[row] = outcome[i];
      else (laters.get(row) ?? laters.set(row, []).get(row)!)[cut - 1] = outcome[i];
    }
    return pieces[0].reduce((sum, piece) => sum + piece.byteLength, 0);
  });
  // Merging in order makes sums the same whichever thread finished first.
  for (const [row, results] of laters) for (const more of results) scan.merge(firsts[row]!, more);
  return firsts;
}

interface Batch {
  readonly pieces: Piece[][];
  readonly places: [row: number, cut: number][];
  elements: number;
}

function* batchesOf(columns: Scan<unknown>["columns"]): Generator<Batch> {
  let batch: Batch | undefined;
  for (const [row, { byteLength, dtype }] of columns[0].entries()) {
    const total = byteLength * 8 / FACTS[dtype].bits;
    for (let first = 0; first < total; first += JOB_ELEMENTS) {
      const count = Math.min(JOB_ELEMENTS, total - first);
      batch ??= { pieces: columns.map(() => []), places: [], elements: 0 };
      for (let column = 0; column < columns.length; column++) {
        const supply = columns[column][row], elementBytes = FACTS[supply.dtype].bits / 8;
        batch.pieces[column].push({ supply, start: first * elementBytes, byteLength: count * elementBytes, at: 0 });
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
