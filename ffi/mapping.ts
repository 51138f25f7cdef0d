import { addressOf, MAP_FIXED, MAP_PRIVATE, type Native, native, PROT_READ, PROT_WRITE } from "./libc.ts";
import { HUGE_PAGE_BYTES, PAGE_MULTIPLE } from "./runtime.ts";

/**
 * Small mappings put too little pressure on a collector to be freed in time, and a process dies or fails at about
 * 65,000 of them. Past this many, small files are read instead until some have been collected.
 */
const MAX_SMALL_MAPPINGS = 2048;
const SMALL_BYTES = 2 ** 26;

const anonymous = new WeakSet<ArrayBufferLike>();
let smallMappings = 0;
const collected = new FinalizationRegistry<undefined>(() => smallMappings--);

/** The longest range that `mapFile` takes, or `undefined` where nothing can be mapped. */
export function maxMappedBytes(): number | undefined {
  return native()?.runtime.maxOwnedBytes;
}

/**
 * Maps a range of a file copy-on-write, for as long as the result's buffer can be reached. Returns `undefined` if the
 * runtime, the file system or a limit stands in the way.
 */
export function mapFile(fd: number, byteOffset: number, byteLength: number): Uint8Array | undefined {
  const libc = native();
  const small = byteLength < SMALL_BYTES;
  if (!libc || (small && smallMappings >= MAX_SMALL_MAPPINGS)) return undefined;
  const lead = byteOffset % PAGE_MULTIPLE;
  // Without MAP_NORESERVE a writable mapping larger than memory is refused.
  const bytes = map(libc, lead + byteLength, { fd, byteOffset: byteOffset - lead, flags: libc.MAP_NORESERVE });
  if (bytes && small) {
    smallMappings++;
    collected.register(bytes.buffer, undefined);
  }
  return bytes?.subarray(lead);
}

/** Zeroed memory, in huge pages where it is large and they can be had. They take 512 times fewer faults to fill. */
export function allocate(byteLength: number): Uint8Array {
  const libc = byteLength >= 2 * HUGE_PAGE_BYTES ? native() : null;
  const rounded = Math.ceil(byteLength / HUGE_PAGE_BYTES) * HUGE_PAGE_BYTES;
  const bytes = libc && map(libc, rounded, { fd: -1, byteOffset: 0, flags: libc.MAP_ANONYMOUS });
  if (!bytes) return new Uint8Array(byteLength);
  anonymous.add(bytes.buffer);
  return bytes.subarray(0, byteLength);
}

/** Asks for huge pages under a new buffer of the engine's. That changes nothing but the time that it takes to fill. */
export function adviseHugePages(bytes: Uint8Array): void {
  const libc = bytes.length >= 2 * HUGE_PAGE_BYTES ? native() : null;
  if (!libc?.MADV_HUGEPAGE) return;
  const address = addressOf(libc, bytes);
  const start = Math.ceil(address / HUGE_PAGE_BYTES) * HUGE_PAGE_BYTES;
  const length = Math.floor((address + bytes.length - start) / HUGE_PAGE_BYTES) * HUGE_PAGE_BYTES;
  libc.c.madvise(start, length, libc.MADV_HUGEPAGE);
}

/** Whether `bytes` lie in a mapping that `allocate` made. */
export function isAnonymous(bytes: Uint8Array): boolean {
  return anonymous.has(bytes.buffer);
}

function map(
  libc: Native,
  byteLength: number,
  backing: { fd: number; byteOffset: number; flags: number },
): Uint8Array | undefined {
  const { c, runtime, MADV_HUGEPAGE } = libc;
  if (byteLength === 0 || byteLength > runtime.maxOwnedBytes) return undefined;
  // Anonymous memory must be freed as soon as it can be, while a file's pages belong to the page cache.
  const placing = { phase: backing.byteOffset % HUGE_PAGE_BYTES, mayShare: backing.fd >= 0 };
  return runtime.own(byteLength, placing, (wanted) => {
    // Writable, because JavaScript has no read-only views and a write to a read-only page is a crash.
    const flags = MAP_PRIVATE | backing.flags | (wanted === 0 ? 0 : MAP_FIXED);
    const address = Number(c.mmap(wanted, byteLength, PROT_READ | PROT_WRITE, flags, backing.fd, backing.byteOffset));
    if (address === -1) return undefined;
    // On a file, this makes a cold page cache fill in large pieces.
    if (MADV_HUGEPAGE && byteLength >= HUGE_PAGE_BYTES) c.madvise(address, byteLength, MADV_HUGEPAGE);
    return address;
  });
}
