import process from "node:process";
import { addressOf, linux, MADV_POPULATE_READ, MAP_PRIVATE, type Native, native, PROT_READ } from "./libc.ts";
import { PAGE_MULTIPLE } from "./runtime.ts";

const MAX_VECTORS = 1024;

/** A range of an open file. */
export interface FileRange {
  readonly fd: number;
  readonly byteOffset: number;
  readonly byteLength: number;
}

/**
 * Maps a range for the length of one call. Only the kernel may read it: if the file has shrunk, a system call gets an
 * error where our own code would get SIGBUS.
 */
function withMapping(range: FileRange, use: (libc: Native, address: number) => boolean): boolean {
  const libc = native();
  if (!libc) return false;
  const lead = range.byteOffset % PAGE_MULTIPLE;
  const length = lead + range.byteLength;
  const address = Number(libc.c.mmap(0, length, PROT_READ, MAP_PRIVATE, range.fd, range.byteOffset - lead));
  if (address === -1) return false;
  try {
    return use(libc, address + lead);
  } finally {
    libc.c.munmap(address, length);
  }
}

/** Whether the page near `byteOffset` is known to be absent from the page cache. */
export function isUncached(fd: number, byteOffset: number): boolean {
  return withMapping({ fd, byteOffset: byteOffset - byteOffset % PAGE_MULTIPLE, byteLength: 1 }, (libc, address) => {
    const state = new Uint8Array(1);
    return libc.c.mincore(address, 1, addressOf(libc, state)) === 0 && state[0] % 2 === 0;
  });
}

/** How many bytes of `bytes` lie before its first address that is a multiple of `alignment`. */
export function bytesBeforeAligned(bytes: Uint8Array, alignment: number): number {
  return (alignment - addressOf(native()!, bytes) % alignment) % alignment;
}

/** Has the kernel copy `range` into the file `fd` at `byteOffset`. Returns whether all of it was copied. */
export function copyRange(range: FileRange, fd: number, byteOffset: number): boolean {
  return withMapping(
    range,
    ({ c }, address) => Number(c.pwrite(fd, address, range.byteLength, byteOffset)) === range.byteLength,
  );
}

/**
 * Has the kernel gather evenly spaced runs from a mapping into `target`, a thousand per call and without touching the
 * bytes between them. Returns whether it did.
 */
export function readRuns(
  fd: number,
  target: Uint8Array,
  runs: { byteOffset: number; runBytes: number; strideBytes: number },
): boolean {
  const { byteOffset, runBytes, strideBytes } = runs, total = target.length / runBytes;
  const byteLength = (total - 1) * strideBytes + runBytes;
  return withMapping({ fd, byteOffset, byteLength }, (libc, address) => {
    const calls = linux(libc), lead = byteOffset % PAGE_MULTIPLE;
    if (!calls) return false;
    libc.c.madvise(address - lead, lead + byteLength, MADV_POPULATE_READ);
    // Each iovec is an address and a length of 64 bits. The first one describes the target.
    const vectors = new Uint32Array(4 * (1 + MAX_VECTORS)), list = addressOf(libc, new Uint8Array(vectors.buffer));
    const describe = (index: number, start: number, length: number): void => {
      vectors[4 * index] = start % 2 ** 32;
      vectors[4 * index + 1] = start / 2 ** 32;
      vectors[4 * index + 2] = length;
    };
    for (let first = 0; first < total; first += MAX_VECTORS) {
      const count = Math.min(MAX_VECTORS, total - first);
      describe(0, addressOf(libc, target) + first * runBytes, count * runBytes);
      for (let i = 0; i < count; i++) describe(1 + i, address + (first + i) * strideBytes, runBytes);
      if (Number(calls.process_vm_writev(process.pid, list + 16, count, list, 1, 0)) !== count * runBytes) return false;
    }
    return true;
  });
}

/** Fills `target` from a descriptor that another thread opened, which `node:fs` refuses on Deno. */
export function readShared(fd: number, target: Uint8Array, byteOffset: number): boolean {
  const libc = native()!;
  return Number(libc.c.pread(fd, addressOf(libc, target), target.length, byteOffset)) === target.length;
}
