import { createHash, type Hash } from "node:crypto";

/** The size of a SHA-256 digest. */
export const DIGEST_BYTES = 32;

/** To hash each chunk of some bytes apart, or to add them to a stream, which gives its digest at its end. */
export type HashWork = { readonly chunkBytes: number } | { readonly stream: number; readonly isEnd: boolean };

/** One thread's SHA-256. WebCrypto cannot hash a stream, and Deno's uses one core however often it is called. */
export class Hasher {
  readonly #streams = new Map<number, Hash>();

  /** Returns the digests that the work completes, end to end. */
  run(work: HashWork, bytes: Uint8Array): Uint8Array {
    if ("chunkBytes" in work) return digestChunks(bytes, work.chunkBytes);
    const hash = (this.#streams.get(work.stream) ?? createHash("sha256")).update(bytes);
    if (work.isEnd) this.#streams.delete(work.stream);
    else this.#streams.set(work.stream, hash);
    return new Uint8Array(work.isEnd ? hash.digest() : []);
  }
}

/** The digest of each chunk of `bytes`, end to end. */
export function digestChunks(bytes: Uint8Array, chunkBytes: number): Uint8Array {
  const digests = new Uint8Array(DIGEST_BYTES * Math.ceil(bytes.length / chunkBytes));
  for (let i = 0; i * chunkBytes < bytes.length; i++) {
    digests.set(
      createHash("sha256").update(bytes.subarray(i * chunkBytes, (i + 1) * chunkBytes)).digest(),
      i * DIGEST_BYTES,
    );
  }
  return digests;
}
