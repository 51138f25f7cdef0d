import { createHash } from "node:crypto";

/** A running SHA-256. */
export interface HashStream {
  /** Adds `bytes`, which must be shared memory. They may be reused once it resolves. Calls take effect in their order. */
  update(bytes: Uint8Array): Promise<unknown>;
  /** Ends the stream, and gives its digest in hexadecimal. */
  digest(): Promise<string>;
}

// WebCrypto cannot hash a stream, and `node:crypto` holds up its thread.
const SOURCE = `import { createHash } from "node:crypto";
const hashes = new Map();
onmessage = ({ data: { id, bytes } }) => {
  const hash = hashes.get(id) ?? createHash("sha256");
  if (bytes) hashes.set(id, hash.update(bytes));
  else hashes.delete(id);
  postMessage(bytes ? "" : hash.digest("hex"));
};`;

interface Thread {
  readonly worker: Worker;
  /** A thread answers in the order in which it was asked. */
  readonly waiting: PromiseWithResolvers<string>[];
  streams: number;
  failure?: Error;
}

let sourceUrl: string | undefined;

/** Hashes streams side by side, on threads that last for one job. */
export class HashThreads implements Disposable {
  readonly #size: number;
  readonly #threads: Thread[] = [];
  #nextId = 0;

  /** With a `size` of 0, or without web workers, it hashes on the caller's thread. */
  constructor(size: number) {
    this.#size = "Worker" in globalThis ? size : 0;
  }

  stream(): HashStream {
    if (this.#size === 0) {
      const hash = createHash("sha256");
      return {
        update: (bytes) => Promise.resolve(hash.update(bytes)),
        digest: () => Promise.resolve(hash.digest("hex")),
      };
    }
    const threads = this.#threads, id = this.#nextId++;
    if (threads.length < this.#size && threads.every(({ streams }) => streams > 0)) threads.push(startThread());
    const thread = threads.reduce((best, other) => other.streams < best.streams ? other : best);
    const ask = (bytes?: Uint8Array): Promise<string> => {
      if (thread.failure) return Promise.reject(thread.failure);
      thread.worker.postMessage({ id, bytes });
      thread.waiting.push(Promise.withResolvers());
      return thread.waiting.at(-1)!.promise;
    };
    thread.streams++;
    return { update: ask, digest: () => (thread.streams--, ask()) };
  }

  [Symbol.dispose](): void {
    for (const { worker } of this.#threads) worker.terminate();
  }
}

function startThread(): Thread {
  sourceUrl ??= URL.createObjectURL(new Blob([SOURCE], { type: "text/javascript" }));
  const thread: Thread = { worker: new Worker(sourceUrl, { type: "module" }), waiting: [], streams: 0 };
  thread.worker.onmessage = ({ data }) => thread.waiting.shift()!.resolve(data);
  thread.worker.onerror = (event) => {
    event.preventDefault();
    thread.failure = new Error(`A hashing thread failed: ${event.message}`);
    for (const { reject } of thread.waiting.splice(0)) reject(thread.failure);
  };
  return thread;
}
