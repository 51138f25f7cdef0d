// One call of `read`, `save`, `diff` or their like: its chunks, its progress and its signal.
import { canLend } from "../../ffi/loan.ts";
import { Fault } from "../format/errors.ts";
import { firstLeafOf } from "../tensor/expression.ts";
import { Fetcher, type Want } from "./fetcher.ts";
import type { JobOptions } from "./job_options.ts";
import { Limiter, settleAll } from "./limiter.ts";
import { fromFiles } from "./mapped.ts";
import { type FillTarget, type Order, runHere, verifySources } from "./order.ts";
import { pool } from "./pool.ts";
import type { Source } from "./source.ts";
import type { Kind, Outcome, Piece, Task } from "./task.ts";
import { coreCount, ioLanes, TUNING } from "./tuning.ts";
import { pauseIfDue } from "./turns.ts";
import { checkedHeapBytesOf, isCopied, type Survey, surveyOf, type Workload } from "./workload.ts";

/** The chunks that all jobs together fetch at once. Each job gets a share, so that a slow server holds up no other. */
const FETCHED_CHUNKS = 32;

/** Bounds the chunks of all local jobs together, and with them the memory and the descriptors in use. */
const localChunks = new Limiter(() => pool.capacity + ioLanes());

/** Some pieces, and the memory that they go into. */
export interface Filling extends FillTarget {
  readonly pieces: readonly Piece[];
  readonly unjoined?: readonly Piece[];
}

/** A running job. */
export class Job implements Disposable {
  readonly survey: Survey;
  readonly #options: JobOptions;
  readonly #chunks: Limiter;
  readonly #fetches: { readonly fetcher: Fetcher; readonly stop: AbortController } | undefined;
  #doneBytes = 0;

  constructor(workload: Workload, options: JobOptions) {
    options.signal?.throwIfAborted();
    this.#options = options;
    const { isBlank, waitsForCaller } = workload;
    this.survey = surveyOf(workload);
    const { totalBytes, workBytes, heapBytes, isFetched } = this.survey;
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
    this.#options.onProgress?.({ doneBytes: this.#doneBytes, totalBytes: this.survey.totalBytes });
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
  run<K extends Kind>(task: Task<Source, K>): Promise<Outcome<K>> {
    const pieces = fromFiles(task.pieces);
    const asGiven = (): Promise<Outcome<K>> => this.#run(task);
    // If the file cannot be read, as after it was replaced, its mapping may still be good.
    return pieces === task.pieces ? asGiven() : this.#run({ ...task, pieces }).catch(asGiven);
  }

  /** Puts pieces in their places. */
  async fill(fillings: readonly Filling[]): Promise<void> {
    const filed = fillings.map((filling) => ({ ...filling, pieces: fromFiles(filling.pieces) }));
    try {
      if (filed.every(({ pieces }, i) => pieces === fillings[i].pieces)) await this.#fill(fillings);
      else await this.#fill(filed).catch(() => this.#fill(fillings));
    } catch (error) {
      const isNameless = error instanceof Fault && error.code === "out-of-range" && error.tensor === undefined;
      if (isNameless) await this.#fill(fillings.map(({ bytes, unjoined = [] }) => ({ bytes, pieces: unjoined })));
      throw error;
    }
  }

  async #run<K extends Kind>(task: Task<Source, K>): Promise<Outcome<K>> {
    const { pieces } = task;
    const fetcher = this.#fetches?.fetcher;
    const outcome =
      await (fetcher?.withStaged(pieces, [], (staged) => pool.run({ task, staged })) ?? pool.run({ task }));
    verifySources(task);
    return outcome;
  }

  async #fill(fillings: readonly Filling[]): Promise<void> {
    const wants: Want[] = [];
    const orders: Order<"fill">[] = [];
    for (const filling of fillings) divide(filling, wants, orders);
    const { true: fetched = [], false: local = [] } = Object.groupBy(
      wants,
      ({ source }) => `${Boolean(source.fetching)}` as const,
    );
    const compute = (staged?: Order["staged"]): Promise<void> =>
      settleAll(orders.map(async (order) => {
        const { isBlank, bytes } = order.target!;
        if (isBlank && bytes.length >= TUNING.asyncReadBytes && !canLend()) await touchPages(order);
        await pool.run({ ...order, staged });
      }));
    const copy = async (): Promise<void> => {
      for (const { source, target, start } of local) await source.readInto!(target, start);
    };
    const computed = this.#fetches?.fetcher.withStaged(orders.flatMap(({ task }) => task.pieces), fetched, compute);
    await settleAll([computed ?? compute(), copy()]);
    fillings.forEach(verifySources);
  }

  [Symbol.dispose](): void {
    this.#fetches?.stop.abort();
    pool.leave();
  }
}

/**
 * Without FFI there are no huge pages, and only this thread can write to a result. The first touch of each small page then
 * costs several times the cast, so it is left to the runtime's I/O threads: they read the start of the file into it.
 */
async function touchPages({ task, target }: Order<"fill">): Promise<void> {
  const { source } = firstLeafOf(task.pieces[0].expression);
  const { bytes } = target!;
  if (source instanceof Uint8Array || source.fetching || !source.readInto) return;
  const step = Math.min(TUNING.chunkBytes, source.byteLength);
  for (let at = 0; step >= TUNING.asyncReadBytes && bytes.length - at >= TUNING.asyncReadBytes; at += step) {
    await source.readInto(bytes.subarray(at, at + step), 0);
  }
}

/** Sorts the pieces of a filling into reads that go straight to their place, and a task for each run of the others. */
function divide({ pieces, bytes, isBlank }: Filling, wants: Want[], orders: Order<"fill">[]): void {
  let run: Piece[] = [];
  let runAt = 0;
  const endRun = (): void => {
    const last = run.at(-1);
    if (!last) return;
    const target = { bytes: bytes.subarray(runAt, runAt + last.at + last.end - last.start), isBlank };
    orders.push({ task: { kind: "fill", pieces: run }, target });
    run = [];
  };
  for (const piece of pieces) {
    const { expression, start, end, at } = piece;
    if (isCopied(expression) && (expression.source.fetching || end - start >= TUNING.asyncReadBytes)) {
      const { source, byteOffset } = expression;
      endRun();
      wants.push({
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
