import { HOST } from "../../ffi/runtime.ts";

/** The sizes at which the engine changes its methods. Tests lower them, to reach every method with little data. */
export const TUNING = {
  /** With less computing than this, starting a thread costs more than it saves. Bun's start five times sooner than V8's. */
  threadBytes: HOST === "bun" ? 2 ** 25 : 2 ** 27,
  /** A smaller piece takes longer to describe to a thread than to do. */
  sharedPieceBytes: 2 ** 13,
  /** The threads that work at once, the calling one included. By default, one for each core. */
  cores: undefined as number | undefined,
  /** A shorter read is over before it could be handed to one of the runtime's I/O threads. */
  asyncReadBytes: 2 ** 17,
  /** The chunks of a save. Those of a read are multiples of this. */
  chunkBytes: 2 ** 22,
};

/** The cores that may be used. */
export function coreCount(): number {
  TUNING.cores ??= navigator.hardwareConcurrency;
  return TUNING.cores;
}

/** The reads to keep in flight. A fast disk needs eight, and a warm cache one for each core, until memory bandwidth is the limit. */
export function ioLanes(): number {
  return Math.min(24, Math.max(8, coreCount()));
}
