import type { FileRange } from "../../ffi/file_io.ts";
import { canLend, lend } from "../../ffi/loan.ts";
import type { OpenFile } from "../io/files/open_file.ts";
import { Thread } from "../io/files/thread.ts";
import { TensorfileError } from "../format/errors.ts";
import type { HashRequest } from "./hash_worker.ts";
import { HASH_WORKER_SOURCE } from "./hash_worker_source.ts";
import { digestChunks, Hasher, type HashWork } from "./hasher.ts";

/** Adds the next bytes to a running SHA-256, in the order of the calls. The last call gives the digest. */
export type HashStream = (bytes: Uint8Array, isEnd: boolean) => Promise<Uint8Array>;

type HashThread = Thread<HashRequest, Uint8Array>;

/** Below this, starting threads costs more than it saves. */
const THREAD_BYTES = 2 ** 24;
/** Hashing is bound by the processor, so it gains from more cores than copying does. */
const MAX_THREADS = 32;

/** Hashes on all cores for one job. The bytes must be the library's own, and stay as they are until their promise settles. */
export class HashThreads implements Disposable {
  /** How many threads it may start. */
  readonly size: number = "Worker" in globalThis ? Math.min(MAX_THREADS, navigator.hardwareConcurrency) : 0;
  /** With the number of streams that each has open. */
  readonly #threads = new Map<HashThread, number>();
  readonly #hasher = new Hasher();
  readonly #pending = new Set<Promise<unknown>>();
  #workBytes: number;
  #streams = 0;
  #disposed = false;

  /** Without `expectedBytes`, threads start once the job has shown itself to be large. */
  constructor(expectedBytes = 0) {
    this.#workBytes = expectedBytes;
  }

  /** The digest of each chunk of `bytes`, end to end. */
  async chunks(bytes: Uint8Array, chunkBytes: number): Promise<Uint8Array> {
    this.#workBytes += bytes.length;
    const thread = this.#leastBusy((thread) => thread.backlog);
    return (thread && await this.#ask(thread, { chunkBytes }, bytes)) ?? digestChunks(bytes, chunkBytes);
  }

  /** The same for a range of a file, which a thread reads by itself. Gives `undefined` if the caller must read it. */
  async chunksOfFile(
    file: OpenFile,
    range: Omit<FileRange, "fd">,
    chunkBytes: number,
  ): Promise<Uint8Array | undefined> {
    const thread = canLend() ? this.#leastBusy((thread) => thread.backlog) : undefined;
    if (!thread) return undefined;
    const descriptor = file.lease();
    try {
      const digests = await thread.ask({ work: { chunkBytes }, bytes: { ...range, fd: descriptor.fd } });
      file.verify();
      return digests;
    } finally {
      file.giveBack(descriptor);
    }
  }

  stream(): HashStream {
    const threads = this.#threads, stream = this.#streams++, thread = this.#leastBusy((thread) => threads.get(thread)!);
    if (!thread) return (bytes, isEnd) => Promise.resolve(this.#hasher.run({ stream, isEnd }, bytes));
    threads.set(thread, threads.get(thread)! + 1);
    return async (bytes, isEnd) => {
      if (isEnd) threads.set(thread, threads.get(thread)! - 1);
      const digest = await this.#ask(thread, { stream, isEnd }, bytes);
      if (!digest) throw new TensorfileError("io-error", "Cannot hash: a thread could not be started.");
      return digest;
    };
  }

  /** The threads end once they have answered, so that nothing waits for ever. */
  [Symbol.dispose](): void {
    this.#disposed = true;
    Promise.all(this.#pending).then(() => this.#threads.forEach((_, thread) => thread.terminate()));
  }

  #leastBusy(loadOf: (thread: HashThread) => number): HashThread | undefined {
    if (this.#workBytes < THREAD_BYTES || this.#disposed) return undefined;
    const [best] = [...this.#threads.keys()].sort((a, b) => loadOf(a) - loadOf(b));
    if (this.#threads.size === this.size || (best && loadOf(best) === 0)) return best;
    const thread: HashThread = new Thread(HASH_WORKER_SOURCE);
    this.#threads.set(thread, 0);
    return thread;
  }

  async #ask(thread: HashThread, work: HashWork, bytes: Uint8Array): Promise<Uint8Array | undefined> {
    const copy = bytes.length > 0 && canLend() ? undefined : new Uint8Array(bytes);
    const answer = thread.ask({ work, bytes: copy ?? lend(bytes, { blank: false }) }, copy && [copy.buffer]);
    // The closure keeps lent memory reachable.
    const pending = answer.then(() => bytes);
    this.#pending.add(pending);
    await pending;
    this.#pending.delete(pending);
    return answer;
  }
}
