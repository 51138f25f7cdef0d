import type { Known } from "../format/options.ts";
import { Fetcher } from "./fetcher.ts";
import { type Host, MIN_POOLED_BYTES, type Pool } from "./host.ts";
import { type Job, type Outcome, piecesOf, runJob } from "./job.ts";
import { fetchingOf, isPlain, type Piece, type Supply } from "./plan.ts";
import type { ByteSource } from "./source.ts";

/** How far a long job has come. */
export interface Progress {
  /** Tensor bytes that are done. It only grows, and ends at `totalBytes`. */
  readonly doneBytes: number;
  /** Tensor bytes in all. */
  readonly totalBytes: number;
}

/** How to follow and stop a long job. */
export interface JobOptions {
  /** Stops the job, which rejects with the signal's reason once no thread is at work on it. */
  readonly signal?: AbortSignal;
  /** Called after each chunk, of up to 32 MiB. */
  readonly onProgress?: (progress: Progress) => void;
}

/** The names of those options. */
export const JOB_OPTIONS: Known<JobOptions> = { signal: true, onProgress: true };

/** The options of a job alone, to pass on to a part of it. */
export function jobOf({ signal, onProgress }: JobOptions): JobOptions {
  return { signal, onProgress };
}

/** Below this much computing, starting threads costs more than it saves. */
const POOL_BYTES = 2 ** 25;
/** A shorter read is over before it could be handed to another thread. */
const ASYNC_READ_BYTES = 2 ** 17;
/** Enough chunks under way to keep a fetched source busy. */
const FETCH_LANES = 8;
/** The longest that the main thread works without letting events run. */
const TURN_MS = 4;

/** Runs `job` on this thread, and checks that its sources were still the same. */
export function runJobSync(job: Job, target?: Uint8Array): Outcome {
  const outcome = runJob(job, target);
  verifySources(piecesOf(job));
  return outcome;
}

/** A copy of all that `supply` delivers, in `target` if that is given. */
export function readSupplySync(supply: Supply, target: Uint8Array = new Uint8Array(supply.byteLength)): Uint8Array {
  runJobSync({ kind: "fill", pieces: [wholePiece(supply)] }, target);
  return target;
}

function wholePiece(supply: Supply): Piece {
  return { supply, start: 0, byteLength: supply.byteLength, at: 0 };
}

/** Throws if a source of `pieces` has changed. */
export function verifySources(pieces: readonly Piece[]): void {
  const sources = new Set<ByteSource>();
  for (const { supply: { source } } of pieces) if (!(source instanceof Uint8Array)) sources.add(source);
  for (const source of sources) source.verify();
}

/** The bytes of `supplies` that other threads could work on: all from files, or only those that need computing. */
function workBytes(supplies: Iterable<Supply>, all: boolean): number {
  let total = 0;
  for (const supply of supplies) {
    if (supply.source instanceof Uint8Array || supply.source.fetching || (!all && isPlain(supply))) continue;
    const byteLength = supply.grid ? supply.byteLength : Math.max(supply.byteLength, supply.storedBytes);
    if (byteLength >= MIN_POOLED_BYTES) total += byteLength;
  }
  return total;
}

/** What a run is going to read. */
export interface Workload {
  readonly supplies: readonly Supply[];
  /** What progress counts up to. */
  readonly totalBytes: number;
  /** Whether it computes on every byte, and not only on those that are cast or sliced. */
  readonly scans?: boolean;
}

/** One run of a plan: its threads, its progress and its signal. */
export class Execution implements Disposable {
  readonly host: Host;
  readonly #options: JobOptions;
  readonly #totalBytes: number;
  readonly #pool: Pool | undefined;
  readonly #fetches: { readonly fetcher: Fetcher; readonly stop: AbortController; scales?: Promise<void> } | undefined;
  readonly #supplies: readonly Supply[];
  #doneBytes = 0;
  #pausedAt = performance.now();
  #pause: Promise<void> | undefined;

  constructor(host: Host, { supplies, totalBytes, scans = false }: Workload, options: JobOptions) {
    options.signal?.throwIfAborted();
    this.host = host;
    this.#options = options;
    this.#totalBytes = totalBytes;
    this.#supplies = supplies;
    this.#pool = workBytes(supplies, scans) >= POOL_BYTES ? host.startPool() : undefined;
    if (!supplies.some(fetchingOf)) return;
    const stop = new AbortController(), signal = AbortSignal.any([stop.signal, options.signal ?? stop.signal]);
    this.#fetches = { fetcher: new Fetcher(totalBytes, signal), stop };
  }

