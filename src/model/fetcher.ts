// Jobs are synchronous. For a source whose reads are slow or must be awaited, what a job needs is fetched first.
import { inputRangeOf } from "../tensor/cast.ts";
import { gathered } from "../tensor/gather.ts";
import { type Read, readFrom } from "../tensor/read.ts";
import { spansOf } from "../tensor/region.ts";
import type { Job, SyncSource } from "./job.ts";
import { fetchingOf, isPlain, type Piece } from "./plan.ts";
import type { ByteSource } from "./source.ts";
import { SpareBuffers } from "./spare_buffers.ts";

/** Requests in flight, and the size of one. Together they bound the memory. */
const MAX_REQUESTS = 16, MIN_REQUEST_BYTES = 2 ** 18, MAX_REQUEST_BYTES = 2 ** 23;
/** A slice by columns is read through its gaps, or it would take a request for every row. */
const GRID_GAP_BYTES = 2 ** 18;

/** A range of a source, and what to do with it. */
interface Want {
  readonly low: number;
  readonly high: number;
  readonly target: Uint8Array;
  /** Fills `target` through a reader of the source. Without it, `target` takes the range as it is. */
  readonly gather?: (read: Read) => void;
}

/** What one job is going to fetch, and where to. */
interface Order {
  readonly wants: Map<ByteSource, Want[]>;
  readonly target: Uint8Array | undefined;
  take(byteLength: number): Uint8Array;
}

type LocalJob = Job<SyncSource | Uint8Array>;
type LocalPiece = Piece<SyncSource | Uint8Array>;

/** Fetches for one run of a plan: near ranges together, large ones in parts, and several at a time. */
export class Fetcher {
  readonly #requestBytes: number;
  readonly #signal: AbortSignal;
  readonly #waiting: (() => void)[] = [];
  readonly #spare = new SpareBuffers();
  #running = 0;

  constructor(totalBytes: number, signal: AbortSignal) {
    const share = 2 ** Math.ceil(Math.log2(totalBytes / MAX_REQUESTS));
    this.#requestBytes = Math.min(MAX_REQUEST_BYTES, Math.max(MIN_REQUEST_BYTES, share));
    this.#signal = signal;
  }

  /** Calls `run` with `job` in a form that needs no fetching. Plain pieces go straight to `target`, and are left out. */
  withLocal<T>(job: Job, target: Uint8Array | undefined, run: (local: LocalJob) => T): Promise<T> {
    return this.#spare.lend(async (take) => run(await this.#localizeJob(job, { wants: new Map(), target, take })));
  }

  async #localizeJob(job: Job, order: Order): Promise<LocalJob> {
    const localize = (pieces: readonly Piece[]): LocalPiece[] =>
      pieces.flatMap((piece) => this.#localize(piece, order));
    const pieces = localize(job.pieces);
    const local = job.kind === "compare" ? { ...job, pieces, partners: localize(job.partners) } : { ...job, pieces };
    const failures: unknown[] = [], requests: Promise<unknown>[] = [];
    for (const [source, all] of order.wants) {
      for (const group of this.#groups(all, source.fetching!.maxGapBytes)) {
        const request = this.#inTurn(async () => failures.length === 0 && await this.#fetch(source, group));
        requests.push(request.catch((error) => failures.push(error)));
      }
    }
    await Promise.all(requests);
    if (failures.length > 0) throw failures[0];
    return local;
  }

  #localize(piece: Piece, { wants, target, take }: Order): LocalPiece[] {
    const { supply, start, byteLength, at } = piece, fetching = fetchingOf(supply);
    if (!fetching) return [piece];
    const source = supply.source as ByteSource, { byteOffset, grid, conversion } = supply;
    const [first, end] = conversion ? inputRangeOf(conversion, start, byteLength) : [start, start + byteLength];
    const isDirect = target !== undefined && isPlain(supply);
    const bytes = isDirect ? target.subarray(at, at + byteLength) : take(end - first);
    const limits = { maxGapBytes: Math.max(fetching.maxGapBytes, GRID_GAP_BYTES), maxBytes: this.#requestBytes };
    const list = wants.get(source) ?? wants.set(source, []).get(source)!;
    for (const span of spansOf(grid ?? { byteOffset: 0, runBytes: end, axes: [] }, [first, end], limits)) {
      const part = bytes.subarray(span.start - first, span.end - first);
      const gather = grid &&
        ((read: Read): void => gathered((into, from) => read(into, byteOffset + from), grid)(part, span.start));
      list.push({ low: byteOffset + span.low, high: byteOffset + span.high, target: part, gather });
    }
    if (isDirect) return [];
    const local: SyncSource = { readIntoSync: (into, from) => readFrom(bytes, into, from - first) };
    return [{ ...piece, supply: { ...supply, source: local, byteOffset: 0, grid: undefined } }];
  }

  *#groups(wants: Want[], maxGapBytes: number): Generator<Want[]> {
    let group: Want[] = [], high = 0;
    for (const want of wants.sort((a, b) => a.low - b.low)) {
      if (group.length > 0 && (want.low - high > maxGapBytes || want.high - group[0].low > this.#requestBytes)) {
        yield group;
        [group, high] = [[], 0];
      }
      group.push(want);
      high = Math.max(high, want.high);
    }
    if (group.length > 0) yield group;
  }

  async #fetch(source: ByteSource, group: readonly Want[]): Promise<void> {
    this.#signal.throwIfAborted();
    const [{ low, target, gather }] = group;
    if (group.length === 1 && !gather) return await source.readInto(target, low, this.#signal);
    await this.#spare.lend(async (take) => {
      const bytes = take(group.reduce((most, { high }) => Math.max(most, high), 0) - low);
      await source.readInto(bytes, low, this.#signal);
      const read: Read = (into, from) => readFrom(bytes, into, from - low);
      for (const want of group) {
        if (want.gather) want.gather(read);
        else read(want.target, want.low);
      }
    });
  }

  /** Requests start in the order in which they were made, which a source that is read in one pass relies on. */
  async #inTurn<T>(request: () => Promise<T>): Promise<T> {
    if (this.#running < MAX_REQUESTS) this.#running++;
    else await new Promise<void>((resolve) => this.#waiting.push(resolve));
    try {
      return await request();
    } finally {
      const next = this.#waiting.shift();
      if (next) next();
      else this.#running--;
    }
  }
}
