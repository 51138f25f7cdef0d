import { loadLibc, type Native } from "./binding.ts";

export { linuxCall, type Native, posixCall } from "./binding.ts";

/** Constants that only Linux has. */
export const MREMAP_MAYMOVE = 1;
export const MREMAP_FIXED = 2;
export const MREMAP_DONTUNMAP = 4;
export const RWF_NOWAIT = 8;

/** Constants that Linux and macOS share. */
export const PROT_READ = 1;
export const PROT_WRITE = 2;
export const MAP_PRIVATE = 2;
export const MAP_FIXED = 0x10;

let loaded: Native | null | undefined;

/**
 * Loads libc on first use, or returns `null` where that cannot be done. No caller reads `errno`: after a failure it
 * takes the plain path, which either works or reports the cause.
 */
export function native(): Native | null {
  if (loaded === undefined) loaded = loadLibc();
  return loaded;
}

/** libc, if something has needed it before. */
export function nativeIfLoaded(): Native | null {
  return loaded ?? null;
}

/** The size of `struct iovec`: an address and a length. */
export const IOVEC_BYTES = 16;
let vectors: BigUint64Array | undefined;

/** Stores up to two `struct iovec`s, and returns their address. They are good until the next call. */
export function ioVectors(libc: Native, ...fields: number[]): number {
  vectors ??= new BigUint64Array(new ArrayBuffer(2 * IOVEC_BYTES));
  for (let i = 0; i < fields.length; i++) vectors[i] = BigInt(fields[i]);
  return addressOf(libc, vectors);
}

/** Asking the runtime costs more than a short read. */
const addresses = new WeakMap<ArrayBufferLike, number>();

/** The address of a view's first byte. The caller keeps the view alive while the address is in use. */
export function addressOf({ runtime }: Native, bytes: ArrayBufferView): number {
  const { buffer } = bytes;
  let address = addresses.get(buffer);
  if (address === undefined) {
    address = runtime.addressOf(buffer);
    addresses.set(buffer, address);
  }
  return address + bytes.byteOffset;
}
