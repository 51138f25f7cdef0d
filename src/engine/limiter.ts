/** Lets a bounded number of calls run at once. The others start in the order in which they were made. */
export class Limiter {
  readonly #limit: () => number;
  readonly #waiting: (() => void)[] = [];
  #running = 0;

  /** `limit` is asked each time, and must be at least 1. */
  constructor(limit: () => number) {
    this.#limit = limit;
  }

  async run<T>(call: () => Promise<T>): Promise<T> {
    if (this.#waiting.length === 0 && this.#running < this.#limit()) this.#running++;
    else await new Promise<void>((resolve) => this.#waiting.push(resolve));
    try {
      return await call();
    } finally {
      for (this.#running--; this.#waiting.length > 0 && this.#running < this.#limit(); this.#running++) {
        this.#waiting.shift()!();
      }
    }
  }
}

/** Like `Promise.all`, but it fails only once all have settled, so that none still writes to the caller's memory. */
export async function settleAll(promises: Iterable<Promise<unknown> | undefined>): Promise<void> {
  for (const result of await Promise.allSettled(promises)) if (result.status === "rejected") throw result.reason;
}
