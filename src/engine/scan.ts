// Jobs that look at values and keep none.
import { FACTS } from "../format/dtype.ts";
import { mergeDistances } from "../tensor/compare.ts";
import { stepOf } from "./chunks.ts";
import { Job } from "./job.ts";
import type { JobOptions } from "./job_options.ts";
import type { Resolved, Source } from "./source.ts";
import type { Outcome, Piece, Task } from "./task.ts";

/** A multiple of 4, so that a cut falls on a byte in every dtype. */
const TASK_ELEMENTS = 2 ** 22;
const TASK_ROWS = 256;

type ScanResult<K extends "measure" | "compare"> = Outcome<K>[number];

/** What to look at, and what to do with the results. */
export interface Scan<K extends "measure" | "compare"> {
  /** One list of tensors, or several whose tensors are looked at side by side and have equally many elements. */
  readonly columns: readonly (readonly Resolved[])[];
  /** Makes the task for some pieces, which come column by column. */
  taskOf(pieces: Piece[]): Task<Source, K>;
  /** Adds the result of a later piece of a tensor to that of its first. */
  merge(total: ScanResult<K>, more: ScanResult<K>): void;
  /** Takes the result of each tensor that is not empty, in any order. */
  onRow(row: number, result: ScanResult<K>): void;
}

interface Batch {
  readonly pieces: Piece[][];
  /** For each piece of a column: its tensor, and which of how many cuts of that it is. */
  readonly places: { readonly row: number; readonly cut: number; readonly cuts: number }[];
  /** The share of a full task that it holds. */
  load: number;
}

/** Runs a scan on all cores. */
export async function runScan<K extends "measure" | "compare">(scan: Scan<K>, options: JobOptions): Promise<void> {
  const { columns } = scan;
  const unfinished = new Map<number, { results: ScanResult<K>[]; count: number }>();
  const totalBytes = columns[0].reduce((sum, { byteLength }) => sum + byteLength, 0);
  using job = new Job({ expressions: columns.flat(), totalBytes, scans: true }, options);
  await job.forEach(batchesOf(columns), job.lanes, async ({ pieces, places }) => {
    const outcome: ScanResult<K>[] = await job.run(scan.taskOf(pieces.flat()));
    places.forEach(({ row, cut, cuts }, i) => {
      if (cuts === 1) return scan.onRow(row, outcome[i]);
      const tensor = unfinished.get(row) ?? unfinished.set(row, { results: [], count: 0 }).get(row)!;
      tensor.results[cut] = outcome[i];
      if (++tensor.count < cuts) return;
      // Merging in order makes sums the same whichever thread finished first.
      for (const more of tensor.results.slice(1)) scan.merge(tensor.results[0], more);
      unfinished.delete(row);
      scan.onRow(row, tensor.results[0]);
    });
    return pieces[0].reduce((sum, { start, end }) => sum + end - start, 0);
  });
}

function* batchesOf(columns: readonly (readonly Resolved[])[]): Generator<Batch> {
  let batch: Batch | undefined;
  for (let row = 0; row < columns[0].length; row++) {
    const { byteLength, dtype } = columns[0][row];
    const total = byteLength * 8 / FACTS[dtype].bits;
    if (total === 0) continue;
    let step = TASK_ELEMENTS;
    for (const { [row]: expression } of columns) {
      const elementBytes = FACTS[expression.dtype].bits / 8;
      step = Math.min(step, 4 * Math.ceil(stepOf(expression, step * elementBytes) / elementBytes / 4));
    }
    for (let first = 0; first < total; first += step) {
      const end = Math.min(total, first + step);
      batch ??= { pieces: columns.map(() => []), places: [], load: 0 };
      const { pieces } = batch;
      for (let column = 0; column < columns.length; column++) {
        const expression = columns[column][row];
        const elementBytes = FACTS[expression.dtype].bits / 8;
        pieces[column].push({ expression, start: first * elementBytes, end: end * elementBytes, at: 0 });
      }
      batch.places.push({ row, cut: first / step, cuts: Math.ceil(total / step) });
      batch.load += (end - first) / step;
      if (batch.load < 1 && batch.places.length < TASK_ROWS) continue;
      yield batch;
      batch = undefined;
    }
  }
  if (batch) yield batch;
}

/** For each pair of tensors of one dtype and shape, whether their bytes are the same. */
export async function areIdentical(
  lefts: readonly Resolved[],
  rights: readonly Resolved[],
  options: JobOptions,
): Promise<boolean[]> {
  const results = lefts.map(() => true);
  const tolerance = { absolute: 0, relative: 0 };
  await runScan<"compare">({
    columns: [lefts, rights],
    taskOf: (pieces) => ({ kind: "compare", pieces, tolerance }),
    merge: mergeDistances,
    onRow(row, { identical }) {
      results[row] = identical;
    },
  }, options);
  return results;
}
