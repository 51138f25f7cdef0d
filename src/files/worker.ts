// A thread of the pool. `deno task generate` bundles it into worker_source.ts.
import { readShared } from "../../ffi/file_io.ts";
import { borrow, canLend, type Loan } from "../../ffi/loan.ts";
import { type Job, mapSources, type Outcome, runJob } from "../model/job.ts";
import { workspace } from "../tensor/block.ts";

/** A job whose sources are descriptors. */
export interface Request {
  readonly job: Job<number>;
  readonly target: Loan | undefined;
}

const scope = globalThis as unknown as {
  onmessage: (event: { data: Request }) => void;
  postMessage(message: Outcome | undefined): void;
};

function readerOf(fd: number): { readIntoSync(target: Uint8Array, byteOffset: number): void } {
  return {
    readIntoSync(target, byteOffset) {
      if (!readShared(fd, target, byteOffset)) throw new Error("short read");
    },
  };
}

scope.onmessage = ({ data: { job, target } }) => {
  let outcome: Outcome | undefined;
  try {
    outcome = runJob(mapSources(job, readerOf), target && borrow(target));
  } catch {
    // The main thread runs the job again, and reports what it finds.
  }
  scope.postMessage(outcome);
};

// The first message says that the thread is ready, with libc loaded and the kernels compiled.
if (canLend() && workspace()) scope.postMessage(undefined);
