import { allocate } from "../../../ffi/mapping.ts";
import { memoryBytes } from "../../../ffi/memory.ts";
import { claimedLength, type Header, LENGTH_BYTES, MAX_HEADER_BYTES, readHeader } from "../../format/header_reader.ts";
import { SNIFF_BYTES } from "../../format/wrong_file.ts";
import { type Host, PLAIN_HOST } from "../../model/host.ts";
import type { ByteSource, Store } from "../../model/source.ts";

/** Huge pages where there is FFI. Waiting for the network lets events run, so there is no need to pause. */
export const REMOTE_HOST: Host = { ...PLAIN_HOST, allocate, memoryBytes, pause: () => Promise.resolve() };

/** Enough for the header of SDXL, and little next to a rank's share of any model. */
export const FIRST_READ_BYTES = 2 ** 19;

/** Something whose start must be waited for. */
export interface Distant {
  /** Infinite while it is not known. */
  readonly byteLength: number;
  /** Its first bytes: fewer than `byteLength` only if it has no more. */
  start(byteLength: number): Promise<Uint8Array>;
}

/** Reads a header: in one read of `firstBytes` if it fits, and else in two. Throws a `Fault`. */
export async function fetchHeader<S>(
  file: Distant,
  store: S,
  firstBytes: number,
): Promise<ReturnType<typeof readHeader<S>>> {
  let bytes = await file.start(firstBytes), wanted = firstBytes;
  if (bytes.length >= LENGTH_BYTES) {
    const end = LENGTH_BYTES + Number(claimedLength(bytes));
    wanted = end <= Math.min(file.byteLength, LENGTH_BYTES + MAX_HEADER_BYTES) ? end : SNIFF_BYTES;
    if (wanted > bytes.length) bytes = await file.start(wanted);
  }
  const byteLength = bytes.length < wanted ? bytes.length : file.byteLength;
  return readHeader({ byteLength, start: (end) => bytes.subarray(0, end) }, store);
}

/** A file whose tensors are read only by jobs. */
export class DistantStore implements Store {
  readonly path: string | undefined;
  readonly source: ByteSource;
  /** Set by whoever opens it, since its entries refer to it. */
  header!: Header<Store>;

  constructor(path: string | undefined, source: ByteSource) {
    this.path = path;
    this.source = source;
  }

  bytesOf(): never {
    return cannotWait();
  }

  close(): void {}
}

/** For the synchronous reads that a distant source does not have. */
export function cannotWait(): never {
  throw new TypeError("A remote model cannot be read synchronously. Use read(), or save().");
}
