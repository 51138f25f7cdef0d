import {
  addressOf,
  linux,
  MAP_FIXED,
  MAP_PRIVATE,
  MREMAP_DONTUNMAP,
  MREMAP_FIXED,
  MREMAP_MAYMOVE,
  native,
  PROT_READ,
  PROT_WRITE,
} from "./libc.ts";
import { isAnonymous } from "./mapping.ts";
import { HUGE_PAGE_BYTES } from "./runtime.ts";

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
 * Describes `bytes` to another thread. The lender keeps them reachable, and away from users, until it is done.
 * `blank` says that nothing has been written to them, or will be, but by the borrower.
 */
export function lend(bytes: Uint8Array, { blank }: { blank: boolean }): Loan {
  return { address: addressOf(native()!, bytes), byteLength: bytes.length, replaceable: blank && isAnonymous(bytes) };
}

/** A view of lent memory. */
export function borrow({ address, byteLength }: Loan): Uint8Array {
  return native()!.runtime.borrow(address, byteLength);
}

let canMovePages = true;

/**
 * Fills lent memory through `fill`. Where it can, it has `fill` write to `stage` and then moves those pages into place,
 * which spares a copy for code that can only write to the stage.
 */
export function fillLoan<T>(loan: Loan, stage: Uint8Array, fill: (target: Uint8Array) => T): T {
  const libc = native()!, calls = linux(libc), { address, byteLength } = loan;
  const start = (HUGE_PAGE_BYTES - addressOf(libc, stage) % HUGE_PAGE_BYTES) % HUGE_PAGE_BYTES;
  const fits = address % HUGE_PAGE_BYTES === 0 && byteLength % HUGE_PAGE_BYTES === 0 &&
    start + byteLength <= stage.length;
  if (!calls || !canMovePages || !loan.replaceable || !fits) return fill(borrow(loan));

  const staged = stage.subarray(start, start + byteLength), from = addressOf(libc, staged);
  libc.c.madvise(from, byteLength, libc.MADV_HUGEPAGE!);
  const result = fill(staged);
  if (
    Number(calls.mremap(from, byteLength, byteLength, MREMAP_MAYMOVE | MREMAP_FIXED | MREMAP_DONTUNMAP, address)) === -1
  ) {
    // Linux before 5.7 refuses. Any other failure may have unmapped the target first.
    canMovePages = false;
    libc.c.mmap(address, byteLength, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED | libc.MAP_ANONYMOUS, -1, 0);
    borrow(loan).set(staged);
  }
  return result;
}