  /** How many tasks keep every thread of the pool, or every connection, busy. */
  get busyLanes(): number {
    return Math.max(2 * (this.#pool?.size ?? 0), this.#fetches ? FETCH_LANES : 0);
  }

  /** Counts bytes as done. Throws if the job has been aborted. */
  advance(byteLength: number): void {
    this.#doneBytes += byteLength;
    this.#options.onProgress?.({ doneBytes: this.#doneBytes, totalBytes: this.#totalBytes });
    this.#options.signal?.throwIfAborted();
  }

  /** Works through `tasks`, `lanes` at a time. After a failure it starts no more, and waits for those under way. */
  async forEach<T>(tasks: Iterator<T>, lanes: number, work: (task: T, lane: number) => Promise<number>): Promise<void> {
    const failures: unknown[] = [];
    await Promise.all(Array.from({ length: lanes }, async (_, lane) => {
      try {
        while (failures.length === 0) {
          const next = tasks.next();
          if (next.done) return;
          const byteLength = await work(next.value, lane);
          if (failures.length === 0) this.advance(byteLength);
          await this.#share();
        }
      } catch (error) {
        failures.push(error);
        this.#fetches?.stop.abort(error);
      }
    }));
    if (failures.length > 0) throw failures[0];
  }

  /** Runs `job` on the pool if that is possible, and else here. */
  async run(job: Job, target?: Uint8Array): Promise<Outcome> {
    if (this.#needsFetching(piecesOf(job))) return await this.#runFetched(job, target);
    // Without a turn for events, this thread would never learn that the others are ready.
    for (let pause; (pause = this.#share());) await pause;
    const elsewhere = this.#pool?.run(job, target), outcome = elsewhere && await elsewhere;
    if (!outcome) return runJobSync(job, target);
    verifySources(piecesOf(job));
    return outcome;
  }

  /** Puts `pieces` in their places in `target`, which is `blank` if it has never been written. */
  async fill(pieces: readonly Piece[], target: Uint8Array, blank = false): Promise<void> {
    if (this.#needsFetching(pieces)) return void await this.#runFetched({ kind: "fill", pieces }, target);
    const whole: Piece[] = [], computed: Piece[] = [], copied: Piece[] = [];
    for (const piece of pieces) {
      const { supply, byteLength } = piece;
      if (supply.source instanceof Uint8Array) copied.push(piece);
      else (isPlain(supply) && byteLength >= ASYNC_READ_BYTES ? whole : computed).push(piece);
    }
    runJob({ kind: "fill", pieces: copied }, target);
    for (const { supply, start, byteLength, at } of whole) {
      await (supply.source as ByteSource).readInto(target.subarray(at, at + byteLength), supply.byteOffset + start);
    }
    verifySources(whole);
    if (computed.length > 0) {
      await this.run({ kind: "fill", pieces: computed, blank: blank && computed.length === pieces.length }, target);
    }
  }

  [Symbol.dispose](): void {
    this.#pool?.close();
    this.#fetches?.stop.abort();
  }

  #needsFetching(pieces: readonly Piece[]): boolean {
    return this.#fetches !== undefined && pieces.some(({ supply }) => fetchingOf(supply));
  }

  async #runFetched(job: Job, target?: Uint8Array): Promise<Outcome> {
    const fetches = this.#fetches!;
    await (fetches.scales ??= this.#fetchScales(fetches.fetcher));
    const outcome = await fetches.fetcher.withLocal(job, target, (local) => runJob(local, target));
    verifySources(piecesOf(job));
    return outcome;
  }

  /** Fetches all scales in one go. One before each weight would send a sequential source back again and again. */
  async #fetchScales(fetcher: Fetcher): Promise<void> {
    const scaled = this.#supplies.filter(({ unreadScale }) => unreadScale);
    const pieces = scaled.map(({ unreadScale }) => wholePiece(unreadScale!));
    await fetcher.withLocal({ kind: "fill", pieces }, undefined, (local) => {
      for (const [i, piece] of local.pieces.entries()) {
        runJob({ kind: "fill", pieces: [piece] }, new Uint8Array(scaled[i].conversion!.scale!.factors.buffer));
      }
    });
  }

  /** Lets events run if this thread has worked for a while. All lanes wait for the same pause. */
  #share(): Promise<void> | undefined {
    if (performance.now() - this.#pausedAt < TURN_MS) return undefined;
    return this.#pause ??= this.host.pause().then(() => {
      this.#pausedAt = performance.now();
      this.#pause = undefined;
    });
  }
}
