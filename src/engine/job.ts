// One call of `read`, `save`, `diff` or their like: its chunks, its progress and its signal.
import { canLend } from "../../ffi/loan.ts";
import { Fault } from "../format/errors.ts";
import { firstLeafOf } from "../tensor/expression.ts";
import { Fetcher, type RangeRead } from "./fetcher.ts";
import type { JobOptions } from "./job_options.ts";
import { Limiter, settleAll } from "./limiter.ts";
import { fromFiles } from "./mapped.ts";
import { pool } from "./pool.ts";
import type { Source } from "./source.ts";
import type { Outcome, Piece, Task, TaskKind } from "./task.ts";
import { coreCount, ioLanes, TUNING } from "./tuning.ts";
import { pauseIfDue } from "./turns.ts";
import { type FillTarget, runHere, verifySources, type WorkItem } from "./work_item.ts";
import { checkedHeapBytesOf, isCopied, summarize, type Workload, type WorkloadSummary } from "./workload.ts";

/** The chunks that all jobs together fetch at once. Each job gets a share, so that a slow server holds up no other. */
const FETCHED_CHUNKS = 32;

/** Bounds the chunks of all local jobs together, and with them the memory and the descriptors in use. */
const localChunks = new Limiter(() => pool.capacity + ioLanes());

/** Some pieces, and the memory that they go into. */
export interface FillRequest extends FillTarget {
  readonly pieces: readonly Piece[];
  readonly unjoined?: readonly Piece[];
}

/** A running job. */
export class Job implements Disposable {
  readonly summary: WorkloadSummary;
  readonly #options: JobOptions;
  readonly #chunks: Limiter;
  readonly #fetches: { readonly fetcher: Fetcher; readonly stop: AbortController } | undefined;
  #doneBytes = 0;

  constructor(workload: Workload, options: JobOptions) {
    options.signal?.throwIfAborted();
    this.#options = options;
    const { isBlank, waitsForCaller } = workload;
    this.summary = summarize(workload);
    const { totalBytes, workBytes, heapBytes, isFetched } = this.summary;
    if (isFetched) {
      const stop = new AbortController();
      const signal = AbortSignal.any([stop.signal, options.signal ?? stop.signal]);
      this.#fetches = { fetcher: new Fetcher(totalBytes, signal, () => pool.jobs), stop };
    }
    this.#chunks = this.#fetches || waitsForCaller
      ? new Limiter(() => Math.ceil(FETCHED_CHUNKS / pool.jobs))
      : localChunks;
    // On two cores without FFI, one core runs `touchPages` and this thread takes the other, so a worker would gain nothing.
    const needsNoWorker = isBlank && coreCount() <= 2 && workBytes >= TUNING.threadBytes && !canLend();
    pool.enter(needsNoWorker ? 0 : workBytes, heapBytes);
  }

  /** How many chunks keep every thread, or every connection, busy. */
  get lanes(): number {
    return Math.max(pool.capacity, this.#fetches ? ioLanes() : 0);
  }

  /** Counts bytes as done. Throws if the job has been aborted. */
  advance(byteLength: number): void {
    this.#doneBytes += byteLength;
    this.#options.onProgress?.({ doneBytes: this.#doneBytes, totalBytes: this.summary.totalBytes });
    this.#options.signal?.throwIfAborted();
  }

  /**
   * Works through `chunks`, `lanes` at a time. `work` gives the bytes that it has done. After a failure no more are
   * started, and those under way are waited for.
   */
  async forEach<T>(chunks: Iterator<T>, lanes: number, work: (chunk: T) => Promise<number>): Promise<void> {
    const failures: unknown[] = [];
    let isDone = false;
    const step = async (): Promise<void> => {
      try {
        const next = isDone ? undefined : chunks.next();
        if (!next || next.done) {
          isDone = true;
          return;
        }
        const byteLength = await work(next.value);
        if (failures.length === 0) this.advance(byteLength);
      } catch (error) {
        isDone = true;
        failures.push(error);
        this.#fetches?.stop.abort(error);
      }
    };
    await Promise.all(Array.from({ length: lanes }, async () => {
      while (!isDone) {
        await this.#chunks.run(step);
        if (!isDone) await pauseIfDue();
      }
    }));
    if (failures.length > 0) throw failures[0];
  }

  /** Does a task that has no target. */
  run<K extends TaskKind>(task: Task<Source, K>): Promise<Outcome<K>> {
    const pieces = fromFiles(task.pieces);
    const asGiven = (): Promise<Outcome<K>> => this.#run(task);
    // If the file cannot be read, as after it was replaced, its mapping may still be good.
    return pieces === task.pieces ? asGiven() : this.#run({ ...task, pieces }).catch(asGiven);
  }

  /** Puts pieces in their places. */
  async fill(requests: readonly FillRequest[]): Promise<void> {
    const filed = requests.map((request) => ({ ...request, pieces: fromFiles(request.pieces) }));
    try {
      if (filed.every(({ pieces }, i) => pieces === requests[i].pieces)) await this.#fill(requests);
      else await this.#fill(filed).catch(() => this.#fill(requests));
    } catch (error) {
      // Joined pieces have no tensor name. Doing them one by one throws the same fault with the name.
      const isNameless = error instanceof Fault && error.code === "out-of-range" && error.tensor === undefined;
      if (isNameless) await this.#fill(requests.map(({ bytes, unjoined = [] }) => ({ bytes, pieces: unjoined })));
      throw error;
    }
  }

  async #run<K extends TaskKind>(task: Task<Source, K>): Promise<Outcome<K>> {
    const { pieces } = task;
    const fetcher = this.#fetches?.fetcher;
    const outcome =
      await (fetcher?.withStaged(pieces, [], (staged) => pool.run({ task, staged })) ?? pool.run({ task }));
    verifySources(task);
    return outcome;
  }

