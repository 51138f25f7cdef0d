// Tasks are synchronous. For a source whose reads are slow or must be awaited, what a task needs is fetched first.
import type { Range } from "../tensor/expression.ts";
import { type Group, groupRanges } from "../tensor/range_groups.ts";
import { readFrom } from "../tensor/read.ts";
import { withBuffer } from "./buffers.ts";
import { Limiter, settleAll } from "./limiter.ts";
import { planStaging, type RangeMap } from "./ranges.ts";
import { type ByteSource, fetchingOf, someLeaf, type Source } from "./source.ts";
import { needsOf, type Piece } from "./task.ts";

/** The requests of one job that are in flight, and those of all jobs together. */
const JOB_REQUESTS = 16;
const PROCESS_REQUESTS = 64;
const MIN_REQUEST_BYTES = 2 ** 18;
const MAX_REQUEST_BYTES = 2 ** 23;
/** A slice by columns is read through its gaps, or it would take a request for every row. */
const STRIDED_GAP_BYTES = 2 ** 18;

/** A range of a source, and where it goes. */
export interface RangeRead extends Range {
  readonly source: ByteSource;
  readonly target: Uint8Array;
}

/** Some ranges of a source, in memory that the pool's threads can reach. */
export interface Staged {
  readonly bytes: Uint8Array;
  readonly map: RangeMap;
}

/** Fetches for one job: near ranges together, large ones in parts, and several at a time. */
export class Fetcher {
  readonly #requestBytes: number;
  readonly #signal: AbortSignal;
  /** Requests start in the order in which they were made, which a source that is read in one pass relies on. */
  readonly #requests: Limiter;

  /** `jobs` gives the number of jobs that are running. */
  constructor(totalBytes: number, signal: AbortSignal, jobs: () => number) {
    const share = 2 ** Math.ceil(Math.log2(totalBytes / JOB_REQUESTS));
    this.#requestBytes = Math.min(MAX_REQUEST_BYTES, Math.max(MIN_REQUEST_BYTES, share));
    this.#signal = signal;
    this.#requests = new Limiter(() => Math.min(JOB_REQUESTS, Math.ceil(PROCESS_REQUESTS / jobs())));
  }

  /** Fills the targets of `direct`, and calls `use` with what `pieces` need of the sources that must be fetched. */
  withStaged<T>(
    pieces: readonly Piece[],
    direct: readonly RangeRead[],
    use: (staged: ReadonlyMap<Source, Staged>) => Promise<T>,
  ): Promise<T> {
    const { byteLength, maps } = planStaging(needsOf(pieces, fetchingOf));
    const isStrided = pieces.some(({ expression }) => someLeaf(expression, ({ strided }) => strided));
    return withBuffer(byteLength, async (bytes) => {
      const staged = [...maps].flatMap(([source, { starts, places }]) =>
        starts.map((start, i) => {
          const target = bytes.subarray(places[i], places[i + 1]);
          return { source: source as ByteSource, start, end: start + target.length, target };
        })
      );
      await this.#fetchAll([...direct, ...staged], isStrided ? STRIDED_GAP_BYTES : 0);
      return await use(new Map(Array.from(maps, ([source, map]) => [source, { bytes, map }])));
    });
  }

  async #fetchAll(reads: readonly RangeRead[], leastGapBytes: number): Promise<void> {
    const most = this.#requestBytes;
    const requests: Promise<void>[] = [];
    let hasFailed = false;
    for (const [source, whole] of Map.groupBy(reads, ({ source }) => source)) {
      const parts = whole.flatMap((read) =>
        Array.from({ length: Math.ceil(read.target.length / most) }, (_, i): RangeRead => {
          const target = read.target.subarray(i * most, (i + 1) * most);
          const start = read.start + i * most;
          return { source, start, end: start + target.length, target };
        })
      );
      const maxGapBytes = Math.max(leastGapBytes, source.fetching!.maxGapBytes);
      for (const group of groupRanges(parts, maxGapBytes, most)) {
        requests.push(this.#requests.run(async () => {
          if (hasFailed) return;
          try {
            await this.#fetch(source, group);
          } catch (error) {
            hasFailed = true;
            throw error;
          }
        }));
      }
    }
    await settleAll(requests);
  }

  async #fetch(source: ByteSource, { start, end, members }: Group<RangeRead>): Promise<void> {
    this.#signal.throwIfAborted();
    if (members.length === 1) return await source.readInto!(members[0].target, start, this.#signal);
    await withBuffer(end - start, async (bytes) => {
      await source.readInto!(bytes, start, this.#signal);
      for (const read of members) readFrom(bytes, read.target, read.start - start);
    });
  }
}
