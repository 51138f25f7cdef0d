// SHA-256 on one thread. WebCrypto cannot hash a stream, and Deno's uses one core however often it is called.
import type { Hash } from "node:crypto";
import { nodeProcess } from "../../ffi/runtime.ts";
import type { Range } from "../tensor/expression.ts";
import { type Input, type Read, readFrom } from "../tensor/read.ts";

/** The size of a SHA-256 digest. */
export const DIGEST_BYTES = 32;
/** Small enough to be hashed while it is still in the core's own cache. */
const STEP_BYTES = 2 ** 17;
/** A task reads from at most two weights and their scales in turn. */
const KEPT_CHUNKS = 4;

/** Some data that is cut into chunks of equal length. Only the last one may be short. */
export interface Chunking extends Range {
  readonly chunkBytes: number;
}

/** The digest of each chunk of some data, end to end. */
export interface Checksums extends Chunking {
  readonly digests: Uint8Array;
  /** Identifies this set of digests in the cache of chunks, on every thread. */
  readonly id: string;
}

/** The part of a range that lies in one chunk. */
export interface Overlap {
  readonly index: number;
  /** Where the chunk starts, and its own length. */
  readonly chunkOffset: number;
  readonly chunkLength: number;
  /** A view of the range's bytes that lie in it. */
  readonly bytes: Uint8Array;
  /** Where those start in the chunk. */
  readonly skip: number;
}

let step: Uint8Array | undefined;
/** The chunks that were last read in part, latest first. The next read usually wants the rest. */
const kept: { key: string; bytes: Uint8Array }[] = [];

/** A new hash. Loading the module takes longer than opening a model, so only those who hash pay for it. */
export function sha256(): Hash {
  return nodeProcess()!.getBuiltinModule("node:crypto").createHash("sha256");
}

/** Adds a range of `input` to `hash`. */
export function feed(hash: Hash, input: Input, { start, end }: Range): Hash {
  if (typeof input !== "function") return hash.update(input.subarray(start, end));
  step ??= new Uint8Array(STEP_BYTES);
  for (; start < end; start += STEP_BYTES) {
    const bytes = step.subarray(0, Math.min(STEP_BYTES, end - start));
    input(bytes, start);
    hash.update(bytes);
  }
  return hash;
}

/** The digest of each chunk of a range of `input`, end to end. */
export function digestChunks(input: Input, { start, end, chunkBytes }: Chunking): Uint8Array {
  const digests = new Uint8Array(DIGEST_BYTES * Math.ceil((end - start) / chunkBytes));
  for (let at = 0; start < end; start += chunkBytes) {
    digests.set(feed(sha256(), input, { start, end: Math.min(end, start + chunkBytes) }).digest(), at);
    at += DIGEST_BYTES;
  }
  return digests;
}

/** The numbers of the chunks whose `digests` are not those of `sums`. The first of them has the number `first`. */
export function damagedAmong(sums: Checksums, digests: Uint8Array, first: number): number[] {
  const damaged = new Set<number>();
  digests.forEach((byte, at) => {
    if (byte !== sums.digests[first * DIGEST_BYTES + at]) damaged.add(first + Math.floor(at / DIGEST_BYTES));
  });
  return [...damaged];
}

/** Cuts `bytes`, which lie at `byteOffset`, at the bounds of the chunks. */
export function* overlapsOf(
  bytes: Uint8Array,
  byteOffset: number,
  { start, end, chunkBytes }: Chunking,
): Generator<Overlap> {
  for (let done = 0; done < bytes.length;) {
    const index = Math.floor((byteOffset + done - start) / chunkBytes);
    const chunkOffset = start + index * chunkBytes;
    const skip = byteOffset + done - chunkOffset;
    const part = bytes.subarray(done, done + chunkBytes - skip);
    yield { index, chunkOffset, chunkLength: Math.min(chunkBytes, end - chunkOffset), bytes: part, skip };
    done += part.length;
  }
}

/** Reads `input`, and delivers only bytes that it has hashed, so that a later change to a file cannot slip in. */
export function checkedReader(input: Input, sums: Checksums, damage: (chunks: number[]) => Error): Read {
  function load(target: Uint8Array, { index, chunkOffset }: Overlap): void {
    readFrom(input, target, chunkOffset);
    if (damagedAmong(sums, sha256().update(target).digest(), index).length > 0) throw damage([index]);
  }

  function keptChunk(overlap: Overlap): Uint8Array {
    const key = `${overlap.index} ${sums.id}`;
    const known = kept.findIndex((chunk) => chunk.key === key);
    const [chunk = { bytes: new Uint8Array() }] = kept.splice(known < 0 ? KEPT_CHUNKS - 1 : known, 1);
    if (known < 0) {
      if (chunk.bytes.length < overlap.chunkLength) chunk.bytes = new Uint8Array(overlap.chunkLength);
      load(chunk.bytes.subarray(0, overlap.chunkLength), overlap);
    }
    kept.unshift({ key, bytes: chunk.bytes });
    return chunk.bytes;
  }

  return (target, byteOffset) => {
    for (const overlap of overlapsOf(target, byteOffset, sums)) {
      const { bytes, skip, chunkLength } = overlap;
      if (bytes.length === chunkLength) load(bytes, overlap);
      else readFrom(keptChunk(overlap), bytes, skip);
    }
  };
}
