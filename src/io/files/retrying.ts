// Work that may have to wait for another process, written once for synchronous and asynchronous callers.

/** A generator that yields the number of milliseconds to wait before it goes on. */
export type Retrying<T> = Generator<number, T, void>;

/** Runs `work`, and blocks the thread while it waits. */
export function runBlocking<T>(work: Retrying<T>): T {
  for (;;) {
    const step = work.next();
    if (step.done) return step.value;
    Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, step.value);
  }
}

/** Runs `work`, and lets the event loop turn while it waits. No other code of this thread runs between two waits. */
export async function runWaiting<T>(work: Retrying<T>, signal?: AbortSignal): Promise<T> {
  let step = work.next();
  while (!step.done) {
    const milliseconds = step.value;
    await new Promise((resolve) => setTimeout(resolve, milliseconds));
    step = signal?.aborted ? work.throw(signal.reason) : work.next();
  }
  return step.value;
}
