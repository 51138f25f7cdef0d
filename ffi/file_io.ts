import {
  addressOf,
  ioVectors,
  linuxCall,
  MAP_PRIVATE,
  type Native,
  native,
  nativeIfLoaded,
  posixCall,
  PROT_READ,
  RWF_NOWAIT,
} from "./libc.ts";
import { PAGE_MULTIPLE } from "./runtime.ts";

/** A range of an open file. */
export interface FileRange {
  readonly fd: number;
  readonly byteOffset: number;
  readonly byteLength: number;
}

let oneByte: Uint8Array | undefined;

type PositionedRead = (at: number, byteOffset: number, byteLength: number) => void;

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
    posixCall(libc, "munmap")(address, length);
  }
}

/**
 * Whether the page near `byteOffset` is known to be absent from the page cache. The file's first page must have been read.
 * Asking may load that page, at times so fast that it counts as cached. So the answer is only a hint, and another page
 * should be asked about the next time.
 *
 * It tries a read with `RWF_NOWAIT`, which fails for an uncached page. Some file systems refuse that flag, which shows in a
 * failure for the first page too. Only then is `mincore` used: it needs a mapping, which stalls the other threads' page
 * faults, and it calls every page cached for a user who neither owns the file nor may write to it.
 */
export function isUncached(fd: number, byteOffset: number): boolean {
  const libc = native();
  const start = byteOffset - byteOffset % PAGE_MULTIPLE;
  if (!libc) return false;
  oneByte ??= new Uint8Array(new ArrayBuffer(1));
  const answer = oneByte;
  const answerAt = addressOf(libc, answer);
  const readsAtOnce = (at: number): boolean =>
    Number(linuxCall(libc, "preadv2")?.(fd, ioVectors(libc, answerAt, 1), 1, at, RWF_NOWAIT)) === 1;
  const isAbsent = (_: Native, address: number): boolean =>
    posixCall(libc, "mincore")(address, 1, answerAt) === 0 && answer[0] % 2 === 0;
  return !readsAtOnce(byteOffset) &&
    (readsAtOnce(0) || withMapping({ fd, byteOffset: start, byteLength: 1 }, isAbsent));
}

/** How many bytes of `bytes` lie before its first address that is a multiple of `alignment`. */
export function bytesBeforeAligned(bytes: Uint8Array, alignment: number): number {
  return (alignment - addressOf(native()!, bytes) % alignment) % alignment;
}

/** Has the kernel copy `range` into the file `fd` at `byteOffset`. Returns whether all of it was copied. */
export function copyRange(range: FileRange, fd: number, byteOffset: number): boolean {
  return withMapping(
    range,
    (libc, address) =>
      Number(posixCall(libc, "pwrite")(fd, address, range.byteLength, byteOffset)) === range.byteLength,
  );
}

/**
 * Fills `target` through libc if that is loaded already, and returns whether it did. It costs less per call than
 * `node:fs`, and takes a descriptor that another thread opened, which `node:fs` refuses on Deno.
 */
export function tryRead(fd: number, target: Uint8Array, byteOffset: number): boolean {
  const libc = nativeIfLoaded();
  if (!libc || target.length === 0) return false;
  return posixCall(libc, "pread")(fd, addressOf(libc, target), target.length, byteOffset) === target.length;
}

/** Reads from `fd` to a position in `memory`, as a hot loop should: with no view. Calls `otherwise` if that fails. */
export function readerInto(
  memory: Uint8Array,
  fd: number,
  otherwise: (target: Uint8Array, byteOffset: number) => void,
): PositionedRead {
  const libc = native()!;
  const pread = posixCall(libc, "pread");
  const base = addressOf(libc, memory);
  return (at, byteOffset, byteLength) => {
    const isRead = pread(fd, base + at, byteLength, byteOffset) === byteLength;
    if (!isRead) otherwise(memory.subarray(at, at + byteLength), byteOffset);
  };
}
