// Sources that must be waited for.
import type { ByteSource } from "../../engine/source.ts";
import { Fault } from "../../format/errors.ts";
import type { Candidate } from "../../format/header_reader.ts";
import type { Range } from "../../tensor/expression.ts";

/** Something whose bytes must be waited for. */
export interface Distant extends Pick<ByteSource, "readInto"> {
  /** Infinite while it is not known. */
  readonly byteLength: number;
  /** Its first bytes: fewer than `byteLength` only if it has no more. */
  start(byteLength: number): Promise<Uint8Array>;
}

/** A read further on fetches at least this much, and twice as much each time that it goes on from the last. */
const LEAST_BYTES = 2 ** 17, MOST_AHEAD_BYTES = 2 ** 22;
/** What listing one file may fetch beyond its start. */
const MAX_FETCHES = 2000, MAX_FETCHED_BYTES = 2 ** 29;

/** Stops a reader that has asked for bytes that are not here yet. */
class NotFetched extends Error {
  readonly range: Range;

  constructor(start: number, end: number) {
    super();
    this.range = { start, end };
  }
}

/** Runs a synchronous reader on the first `firstBytes` of `file`, and again each time that it asks for other bytes. */
export async function readDistant<T>(
  file: Distant,
  firstBytes: number,
  read: (file: Candidate & ByteSource) => T,
  signal?: AbortSignal,
): Promise<T> {
  const fetched: { start: number; bytes: Uint8Array }[] = [];
  let first = await file.start(firstBytes), isWhole = first.length < firstBytes, fetchedBytes = 0;
  const start = (end: number): Uint8Array => {
    if (end > first.length) throw new NotFetched(0, end);
    return first.subarray(0, end);
  };
  const readIntoSync = (target: Uint8Array, at: number): void => {
    const end = at + target.length;
    const piece = [{ start: 0, bytes: first }, ...fetched].findLast(({ start, bytes }) =>
      start <= at && end <= start + bytes.length
    );
    if (piece) target.set(piece.bytes.subarray(at - piece.start, end - piece.start));
    else if (end > at) throw new NotFetched(at, end);
  };
  for (;;) {
    const byteLength = isWhole ? first.length : file.byteLength;
    try {
      return read({ byteLength, start, readIntoSync, isListingOnly: true });
    } catch (error) {
      if (!(error instanceof NotFetched)) throw error;
      const { start, end } = error.range, last = fetched.at(-1) ?? { start: 0, bytes: first };
      if (start === 0) {
        first = await file.start(end);
        isWhole = first.length < end;
        continue;
      }
      const goesOn = start >= last.start && start <= last.start + last.bytes.length;
      const length = Math.max(end - start, goesOn ? Math.min(MOST_AHEAD_BYTES, 2 * last.bytes.length) : LEAST_BYTES);
      if (byteLength === Infinity || fetched.length === MAX_FETCHES || (fetchedBytes += length) > MAX_FETCHED_BYTES) {
        throw new Fault("unsupported-checkpoint", "its tensors cannot be listed from a few parts of it. Download it.");
      }
      const bytes = new Uint8Array(Math.min(length, byteLength - start));
      await file.readInto!(bytes, start, signal);
      fetched.push({ start, bytes });
    }
  }
}

/** For the synchronous reads that a distant source does not have. */
export function cannotWait(): never {
  throw new TypeError("A remote model cannot be read synchronously. Use read(), or save().");
}
