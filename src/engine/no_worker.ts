// In a page the pool starts no workers, so the `browser` field of package.json has bundlers take this for their source.
// If such a bundle runs elsewhere, each worker fails at once, and the calling thread does the work.
export const WORKER_SOURCE: string = "throw new Error()";
