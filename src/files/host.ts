import { allocate } from "../../ffi/mapping.ts";
import type { Host } from "../model/host.ts";
import { useAllocator } from "../tensor/tensor.ts";
import { startPool } from "./pool.ts";

/** Huge pages and threads, where the runtime allows them. */
export const FILE_HOST: Host = {
  allocate,
  pause: () => new Promise((resolve) => setImmediate(resolve)),
  startPool,
  // Bun counts mapped files as heap, and so sees no need to collect until as much again has been allocated.
  collect: () => (globalThis as { Bun?: { gc(full: boolean): void } }).Bun?.gc(true),
};

useAllocator(allocate);
