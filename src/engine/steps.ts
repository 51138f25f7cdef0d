// Logic that is written once for callers that can wait and for those that cannot.

/** A result that a place on a disk gives at once, and one on the web gives later. */
export type Awaitable<T> = T | Promise<T>;

/** Work that yields what it may have to wait for, and is resumed with the value. */
export type Steps<T> = Generator<unknown, T, unknown>;

/** The value of `result`, as a step. */
export function* wait<T>(result: Awaitable<T>): Steps<T> {
  return (yield result) as T;
}

/** Runs steps on a place that gives every result at once. */
export function runSync<T>(steps: Steps<T>): T {
  for (let step = steps.next();; step = steps.next(step.value)) if (step.done) return step.value;
}

/** Runs steps on any place. */
export async function runAsync<T>(steps: Steps<T>): Promise<T> {
  for (let step = steps.next();;) {
    if (step.done) return step.value;
    step = await Promise.resolve(step.value).then((value) => steps.next(value), (error) => steps.throw(error));
  }
}
