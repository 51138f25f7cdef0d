// A Worker's descriptors should end with it. On Bun they do not, nor on Deno on Windows, and no JavaScript runs in a
// Worker that is terminated. Bun does free the Worker's buffers, so a descriptor is closed as the deallocator of one.
import type { BunFfi } from "./bun.ts";
import { native } from "./libc.ts";
import { HOST, nodeProcess, system } from "./runtime.ts";

/** Whether this thread's descriptors would stay open after it. */
export const LEAVES_DESCRIPTORS: boolean =
  (globalThis as { Bun?: { isMainThread: boolean } }).Bun?.isMainThread === false ||
  (HOST === "deno" && "postMessage" in globalThis && system().platform === "win32");

let closeAddress: number | undefined;

/**
 * Has `fd` closed when this thread ends, or when the result is dropped. Calling the result is from then on the only
 * way to close it. Gives `undefined` where there is no libc.
 */
export function closeWithThread(fd: number): (() => void) | undefined {
  const libc = native();
  if (!libc || fd === 0) return undefined;
  const ffi = nodeProcess()!.getBuiltinModule("bun:ffi") as BunFfi;
  closeAddress ??= ffi.dlopen(libc.path, { close: { args: ["i32"], returns: "i32" } }).symbols.close.ptr;
  // The deallocator gets the buffer's address, which nothing reads. Bun does not call one whose context is 0.
  const buffer = ffi.toArrayBuffer(fd, 0, 1, 1, closeAddress);
  return () => void buffer.transfer(0);
}
