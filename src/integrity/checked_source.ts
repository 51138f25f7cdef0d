import { type Cache, shared } from "../engine/cache.ts";
import {
  checkedReader,
  type Checksums,
  type Chunking,
  damagedAmong,
  type Overlap,
  overlapsOf,
} from "../engine/digests.ts";
import { settleAll } from "../engine/limiter.ts";
import { pool } from "../engine/pool.ts";
import { type ByteSource, fetchingOf, inputOf } from "../engine/source.ts";
import { wholePiece } from "../engine/task.ts";
import { handleOf } from "../engine/work_item.ts";
import { explain, Fault, type TensorfileError } from "../format/errors.ts";
import { quoteSome } from "../format/text.ts";
import { cannotWait } from "../io/web/distant.ts";
import type { Listing } from "../listing/listing.ts";
import { rawBytesAt } from "../tensor/expression.ts";
import { readFrom } from "../tensor/read.ts";
import type { Seal } from "./seal.ts";

/** Fetched chunks that a read takes only a part of are kept up to this size, since the next read usually wants the rest. */
export const CACHE_BYTES = 2 ** 25;
/** A chunk at the bound between two tasks is hashed by both, so a task should span several. */
const CHUNKS_PER_TASK = 8;

/** Checked copies of fetched chunks. One model's files share it. */
export type ChunkCache = Cache<string, Promise<Uint8Array>>;

/** Gives the digest of each chunk of `bytes`, end to end. */
export type ChunkHasher = (bytes: Uint8Array, chunkBytes: number) => Promise<Uint8Array>;

/** What the data of a sealed file must hash to. */
export function checksumsOf({ source, dataOffset }: Listing, { chunkBytes, digests }: Seal): Checksums {
  // In shared memory, the digests need not be copied for each task. Most pages have no such memory.
  const copy = new Uint8Array(new (globalThis.SharedArrayBuffer ?? ArrayBuffer)(digests.length));
  copy.set(digests);
  return { start: dataOffset, end: source.byteLength, chunkBytes, digests: copy, id: crypto.randomUUID() };
}

/** The digest of each chunk of `bytes`, from the pool. Only for use within a job. */
export function digestOnPool(bytes: Uint8Array, chunkBytes: number): Promise<Uint8Array> {
  return pool.run({ task: { kind: "digest", pieces: [wholePiece(rawBytesAt(bytes, 0, bytes.length))], chunkBytes } });
}

/** The error for chunks that fail their digests. A chunk can hold several tensors, and any of them may be the one. */
export function damageOf(
  { path, entries }: Listing,
  { start, chunkBytes }: Chunking,
  chunks: readonly number[],
): TensorfileError {
  const bad = new Set(chunks);
  const names: string[] = [];
  const offsetOf = (index: number): number => start + index * chunkBytes;
  for (const { name, byteOffset, byteLength } of entries.values()) {
    let index = Math.floor((byteOffset - start) / chunkBytes);
    while (offsetOf(index) < byteOffset + byteLength && !bad.has(index)) index++;
    if (byteLength > 0 && offsetOf(index) < byteOffset + byteLength) names.push(name);
  }
  const detail = "its bytes have been changed in " +
    `${names.length > 1 ? "one or more of the tensors" : "the tensor"} ${quoteSome(names, 20)}. ` +
    `${chunks.length} of its chunks ${chunks.length > 1 ? "fail their checksums" : "fails its checksum"}, ` +
    `from byte ${offsetOf(chunks.reduce((a, b) => Math.min(a, b)))} on. Download it again.`;
  return explain(
    "trust",
    new Fault("integrity", detail, names.length === 1 ? names[0] : undefined),
    path ?? { label: "the data" },
  );
}

/** The data of a sealed file, which is checked by whichever thread reads it. With `digest`, every read is awaited. */
export function checkedSource(
  listing: Listing,
  seal: Seal,
  { cache, digest }: { cache: ChunkCache; digest?: ChunkHasher },
): ByteSource {
  const { source: inner } = listing;
  const sums = checksumsOf(listing, seal);
  const { chunkBytes } = sums;
  const fetching = fetchingOf(inner) ?? (digest && { asyncOnly: true });
  const damage = (chunks: readonly number[]): Error => damageOf(listing, sums, chunks);
  const checked: ByteSource = {
    byteLength: inner.byteLength,
    chunkHint: CHUNKS_PER_TASK * chunkBytes,
    readIntoSync: digest ? cannotWait : checkedReader(inputOf(inner), sums, damage),
    verify: () => (inner as ByteSource).verify?.(),
    share() {
      const share = inner instanceof Uint8Array ? { handle: handleOf(inner) } : inner.share?.();
      return share?.handle && { ...share, handle: { checked: share.handle, sums } };
    },
  };
  if (!fetching) return checked;

  /** It hashes the library's own memory, which no user can see before the job has ended well. */
  async function fetchChunks(
    target: Uint8Array,
    { index, chunkOffset }: Overlap,
    signal?: AbortSignal,
  ): Promise<Uint8Array> {
    if (inner instanceof Uint8Array || !inner.readInto) readFrom(inputOf(inner), target, chunkOffset);
    else await inner.readInto(target, chunkOffset, signal);
    const damaged = damagedAmong(sums, await (digest ?? digestOnPool)(target, chunkBytes), index);
    if (damaged.length > 0) throw damage(damaged);
    return target;
  }

  async function fetchPart(overlap: Overlap, signal?: AbortSignal): Promise<void> {
    const { index, bytes, skip, chunkLength } = overlap;
    const entry = { key: `${index} ${sums.id}`, byteLength: Math.min(chunkLength, CACHE_BYTES / 4) };
    const chunk = await shared(cache, entry, () => fetchChunks(new Uint8Array(chunkLength), overlap, signal));
    readFrom(chunk, bytes, skip);
  }

  return {
    ...checked,
    chunkHint: undefined,
    isHashed: !digest,
    fetching: { ...fetching, maxGapBytes: chunkBytes },
    readInto(target, byteOffset, signal) {
      const overlaps = [...overlapsOf(target, byteOffset, sums)];
      const whole = overlaps.filter(({ bytes, chunkLength }) => bytes.length === chunkLength);
      // The reads start in the order of their bytes.
      return settleAll(overlaps.map((overlap) => {
        if (overlap.bytes.length < overlap.chunkLength) return fetchPart(overlap, signal);
        if (overlap !== whole[0]) return undefined;
        const start = overlap.chunkOffset - byteOffset;
        const end = whole.reduce((sum, { chunkLength }) => sum + chunkLength, start);
        return fetchChunks(target.subarray(start, end), overlap, signal);
      }));
    },
  };
}
