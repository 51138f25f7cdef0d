/** The part of a range that lies in one chunk. */
export interface Overlap {
  readonly index: number;
  /** A view of the range's bytes that lie in it. */
  readonly bytes: Uint8Array;
  /** Where those start in the chunk. */
  readonly skip: number;
  /** The chunk's own length. Only the last one is short. */
  readonly chunkLength: number;
}

/** Cuts `bytes`, which lie at `byteOffset` of some data, at the bounds of its chunks. */
export function* overlapsOf(
  bytes: Uint8Array,
  byteOffset: number,
  { chunkBytes, dataBytes }: { chunkBytes: number; dataBytes: number },
): Generator<Overlap> {
  for (let done = 0; done < bytes.length;) {
    const index = Math.floor((byteOffset + done) / chunkBytes), skip = (byteOffset + done) % chunkBytes;
    const part = bytes.subarray(done, done + chunkBytes - skip);
    yield { index, bytes: part, skip, chunkLength: Math.min(chunkBytes, dataBytes - index * chunkBytes) };
    done += part.length;
  }
}

/** The SHA-256 of `bytes` as they are now. The runtime works it out on a thread of its own, so several use all cores. */
export async function digestOf(bytes: Uint8Array): Promise<Uint8Array> {
  // WebCrypto refuses shared memory.
  const own = bytes.buffer instanceof ArrayBuffer ? bytes as Uint8Array<ArrayBuffer> : new Uint8Array(bytes);
  return new Uint8Array(await crypto.subtle.digest("SHA-256", own));
}
