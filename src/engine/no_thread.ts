// In a page the pool starts no workers, so the `browser` field of package.json has bundlers take this in place of thread.ts
// and the worker's source. If such a bundle runs elsewhere, the calling thread does all the work.

/** Stands for the class of that name. */
export const Thread: { start(): undefined } = { start: () => undefined };
