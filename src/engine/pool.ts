// The threads that all jobs of a process share. The calling thread is one of them, so a job never waits for a worker to
// start, and ends even if none can.
import { nodeProcess } from "../../ffi/runtime.ts";
import { TensorfileError } from "../format/errors.ts";
import { rawBytesAt } from "../tensor/expression.ts";
import { MAX_HEAP_BYTES } from "../tensor/workspace.ts";
import { dropBuffers } from "./buffers.ts";
import { forgetStream, type Outcome, type TaskKind, wholePiece, workBytesOf } from "./task.ts";
import { type TaskReply, Thread } from "./thread.ts";
import { coreCount, TUNING } from "./tuning.ts";
import { pause, pauseIfDue } from "./turns.ts";
import { dispatchOf, runHere, type WorkItem } from "./work_item.ts";

/** Past this, memory bandwidth is the limit for casts, and starting more takes longer than it saves for hashes. */
const MAX_THREADS = 32;
/** The requests that a worker holds, so that it has work while the calling thread is busy with its own task. */
const MAX_BACKLOG = 3;
/** How long workers are kept for a job that gives them nothing. Deno cannot `unref` them, so they must end. */
const IDLE_MS = 500;
/** The fixed cost of a message to a worker, as a number of pieces that take as long to serialize. */
const MESSAGE_PIECES = 16;

interface QueuedItem {
  readonly item: WorkItem;
  readonly isLarge: boolean;
  /** The thread that must do it. `null` is the calling one. */
  thread?: Thread | null;
  resolve(outcome: Outcome): void;
  reject(error: unknown): void;
}

/** Adds the next bytes to a running SHA-256, in the order of the calls. The last call gives the digest. */
export interface HashStream {
  add(bytes: Uint8Array, isEnd: boolean): Promise<Uint8Array | undefined>;
  /** Says that its last bytes are on their way, so that its thread can be given the next stream. */
  unload(): void;
  /** Called once, when it has ended or been given up. */
  close(): void;
}

class Pool {
  /** Where tasks have been done, and how many failed on a worker or were taken back from one. Tests read it. */
  readonly counts = { here: 0, onWorkers: 0, failedOnWorkers: 0, recalled: 0 };
  /** The number of jobs that are running. */
  jobs = 0;
  readonly #threads: Thread[] = [];
  readonly #queue: QueuedItem[] = [];
  /** The computing that has been announced since the pool was last without a job. */
  #workBytes = 0;
  /** The largest heap that has been announced in that time. */
  #heapBytes = 0;
  #isWorking = false;
  /** The running hashes, whose threads must stay, and how many of them each thread still has work for. */
  #streams = 0;
  readonly #streamLoad = new Map<Thread | null, number>();
  #nextStreamId = 0;
  #idleTimer: ReturnType<typeof setTimeout> | undefined;
  readonly #watchers: (() => void)[] = [];

  /** The threads that work at once, the calling one included. */
  get size(): number {
    return 1 + this.#threads.length;
  }

  /** How many tasks keep them all busy. */
  get capacity(): number {
    return 2 + (MAX_BACKLOG + 1) * this.#threads.length;
  }

  /** Starts a job that is going to compute on about `workBytes`, with a heap of `heapBytes` on each thread. */
  enter(workBytes: number, heapBytes = 0): void {
    this.#heapBytes = Math.max(this.#heapBytes, heapBytes);
    this.jobs++;
    this.#workBytes += workBytes;
    this.#grow();
  }

  /** Ends a job, none of whose tasks is still under way. After the last job, the workers end and spare buffers are dropped. */
  leave(): void {
    if (--this.jobs > 0) return;
    this.#workBytes = 0;
    this.#heapBytes = 0;
    this.#stop();
    dropBuffers();
  }

  /** Does a work item on whichever thread is free first. Only for use within a job. */
  run<K extends TaskKind>(item: WorkItem<K>): Promise<Outcome<K>> {
    return this.#enqueue(item as WorkItem, undefined) as Promise<Outcome<K>>;
  }

  /** Settles once no worker is starting, or after a while, since a worker may never start. */
  async ready(): Promise<void> {
    const { promise, resolve } = Promise.withResolvers<void>();
    const timer = setTimeout(resolve, IDLE_MS);
    const check = (): void =>
      this.#threads.some(({ state }) => state === "starting") ? void this.#watchers.push(check) : resolve();
    check();
    await promise;
    clearTimeout(timer);
  }

  /** Starts a hash on the thread that has the fewest. */
  openStream(): HashStream {
    const load = this.#streamLoad;
    const loadOf = (thread: Thread | null): number => load.get(thread) ?? 0;
    const [thread] = [...this.#threads.filter(({ state }) => state === "ready"), null].sort((a, b) =>
      loadOf(a) - loadOf(b)
    );
    const id = this.#nextStreamId++;
    let isLoaded = true;
    const unload = (): void => {
      if (isLoaded) load.set(thread, loadOf(thread) - 1);
      isLoaded = false;
    };
    load.set(thread, loadOf(thread) + 1);
    this.#streams++;
    this.#watchIdleness();
    return {
      add: (bytes, isEnd) => {
        const pieces = [wholePiece(rawBytesAt(bytes, 0, bytes.length))];
        return this.#enqueue({ task: { kind: "stream", pieces, id, isEnd } }, thread) as Promise<
          Uint8Array | undefined
        >;
      },
      unload,
      close: () => {
        unload();
        this.#streams--;
        forgetStream(id);
      },
    };
  }

