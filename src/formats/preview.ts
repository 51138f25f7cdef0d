// Lets the synchronous readers list a remote file or a blob. A reader that asks for bytes which have not been fetched
// is interrupted by an exception, and runs again from its start once they have arrived.
import { Limiter } from "../engine/limiter.ts";
import { lastAtMost } from "../engine/ranges.ts";
import type { ByteSource, Source } from "../engine/source.ts";
import { type Steps, wait } from "../engine/steps.ts";
import { Fault } from "../format/errors.ts";
import type { Range } from "../tensor/expression.ts";
import { groupRanges } from "../tensor/range_groups.ts";

/** A read that misses fetches at least this much. Sequential misses double the amount, up to the maximum. */
const MIN_READ_AHEAD_BYTES = 2 ** 17;
const MAX_READ_AHEAD_BYTES = 2 ** 22;
/** Limits on the rounds of requests, and on the bytes, that listing one file may take after its first read. */
const MAX_ROUNDS = 2000;
const MAX_FETCHED_BYTES = 2 ** 29;
const MAX_GAP_BYTES = 2 ** 12;
const REQUESTS = 16;

/** A file that can only be read asynchronously. */
export type AsyncFile = Pick<ByteSource, "byteLength" | "readInto" | "fetching">;

/** Interrupts a reader that needs bytes which have not been fetched yet. */
export class NotFetched extends Error {
  /** Fetches those bytes. */
  readonly fetch: () => Promise<void>;

  constructor(fetch: () => Promise<void>) {
    super();
    this.fetch = fetch;
  }
}

/** Runs `read`, and whenever it throws `NotFetched`, fetches the missing bytes and runs it again. */
export function* retryUntilFetched<T>(read: () => T): Steps<T> {
  for (;;) {
    try {
      return read();
    } catch (error) {
      if (!(error instanceof NotFetched)) throw error;
      yield* wait(error.fetch());
    }
  }
}

/** The preview of `source`, if that is an asynchronous file that was opened for reading its tensors. */
export function previewOf(source: Source): Preview | undefined {
  return (source as { preview?: Preview }).preview;
}

interface FetchedRange extends Range {
  readonly bytes: Uint8Array;
}

/**
 * A cache of the ranges of a file that its reader has asked for. It is emptied when `signal` aborts, which happens once
 * the model is open.
 */
export class Preview {
  /** Synchronous reads are served from the cache. Asynchronous ones, which jobs make, go to the file. */
  readonly source: ByteSource & { readonly preview: Preview };
  readonly #file: AsyncFile;
  readonly #signal: AbortSignal | undefined;
  readonly #derived = new Map<string, Preview>();
  /** None lies within another, so their starts and their ends both ascend. */
  #pieces: FetchedRange[] = [];
  #starts: number[] = [];
  #latest: Range = { start: 0, end: 0 };
  #rounds = 0;
  #fetchedBytes = 0;

  constructor(file: AsyncFile, signal: AbortSignal | undefined) {
    this.#file = file;
    this.#signal = signal;
    this.source = {
      preview: this,
      byteLength: file.byteLength,
      get fetching() {
        return file.fetching;
      },
      readInto: (target, byteOffset, signal) => file.readInto!(target, byteOffset, signal),
      readIntoSync: (target, byteOffset) => this.#read(target, byteOffset),
    };
    signal?.addEventListener("abort", () => {
      this.#pieces = [];
      this.#starts = [];
    });
  }

  /** Adds the first bytes of the file, which the caller has already fetched. */
  setStart(bytes: Uint8Array): void {
    this.#add([{ start: 0, end: bytes.length, bytes }]);
  }

  /**
   * The preview of content that is computed from this file, such as an inflated zip member. The same `key` gives the
   * same preview, so what it has fetched survives when the reader runs again.
   */
  derive(key: string, file: AsyncFile): Preview {
    if (!this.#derived.has(key)) this.#derived.set(key, new Preview(file, this.#signal));
    return this.#derived.get(key)!;
  }

  /** Whether `range` is in the cache. */
  has(range: Range): boolean {
    return range.end <= range.start || this.#pieceOf(range) !== undefined;
  }

  /** Fetches `ranges` into the cache, with several requests at a time. */
  async fetch(ranges: Range[]): Promise<void> {
    const groups = groupRanges(ranges, MAX_GAP_BYTES);
    const requests = new Limiter(() => REQUESTS);
    for (const { start, end } of groups) this.#fetchedBytes += end - start;
    if (this.#file.byteLength === Infinity || ++this.#rounds > MAX_ROUNDS || this.#fetchedBytes > MAX_FETCHED_BYTES) {
      const detail = "its tensors cannot be listed from a few parts of it. Open it by its path on a disk.";
      throw new Fault("unsupported-checkpoint", detail);
    }
    const pieces = groups.map(({ start, end }) => ({ start, end, bytes: new Uint8Array(end - start) }));
    await Promise.all(
      pieces.map(({ start, bytes }) => requests.run(() => this.#file.readInto!(bytes, start, this.#signal))),
    );
    this.#add(pieces);
  }

  #read(target: Uint8Array, start: number): void {
    const end = start + target.length;
    const piece = this.#pieceOf({ start, end });
    const last = this.#latest;
    if (piece) return target.set(piece.bytes.subarray(start - piece.start, end - piece.start));
    if (end === start) return;
    const isSequential = start >= last.start && start <= last.end;
    const ahead = isSequential ? Math.min(MAX_READ_AHEAD_BYTES, 2 * (last.end - last.start)) : MIN_READ_AHEAD_BYTES;
    throw new NotFetched(() =>
      this.fetch([{ start, end: Math.min(this.#file.byteLength, Math.max(end, start + ahead)) }])
    );
  }

  #pieceOf({ start, end }: Range): FetchedRange | undefined {
    const piece = this.#pieces[lastAtMost(this.#starts, start)];
    return piece?.end >= end ? piece : undefined;
  }

  #add(pieces: readonly FetchedRange[]): void {
    const all = [...this.#pieces, ...pieces].sort((a, b) => a.start - b.start || b.end - a.end);
    const { start, end } = pieces.at(-1)!;
    this.#pieces = [];
    for (const piece of all) {
      if (piece.end > (this.#pieces.at(-1)?.end ?? 0)) this.#pieces.push(piece);
    }
    this.#starts = this.#pieces.map(({ start }) => start);
    this.#latest = { start, end };
  }
}
