import { roundUp } from "../src/format/shape.ts";
import {
  addressOf,
  IOVEC_BYTES,
  ioVectors,
  linuxCall,
  MAP_FIXED,
  MAP_PRIVATE,
  MREMAP_DONTUNMAP,
  MREMAP_FIXED,
  MREMAP_MAYMOVE,
  native,
  posixCall,
  PROT_READ,
  PROT_WRITE,
} from "./libc.ts";
import { isAnonymous } from "./mapping.ts";
import { type Call, HUGE_PAGE_BYTES, system } from "./runtime.ts";

/** Memory that is described to another thread. */
export interface Loan {
  readonly address: number;
  readonly byteLength: number;
  /** Whether its pages may be replaced instead of written. */
  readonly replaceable: boolean;
}

/** Whether memory and descriptors can be lent to other threads. */
export function canLend(): boolean {
  return native() !== null;
}

/**
 * Describes `bytes` to another thread. The lender keeps them reachable until it is done. `isBlank` says that nothing has
 * been written to them, or will be, but by the borrower.
 */
export function lend(bytes: Uint8Array, { isBlank }: { isBlank?: boolean } = {}): Loan {
  const replaceable = isBlank === true && canReplace(bytes);
  return { address: addressOf(native()!, bytes), byteLength: bytes.length, replaceable };
}

/** Whether `bytes` can hold a whole huge page, and lie in a mapping whose pages are ours to replace. */
export function canReplace(bytes: Uint8Array): boolean {
  return bytes.length >= HUGE_PAGE_BYTES && isAnonymous(bytes);
}

/** A view of lent memory. */
export function borrow({ address, byteLength }: Omit<Loan, "replaceable">): Uint8Array {
  return native()!.runtime.borrow(address, byteLength);
}

let pid: number | undefined;
let mayCopyFrom: boolean | undefined;
let canMovePages = true;
let advisedStage: number | undefined;
let isStageKept: boolean | undefined;

/** Whether `copyFrom` works. Only Linux has the call, and a container may forbid it. */
export function canCopyFrom(): boolean {
  if (mayCopyFrom !== undefined) return mayCopyFrom;
  const probe = new Uint8Array(new ArrayBuffer(1));
  const libc = native();
  mayCopyFrom = libc !== null && copyFrom(addressOf(libc, probe), probe);
  return mayCopyFrom;
}

/**
 * Has the kernel fill `target` from `address` in this process, and returns whether it could. If that memory has been
 * unmapped, or maps a file that has shrunk, this fails where a plain copy would crash.
 */
export function copyFrom(address: number, target: Uint8Array): boolean {
  const libc = native()!;
  const call = linuxCall(libc, "process_vm_readv");
  const { length } = target;
  if (!call || length === 0) return length === 0;
  const vectors = ioVectors(libc, addressOf(libc, target), length, address, length);
  pid ??= system().pid!;
  return Number(call(pid, vectors, 1, vectors + IOVEC_BYTES, 1, 0)) === length;
}

/**
 * Fills lent memory through `fill`, which is given a target and the offset of that in the loan. Where it can, it has `fill`
 * write to `stage` and then moves the huge pages into place with `mremap`. That spares a copy for wasm, which can write only
 * to its own memory.
 */
export function fillLoan(loan: Loan, stage: Uint8Array, fill: (target: Uint8Array, start: number) => void): void {
  const libc = native()!;
  const { address, byteLength } = loan;
  const end = address + byteLength;
  const mremap = loan.replaceable && canMovePages && linuxCall(libc, "mremap");
  if (!mremap) return fill(borrow(loan), 0);
  const base = addressOf(libc, stage);
  const pages = roundUp(base, HUGE_PAGE_BYTES);
  const memcpy = posixCall(libc, "memcpy");
  const room = roundUp(base + stage.length + 1, HUGE_PAGE_BYTES) - HUGE_PAGE_BYTES - pages;
  if (pages !== advisedStage) libc.c.madvise(pages, room, libc.MADV_HUGEPAGE!);
  advisedStage = pages;
  for (let at = address; at < end;) {
    const next = Math.min(end, at - at % HUGE_PAGE_BYTES + room);
    // An address of the loan plus `shift` is its place on the stage.
    const shift = pages - (at - at % HUGE_PAGE_BYTES);
    const first = roundUp(at, HUGE_PAGE_BYTES);
    const last = next - next % HUGE_PAGE_BYTES;
    fill(stage.subarray(at + shift - base, next + shift - base), at - address);
    if (first < last && canMovePages && movePages(mremap, first + shift, first, last - first)) {
      memcpy(at, at + shift, first - at);
      memcpy(last, last + shift, next - last);
    } else memcpy(at, at + shift, next - at);
    at = next;
  }
}

/** Returns whether it could. Either way, both ranges are still mapped. */
function movePages(mremap: Call, from: number, to: number, byteLength: number): boolean {
  const isMoved =
    Number(mremap(from, byteLength, byteLength, MREMAP_MAYMOVE | MREMAP_FIXED | MREMAP_DONTUNMAP, to)) !== -1;
  if (isMoved) isStageKept ??= isMapped(from);
  // Linux before 5.7 refuses, and any other failure may have unmapped the target first. qemu moves the pages, but then
  // takes the stage for unmapped, and would refuse to read a file into it.
  canMovePages = isMoved && isStageKept === true;
  if (!canMovePages) {
    const { c, MAP_ANONYMOUS } = native()!;
    c.mmap(isMoved ? from : to, byteLength, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED | MAP_ANONYMOUS, -1, 0);
  }
  return isMoved;
}

function isMapped(page: number): boolean {
  const libc = native()!;
  const state = new Uint8Array(new ArrayBuffer(1));
  return posixCall(libc, "mincore")(page, 1, addressOf(libc, state)) === 0;
}