  async #fill(requests: readonly FillRequest[]): Promise<void> {
    const reads: RangeRead[] = [];
    const items: WorkItem<"fill">[] = [];
    for (const request of requests) divide(request, reads, items);
    const { true: fetched = [], false: local = [] } = Object.groupBy(
      reads,
      ({ source }) => `${Boolean(source.fetching)}` as const,
    );
    const compute = (staged?: WorkItem["staged"]): Promise<void> =>
      settleAll(items.map(async (item) => {
        const { isBlank, bytes } = item.target!;
        if (isBlank && bytes.length >= TUNING.asyncReadBytes && !canLend()) await touchPages(item);
        await pool.run({ ...item, staged });
      }));
    const copy = async (): Promise<void> => {
      for (const { source, target, start } of local) await source.readInto!(target, start);
    };
    const computed = this.#fetches?.fetcher.withStaged(items.flatMap(({ task }) => task.pieces), fetched, compute);
    await settleAll([computed ?? compute(), copy()]);
    requests.forEach(verifySources);
  }

  [Symbol.dispose](): void {
    this.#fetches?.stop.abort();
    pool.leave();
  }
}

/**
 * Faults in the pages of a result ahead of the cast. Without FFI there are no huge pages, and only this thread can write to
 * the result, so the page faults would cost it several times the cast. The runtime's I/O threads can take them instead: they
 * read arbitrary bytes, from the start of the file, into the result, which the cast then overwrites.
 */
async function touchPages({ task, target }: WorkItem<"fill">): Promise<void> {
  const { source } = firstLeafOf(task.pieces[0].expression);
  const { bytes } = target!;
  if (source instanceof Uint8Array || source.fetching || !source.readInto) return;
  const step = Math.min(TUNING.chunkBytes, source.byteLength);
  for (let at = 0; step >= TUNING.asyncReadBytes && bytes.length - at >= TUNING.asyncReadBytes; at += step) {
    await source.readInto(bytes.subarray(at, at + step), 0);
  }
}

/** Sorts the pieces of a request into reads that go straight to their place, and a task for each run of the others. */
function divide({ pieces, bytes, isBlank }: FillRequest, reads: RangeRead[], items: WorkItem<"fill">[]): void {
  let run: Piece[] = [];
  let runAt = 0;
  const endRun = (): void => {
    const last = run.at(-1);
    if (!last) return;
    const target = { bytes: bytes.subarray(runAt, runAt + last.at + last.end - last.start), isBlank };
    items.push({ task: { kind: "fill", pieces: run }, target });
    run = [];
  };
  for (const piece of pieces) {
    const { expression, start, end, at } = piece;
    if (isCopied(expression) && (expression.source.fetching || end - start >= TUNING.asyncReadBytes)) {
      const { source, byteOffset } = expression;
      endRun();
      reads.push({
        source,
        start: byteOffset + start,
        end: byteOffset + end,
        target: bytes.subarray(at, at + end - start),
      });
      continue;
    }
    if (run.length === 0) runAt = at;
    run.push(runAt === 0 ? piece : { expression, start, end, at: at - runAt });
  }
  endRun();
}

/** Puts pieces in their places at once, on this thread. */
export function fillSync(pieces: readonly Piece[], bytes: Uint8Array): Uint8Array {
  for (const { expression } of pieces) checkedHeapBytesOf(expression);
  runHere({ task: { kind: "fill", pieces }, target: { bytes } });
  verifySources({ pieces });
  return bytes;
}
