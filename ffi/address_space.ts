// Under `ulimit -v`, V8 aborts the process if a new worker cannot reserve the addresses for its code. Each wasm memory also
// reserves gigabytes, however small it is. So room is set aside for a worker before it starts. Bun makes do with what it gets.
import { HOST, readSystemFile } from "./runtime.ts";

/** A worker reserves about 1 GiB for itself, and up to 10 GiB for its wasm memory with the guard regions. */
const WORKER_BYTES = 12 * 2 ** 30;
/** The most that a wasm memory reserves beyond its length. */
const GUARD_BYTES = 16 * 2 ** 30;

let limitBytes: number | undefined;
let setAsideBytes = 0;

function freeBytes(): number {
  limitBytes ??= Number(/^Max address space +(\d+)/m.exec(readSystemFile("/proc/self/limits"))?.[1] ?? Infinity);
  if (limitBytes === Infinity) return Infinity;
  const usedKib = Number(/^VmSize:\s+(\d+)/m.exec(readSystemFile("/proc/self/status"))?.[1] ?? Infinity);
  return limitBytes - 1024 * usedKib - setAsideBytes;
}

/** Sets addresses aside for a worker, if there are enough. The result gives them up, once the worker has taken its own. */
export function setAsideForWorker(): (() => void) | undefined {
  if (HOST !== "bun" && freeBytes() < WORKER_BYTES) return undefined;
  let ownBytes = WORKER_BYTES;
  setAsideBytes += ownBytes;
  return () => {
    setAsideBytes -= ownBytes;
    ownBytes = 0;
  };
}

/** Whether a wasm memory of this length would take no addresses from a worker that is starting. */
export function leavesRoomForWorkers(byteLength: number): boolean {
  return setAsideBytes === 0 || freeBytes() >= byteLength + GUARD_BYTES;
}
