// The synchronous work on a chunk. The same code runs on the main thread and on the pool's.
import { converted } from "../tensor/cast.ts";
import { compare, type Distance, type Tolerance } from "../tensor/compare.ts";
import { gathered, MAX_GAP_BYTES } from "../tensor/gather.ts";
import { type Input, readFrom } from "../tensor/read.ts";
import { measure, type Moments } from "../tensor/statistics.ts";
import { isPlain, type Piece } from "./plan.ts";
import type { ByteSource } from "./source.ts";

/**
 * What to do with some pieces: put them in their places, summarize each, or compare each with its partner.
 * `blank` says that the target is untouched memory, and that these pieces are all that it gets.
 */
export type Job<Source = ByteSource | Uint8Array> =
  & { readonly pieces: readonly Piece<Source>[] }
  & (
    | { readonly kind: "fill"; readonly blank?: boolean }
    | { readonly kind: "measure" }
    | { readonly kind: "compare"; readonly partners: readonly Piece<Source>[]; readonly tolerance: Tolerance }
  );

/** One result per piece, or none for `fill`. */
export type Outcome = Moments[] | Distance[];

/** The part of a source that a job uses. */
export type SyncSource = Pick<ByteSource, "readIntoSync">;
type Readable = SyncSource | Uint8Array;

/** Small neighbours in a source are fetched by one read of up to this size. */
const BATCH_BYTES = 2 ** 18;
const SMALL_BYTES = 2 ** 14;

/** All pieces that `job` reads. */
export function piecesOf<Source>(job: Job<Source>): readonly Piece<Source>[] {
  return job.kind === "compare" ? [...job.pieces, ...job.partners] : job.pieces;
}

/** `job` with each of its sources replaced. */
export function mapSources<From, To>(job: Job<From>, replace: (source: From) => To): Job<To> {
  const replaced = new Map<From, To>();
  const convert = (piece: Piece<From>): Piece<To> => {
    const { source } = piece.supply;
    if (!replaced.has(source)) replaced.set(source, replace(source));
    return { ...piece, supply: { ...piece.supply, source: replaced.get(source)! } };
  };
  const pieces = job.pieces.map(convert);
  return job.kind === "compare" ? { ...job, pieces, partners: job.partners.map(convert) } : { ...job, pieces };
}

/** Does `job` on this thread. */
export function runJob(job: Job<Readable>, target?: Uint8Array): Outcome {
  const inputOf = opener(job.pieces);
  if (job.kind === "compare") {
    const partnerOf = opener(job.partners);
    const side = (input: Input, { supply, start, byteLength }: Piece<Readable>) => ({
      input,
      dtype: supply.dtype,
      byteOffset: start,
      byteLength,
    });
    return job.pieces.map((piece, i) =>
      compare(side(inputOf(i), piece), side(partnerOf(i), job.partners[i]), job.tolerance)
    );
  }
  if (job.kind === "measure") {
    return job.pieces.map(({ supply, start, byteLength }, i) => measure(inputOf(i), supply.dtype, start, byteLength));
  }
  job.pieces.forEach(({ start, byteLength, at }, i) =>
    readFrom(inputOf(i), target!.subarray(at, at + byteLength), start)
  );
  return [];
}

/** How far into its supply's stored range a piece may read. */
function reachOf({ supply, start, byteLength }: Piece<unknown>): number {
  return isPlain(supply) ? start + byteLength : supply.storedBytes;
}

/** Gives the delivered bytes of each piece's supply. Ask in order, and finish with one before the next. */
function opener(pieces: readonly Piece<Readable>[]): (index: number) => Input {
  let batch: Uint8Array | undefined, batchOffset = 0, batchEnd = 0;

  function stored(index: number): Input {
    const { source, byteOffset } = pieces[index].supply, reach = reachOf(pieces[index]);
    if (source instanceof Uint8Array) return source.subarray(byteOffset, byteOffset + reach);
    if (index >= batchEnd) {
      let end = byteOffset;
      for (batchEnd = index; batchEnd < pieces.length; batchEnd++) {
        const { supply } = pieces[batchEnd], length = reachOf(pieces[batchEnd]), gap = supply.byteOffset - end;
        const near = supply.source === source && gap >= 0 && gap < MAX_GAP_BYTES;
        if (!near || length > SMALL_BYTES || supply.byteOffset + length - byteOffset > BATCH_BYTES) break;
        end = supply.byteOffset + length;
      }
      if (batchEnd <= index + 1) return (target, start) => source.readIntoSync(target, byteOffset + start);
      batch ??= new Uint8Array(BATCH_BYTES);
      source.readIntoSync(batch.subarray(0, end - byteOffset), batchOffset = byteOffset);
    }
    return batch!.subarray(byteOffset - batchOffset, byteOffset - batchOffset + reach);
  }

  return (index) => {
    const { grid, conversion } = pieces[index].supply;
    const input = grid ? gathered(stored(index), grid) : stored(index);
    return conversion ? converted(input, conversion) : input;
  };
}
