import type { Job, Outcome } from "./job.ts";

/** Smaller pieces take longer to describe to a thread than to do. */
export const MIN_POOLED_BYTES = 2 ** 13;

/** Other threads that run jobs. */
export interface Pool {
  readonly size: number;
  /**
   * Runs `job` elsewhere. Gives `undefined`, at once or later, if the caller should run it instead: no thread is ready,
   * its sources cannot be shared, or it failed there, in which case running it again gives the proper error.
   */
  run(job: Job, target?: Uint8Array): Promise<Outcome | undefined> | undefined;
  /** Called once no job is running. */
  close(): void;
}

/** What reading needs from the runtime. */
export interface Host {
  /** Zeroed memory. Throws a `RangeError` if there is not that much. */
  allocate(byteLength: number): Uint8Array;
  /** Lets timers and events run. */
  pause(): Promise<void>;
  startPool(): Pool | undefined;
  /** Frees memory that nothing can reach, on a runtime that would otherwise let it pile up. */
  collect?(): void;
  /** The most memory that the process could ever fill, where that is known. */
  memoryBytes?(): number;
}

/** A host that needs nothing but the language and timers. */
export const PLAIN_HOST: Host = {
  allocate: (byteLength) => new Uint8Array(byteLength),
  pause: () => new Promise((resolve) => setTimeout(resolve)),
  startPool: () => undefined,
};
