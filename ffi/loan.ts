import { addressOf, native } from "./libc.ts";

/** Memory that is described to another thread. */
export interface Loan {
  readonly address: number;
  readonly byteLength: number;
}

/** Whether memory and descriptors can be lent to other threads. */
export function canLend(): boolean {
  return native() !== null;
}

/** Describes `bytes` to another thread. The lender keeps them reachable, and away from users, until it is done. */
export function lend(bytes: Uint8Array): Loan {
  return { address: addressOf(native()!, bytes), byteLength: bytes.length };
}

/** A view of lent memory. */
export function borrow({ address, byteLength }: Loan): Uint8Array {
  return native()!.runtime.borrow(address, byteLength);
}
