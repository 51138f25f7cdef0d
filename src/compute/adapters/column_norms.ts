// DoRA along the columns of a stored matrix. A column's norm depends on every row, and rows are computed in chunks that
// know nothing of each other. So the norms are measured first, in a pass of their own.

import type { JobOptions } from "../../engine/job_options.ts";
import { elementCount } from "../../format/shape.ts";
import type { Listing } from "../../listing/listing.ts";
import { deferred, isEditable, type Stored, storedOf, type Unresolved } from "../../listing/part.ts";
import { readParts, readPartSync } from "../../listing/read.ts";
import type { ModelFiles } from "../../model/files.ts";
import { widened } from "../../tensor/apply.ts";
import { concatOf } from "../../tensor/expression.ts";
import { columnSquares } from "../../tensor/sums.ts";
import { literalOf, reshaped } from "../../tensor/view.ts";

/** The partial sums that are held in memory at once. */
const BATCH_BYTES = 2 ** 24;

interface Measurement {
  /** The norms that are wanted, and then rows of partial sums of squares. */
  readonly part: Stored;
  readonly norms: number;
  readonly columns: number;
  /** It depends only on measurements of earlier rounds. */
  readonly round: number;
  factors?: Float32Array;
}

/** Collects the matrices whose columns must be measured, so that many are read in one job. */
export class ColumnNorms {
  readonly #listing: Listing;
  readonly #measurements: Measurement[] = [];
  readonly #rounds = new Map<string, number>();
  #isLookingForEdits = false;

  constructor(listing: Listing) {
    this.#listing = listing;
  }

  /**
   * The row of factors that gives the columns of `matrices`, one below the other, the norms in `wanted`. If there are more
   * columns than norms, neighbours share one, as the taps of a convolution's kernel do. `targets` names the tensors that
   * the matrices are taken from. The result can be read only after `measure`.
   */
  factorsOf(matrices: readonly Unresolved[], wanted: Unresolved, targets: readonly string[]): Unresolved {
    const norms = elementCount(wanted.shape);
    const columns = elementCount(matrices[0].shape.slice(1));
    const flat = [wanted, ...matrices.map(columnSquares)].map((one) =>
      reshaped(widened(one), [elementCount(one.shape)])
    );
    const round = 1 + Math.max(...targets.map((target) => this.#rounds.get(target) ?? 0));
    for (const target of targets) this.#rounds.set(target, round);
    const part = storedOf(targets[0], concatOf(flat, 0), this.#listing);
    const measurement: Measurement = { part, norms, columns, round };
    this.#measurements.push(measurement);
    return deferred({ dtype: "F32", shape: [1, columns], byteLength: 4 * columns }, () => this.#current(measurement));
  }

  /** The factors for a job that is starting. They are measured again if a user may have edited the base or the adapter. */
  #current(measurement: Measurement): Unresolved {
    const { part, columns } = measurement;
    // The search below reaches the factors of earlier adapters. Starting another for each would take exponential time.
    if (this.#isLookingForEdits) return part;
    this.#isLookingForEdits = true;
    const measured = isEditable(part) ? undefined : measurement.factors;
    this.#isLookingForEdits = false;
    const factors = measured ?? factorsFrom(readPartSync(part.name, part), measurement);
    return reshaped(literalOf("F32", factors), [1, columns]);
  }

  /** Reads and measures all matrices. */
  async measure(files: ModelFiles, job: JobOptions): Promise<void> {
    const batches: Measurement[][] = [];
    let room = 0;
    for (const measurement of this.#measurements.sort((a, b) => a.round - b.round)) {
      if (room <= 0 || batches.at(-1)![0].round !== measurement.round) {
        batches.push([]);
        room = BATCH_BYTES;
      }
      batches.at(-1)!.push(measurement);
      room -= measurement.part.byteLength;
    }
    for (const batch of batches) {
      const read = await readParts(new Map(batch.map(({ part }, i) => [String(i), part])), files, job);
      for (const [i, measurement] of batch.entries()) {
        measurement.factors = factorsFrom(read.get(String(i))!.bytes, measurement);
      }
    }
  }
}

/** A column of zeros stays one. */
function factorsFrom({ buffer, byteOffset, byteLength }: Uint8Array, { norms, columns }: Measurement): Float32Array {
  const values = new Float32Array(buffer, byteOffset, byteLength / 4);
  const squares = new Float64Array(columns);
  for (let row = norms; row < values.length; row += columns) {
    for (let column = 0; column < columns; column++) squares[column] += values[row + column];
  }
  const taps = columns / norms;
  const factors = new Float32Array(columns);
  for (let i = 0; i < norms; i++) {
    let sum = 0;
    for (let tap = 0; tap < taps; tap++) sum += squares[i * taps + tap];
    factors.fill(sum === 0 ? 0 : values[i] / Math.sqrt(sum), i * taps, (i + 1) * taps);
  }
  return factors;
}
