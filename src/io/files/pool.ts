import { canLend, lend } from "../../../ffi/loan.ts";
import { MIN_POOLED_BYTES, type Pool } from "../../model/host.ts";
import { type Job, mapSources, type Outcome, piecesOf } from "../../model/job.ts";
import type { Descriptor } from "./descriptors.ts";
import { OpenFile } from "./open_file.ts";
import { Thread } from "./thread.ts";
import type { Request } from "../../engine/worker.ts";
import { WORKER_SOURCE } from "../../generated/worker.ts";

/** More threads than this only compete for memory bandwidth. */
const MAX_THREADS = 8;
/** Bounds the descriptors that jobs in flight hold open. */
const MAX_FILES = 96;

/** Starts threads for one job. They reach files and memory through libc, so they need FFI. */
export function startPool(): Pool | undefined {
  const size = Math.min(MAX_THREADS, navigator.hardwareConcurrency);
  if (size < 2 || !canLend()) return undefined;
  const threads = Array.from({ length: size }, () => new Thread<Request, Outcome>(WORKER_SOURCE));
  let heldFiles = 0;
  return {
    size,
    run(job, target) {
      const thread = threads.filter(({ ready }) => ready).sort((a, b) => a.backlog - b.backlog).at(0);
      const files = thread && filesOf(job);
      if (!files || heldFiles + files.size > MAX_FILES) return undefined;
      heldFiles += files.size;
      return send(thread, job, files, target).finally(() => heldFiles -= files.size);
    },
    close: () => threads.forEach((thread) => thread.terminate()),
  };
}

/** The files that `job` reads, if it suits a thread. A user's memory does not: it could be freed under the thread. */
function filesOf(job: Job): Set<OpenFile> | undefined {
  const pieces = piecesOf(job), files = new Set<OpenFile>();
  let byteLength = 0;
  for (const piece of pieces) {
    if (!(piece.supply.source instanceof OpenFile)) return undefined;
    files.add(piece.supply.source);
    byteLength += piece.byteLength;
  }
  return byteLength >= pieces.length * MIN_POOLED_BYTES ? files : undefined;
}

async function send(
  thread: Thread<Request, Outcome>,
  job: Job,
  files: Set<OpenFile>,
  target?: Uint8Array,
): Promise<Outcome | undefined> {
  const leases = new Map<unknown, Descriptor>();
  try {
    for (const file of files) leases.set(file, file.lease());
    const request: Request = {
      job: mapSources(job, (file) => leases.get(file)!.fd),
      target: target && lend(target, { blank: job.kind === "fill" && job.blank === true }),
    };
    return await thread.ask(request);
  } finally {
    for (const [file, descriptor] of leases) (file as OpenFile).giveBack(descriptor);
  }
}
