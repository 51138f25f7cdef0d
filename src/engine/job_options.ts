import type { Known } from "../format/options.ts";

/** How far a long job has come. */
export interface Progress {
  /** Tensor bytes that are done. It only grows, and ends at `totalBytes`. */
  readonly doneBytes: number;
  /** Tensor bytes in all. */
  readonly totalBytes: number;
}

/** How to follow and stop a long job. */
export interface JobOptions {
  /** Stops the job, which rejects with the signal's reason once no thread is at work on it. */
  readonly signal?: AbortSignal;
  /** Called after each chunk, of up to 64 MiB. */
  readonly onProgress?: (progress: Progress) => void;
}

/** The names of those options. */
export const JOB_OPTIONS: Known<JobOptions> = { signal: true, onProgress: true };

/** The options of a job alone, to pass on to a part of it. */
export function jobOf({ signal, onProgress }: JobOptions): JobOptions {
  return { signal, onProgress };
}
