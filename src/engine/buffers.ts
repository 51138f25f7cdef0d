// Memory that jobs use again and again. New buffers would each fault their pages in, and pile up as garbage.
import { canLend } from "../../ffi/loan.ts";
import { allocate } from "../../ffi/mapping.ts";
import { nodeProcess } from "../../ffi/runtime.ts";

/** The unit of the page cache, and of reads that bypass it. */
export const PAGE_BYTES = 4096;
/** A smaller buffer costs less to make than to keep, and is too small to be given to a thread. */
export const MIN_SPARE_BYTES = 2 ** 16;

/** The buffers that are not in use, by their length, which is a power of two. */
const idle = new Map<number, Uint8Array[]>();
const spares = new WeakSet<ArrayBufferLike>();

/** Memory that is not zeroed, and that the pool's threads can reach. It must be given back, and never reach a user. */
export function takeBuffer(byteLength: number): Uint8Array {
  if (byteLength < MIN_SPARE_BYTES) return new Uint8Array(byteLength);
  const length = 2 ** Math.ceil(Math.log2(byteLength));
  const bytes = idle.get(length)?.pop() ??
    (nodeProcess() && !canLend() ? new Uint8Array(new SharedArrayBuffer(length)) : allocate(length));
  spares.add(bytes.buffer);
  return bytes.subarray(0, byteLength);
}

/** Takes back what `takeBuffer` gave. */
export function giveBackBuffer({ buffer, byteOffset, length: used }: Uint8Array): void {
  if (used < MIN_SPARE_BYTES) return;
  const length = 2 ** Math.ceil(Math.log2(used));
  (idle.get(length) ?? idle.set(length, []).get(length)!).push(new Uint8Array(buffer, byteOffset, length));
}

/** Calls `use` with such memory, which is good until its promise settles. */
export async function withBuffer<T>(byteLength: number, use: (bytes: Uint8Array) => Promise<T>): Promise<T> {
  const bytes = takeBuffer(byteLength);
  try {
    return await use(bytes);
  } finally {
    giveBackBuffer(bytes);
  }
}

/** Whether `bytes` came from `takeBuffer`, so that no user can free them. */
export function isSpare(bytes: Uint8Array): boolean {
  return spares.has(bytes.buffer);
}

/** Leaves the idle buffers to the garbage collector. */
export function dropBuffers(): void {
  idle.clear();
}
