// Garbage collections that keep the memory of a job bounded. V8 and JavaScriptCore let garbage grow in proportion to the
// memory in use, and count mapped files as that. These calls work without FFI too, and do nothing in a browser.
import { linuxCall, native } from "./libc.ts";
import { reserve } from "./overlay.ts";
import { system } from "./runtime.ts";

const MAX_GARBAGE_BYTES = 2 ** 25;
/** With fewer tensors than this, a collection takes longer than their garbage is worth. */
const MANY = 2 ** 16;

const { Bun: bun } = globalThis as { Bun?: { gc(wait: boolean): void } };
let shortLivedBytes = 0;
let droppedBytes = 0;

function collect(): void {
  if (bun) bun.gc(true);
  // V8 has no call for it, but collects when its external memory jumps, and a reservation counts as that.
  // Windows would charge all of it to the process.
  else if (system().platform !== undefined && system().platform !== "win32") reserve(2 ** 34);
}

/** Collects after a step that has left garbage for each of `count` tensors, if they are many. */
export function collectAfter(count: number): void {
  if (count < MANY) return;
  collect();
  // V8's buffers come from glibc, which keeps what is freed.
  const libc = bun ? null : native();
  if (libc) linuxCall(libc, "malloc_trim")?.(0);
}

/** Notes a large buffer that will probably be dropped after a while, and collects now and then. */
export function countDropped(byteLength: number): void {
  droppedBytes += byteLength;
  if (droppedBytes < MAX_GARBAGE_BYTES) return;
  droppedBytes = 0;
  collect();
}

/** Notes memory that is used once and dropped at once. V8 frees that soon enough by itself. */
export function countGarbage(byteLength: number): void {
  shortLivedBytes += byteLength;
  if (shortLivedBytes < MAX_GARBAGE_BYTES) return;
  shortLivedBytes = 0;
  bun?.gc(false);
}
