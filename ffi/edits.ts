// A write to a private mapping replaces the file's page by a copy. Linux 6.7 and later can list such copies.
import { addressOf, linuxCall, native } from "./libc.ts";
import { isAllowed, nodeProcess, PAGE_MULTIPLE } from "./runtime.ts";

const PAGEMAP = "/proc/self/pagemap";
const PAGEMAP_SCAN = 0xc0606610;
const PAGE_IS_FILE = 4;
const PAGE_IS_PRESENT = 8;
const PAGE_IS_SWAPPED = 16;
/** The sizes of `struct pm_scan_arg` and `struct page_region`, in words of 64 bits. */
const ARGUMENT_WORDS = 12;
const REGION_WORDS = 3;

let canScan: boolean | undefined;
/** The kernel writes to it, so it must not be collected meanwhile. */
let words: BigUint64Array | undefined;

/** Whether `bytes`, which lie in a mapping of a file, are known never to have been written to. */
export function isUnedited(bytes: Uint8Array): boolean {
  // A self-test: anonymous memory must be reported as a copy. Under an emulator, the kernel sees other addresses than we do.
  canScan ??= isAllowed({ name: "read", path: PAGEMAP }) &&
    countCopies(new Uint8Array(new ArrayBuffer(1)).fill(1)) === 1;
  return canScan && countCopies(bytes) === 0;
}

/** Stops counting at 1. Gives -1 if the system does not tell. */
function countCopies(bytes: Uint8Array): number {
  const libc = native()!;
  const ioctl = linuxCall(libc, "ioctl");
  const fs = nodeProcess()!.getBuiltinModule("node:fs");
  words ??= new BigUint64Array(new ArrayBuffer(8 * (ARGUMENT_WORDS + REGION_WORDS)));
  const argument = addressOf(libc, words);
  const address = addressOf(libc, bytes);
  const fields = {
    size: 8 * ARGUMENT_WORDS,
    flags: 0,
    start: address - address % PAGE_MULTIPLE,
    end: address + bytes.length,
    walkEnd: 0,
    regions: argument + 8 * ARGUMENT_WORDS,
    maxRegions: 1,
    maxPages: 1,
    inverted: PAGE_IS_FILE,
    allOf: PAGE_IS_FILE,
    anyOf: PAGE_IS_PRESENT | PAGE_IS_SWAPPED,
    reported: PAGE_IS_PRESENT,
  };
  words.set(Object.values(fields).map(BigInt));
  if (!ioctl) return -1;
  let fd;
  try {
    fd = fs.openSync(PAGEMAP, "r");
    return Number(ioctl(fd, PAGEMAP_SCAN, argument));
  } catch {
    // There is no such file, or Deno lets only a program with all permissions look there.
    return -1;
  } finally {
    if (fd !== undefined) fs.closeSync(fd);
  }
}