  #enqueue(item: WorkItem, thread: QueuedItem["thread"]): Promise<Outcome> {
    const { promise, resolve, reject } = Promise.withResolvers<Outcome>();
    const { pieces } = item.task;
    const workBytes = pieces.reduce((sum, piece) => sum + workBytesOf(piece), 0);
    const isLarge = workBytes >= (pieces.length + MESSAGE_PIECES) * TUNING.sharedPieceBytes;
    this.#queue.push({ item, isLarge, thread: thread === undefined && !isLarge ? null : thread, resolve, reject });
    this.#grow();
    this.#dispatch();
    void this.#work();
    return promise;
  }

  /** Workers start one after another, so the best number grows with the square root of the work. */
  #grow(): void {
    const shares = this.#workBytes / TUNING.threadBytes;
    if (shares < 1 || !nodeProcess()) return;
    const affordable = Math.floor(MAX_HEAP_BYTES / this.#heapBytes);
    const most = Math.min(MAX_THREADS, coreCount(), affordable, 1 + Math.ceil(Math.sqrt(shares)));
    while (this.size < most) {
      const thread = Thread.start(() => this.#dispatch(), { number: this.size, planned: most - 1 });
      if (!thread) return;
      this.#threads.push(thread);
    }
  }

  #stop(): void {
    clearTimeout(this.#idleTimer);
    for (const thread of this.#threads.splice(0)) thread.end();
    this.#streamLoad.clear();
    this.#idleTimer = undefined;
  }

  /** Hands queued items to the workers that have room. */
  #dispatch(): void {
    for (const watcher of this.#watchers.splice(0)) watcher();
    const queue = this.#queue;
    for (let i = 0; i < queue.length; i++) {
      const entry = queue[i];
      const thread = entry.thread === undefined ? this.#withRoom() : entry.thread;
      if (!thread) continue;
      if (this.#send(entry, thread)) queue.splice(i--, 1);
      else entry.thread = null;
    }
    this.#watchIdleness();
  }

  /** Near the end of the queue backlogs are kept short, so that few requests are sent only to be recalled. */
  #withRoom(): Thread | undefined {
    let least: Thread | undefined;
    for (const thread of this.#threads) if (!least || thread.load < least.load) least = thread;
    return least && least.load < Math.min(MAX_BACKLOG, this.#queue.length / this.size + 1) ? least : undefined;
  }

  /** Sends an item to a worker. Returns false if it cannot be sent, and so must stay in the queue. */
  #send(entry: QueuedItem, thread: Thread): boolean {
    const { item, resolve, reject } = entry;
    const isPinned = entry.thread !== undefined;
    const lost = (): void => reject(new TensorfileError("io-error", "Cannot hash: a thread has failed."));
    const dispatch = thread.state === "ended" ? undefined : dispatchOf(item);
    if (!dispatch && isPinned) lost();
    if (!dispatch) return isPinned;
    const settle = async (reply: TaskReply): Promise<void> => {
      try {
        await dispatch.finish(reply !== null);
      } catch (error) {
        return reject(error);
      }
      if (reply) resolve(reply.outcome);
      else if (isPinned) lost();
      // After a failure, doing it again here either works, or gives the proper error.
      else this.#enqueue(item, null).then(resolve, reject);
    };
    thread.ask(dispatch.request, {
      onReply: (reply) => {
        this.counts[reply ? "onWorkers" : "failedOnWorkers"]++;
        void settle(reply);
      },
      onRecall: isPinned ? undefined : () => {
        this.counts.recalled++;
        void settle(null);
      },
    });
    return true;
  }

  /** Does the items that no worker has begun, one for each turn of the event loop if there are workers to feed. */
  async #work(): Promise<void> {
    if (this.#isWorking) return;
    this.#isWorking = true;
    while (this.#queue.length > 0 || this.#threads.some(({ hasSurplus }) => hasSurplus)) {
      await (this.#threads.length > 0 ? pause() : pauseIfDue());
      while (this.#threads.some(({ hasUnread }) => hasUnread)) await pause();
      if (this.#queue.length === 0) this.#threads.find(({ hasSurplus }) => hasSurplus)?.recall();
      const own = this.#queue.findIndex(({ thread }) => thread === null);
      const [entry] = this.#queue.splice(Math.max(0, own), 1);
      try {
        entry?.resolve(runHere(entry.item, entry.isLarge));
      } catch (error) {
        entry.reject(error);
      }
      if (entry) this.counts.here++;
    }
    this.#isWorking = false;
    this.#watchIdleness();
  }

  #watchIdleness(): void {
    const isIdle = this.#threads.length > 0 && this.#queue.length + this.#streams === 0 &&
      this.#threads.every(({ backlog }) => backlog === 0);
    if (isIdle) this.#idleTimer ??= setTimeout(() => this.#stop(), IDLE_MS);
    else this.#idleTimer = void clearTimeout(this.#idleTimer);
  }
}

/** The one pool. It holds nothing until a job starts. */
export const pool: Pool = new Pool();
