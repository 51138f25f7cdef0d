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
