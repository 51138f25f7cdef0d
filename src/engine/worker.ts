// A thread of the pool. `deno task generate` bundles it into worker_source.ts.
import { tryRead } from "../../ffi/file_io.ts";
import { canLend, fillLoan, type Loan } from "../../ffi/loan.ts";
import { type Job, mapSources, type Outcome, runJob, type SyncSource } from "../model/job.ts";
import { workspace } from "../tensor/block.ts";

/** A job whose sources are descriptors. */
export interface Request {
  readonly job: Job<number>;
  readonly target: Loan | undefined;
}

/** The longest chunk of a read, and room to align it. It takes memory only while it is being filled. */
const STAGE_BYTES = 2 ** 25 + 2 ** 21;

const scope = globalThis as unknown as {
  onmessage: (event: { data: Request }) => void;
  postMessage(message: Outcome | undefined): void;
};

function readerOf(fd: number): SyncSource {
  return {
    readIntoSync(target, byteOffset) {
      if (!tryRead(fd, target, byteOffset)) throw new Error("short read");
    },
  };
}

scope.onmessage = ({ data: { job, target } }) => {
  let outcome: Outcome | undefined;
  try {
    const local = mapSources(job, readerOf);
    outcome = target ? fillLoan(target, workspace().stage, (bytes) => runJob(local, bytes)) : runJob(local);
  } catch {
    // The main thread runs the job again, and reports what it finds.
  }
  scope.postMessage(outcome);
};

// The first message says that the thread is ready, with libc loaded and the kernels compiled.
if (canLend() && workspace(STAGE_BYTES)) scope.postMessage(undefined);
