import { adviseHugePages, allocate, collect } from "../../../ffi/mapping.ts";
import { memoryBytes } from "../../../ffi/memory.ts";
import type { Host } from "../../model/host.ts";
import { prepareBuffersWith } from "../../tensor/tensor.ts";
import { startPool } from "./pool.ts";

/** Huge pages and threads, where the runtime allows them. */
export const FILE_HOST: Host = {
  allocate,
  pause: () => new Promise((resolve) => setImmediate(resolve)),
  startPool,
  collect,
  memoryBytes,
};

prepareBuffersWith(adviseHugePages);
