import { Buffer } from "node:buffer";
import { TensorfileError } from "../format/errors.ts";
import { quote, quoteSome } from "../format/text.ts";
import { settleAll } from "../model/settle.ts";
import { asByteSource, type ByteSource, type Fetching, type Store } from "../model/source.ts";
import { type Overlap, overlapsOf } from "./chunks.ts";
import { HashThreads } from "./hash_threads.ts";
import { DIGEST_BYTES, digestChunks } from "./hasher.ts";
import type { Seal } from "./seal.ts";

/** Chunks that a read takes only a part of are kept up to this size, since the next read usually wants the rest. */
const CACHE_BYTES = 2 ** 25, MIN_CACHED = 2;

const threadsByJob = new WeakMap<AbortSignal, HashThreads>();

/** The threads of the job whose signal this is. They end with it. */
function threadsOf(signal: AbortSignal): HashThreads {
  signal.throwIfAborted();
  if (threadsByJob.has(signal)) return threadsByJob.get(signal)!;
  const threads = new HashThreads();
  signal.addEventListener("abort", () => threads[Symbol.dispose]());
  threadsByJob.set(signal, threads);
  return threads;
}

function digestAt(digests: Uint8Array, index: number): Uint8Array {
  return digests.subarray(index * DIGEST_BYTES, (index + 1) * DIGEST_BYTES);
}

/** Checked copies of chunks. One model's files share it. */
export class ChunkCache {
  readonly #chunks = new Map<string, Uint8Array | Promise<Uint8Array>>();

  get(key: string): Uint8Array | Promise<Uint8Array> | undefined {
    return this.#chunks.get(key);
  }

  set(key: string, chunk: Uint8Array | Promise<Uint8Array>, chunkBytes: number): void {
    const chunks = this.#chunks.set(key, chunk);
    while (chunks.size > Math.max(MIN_CACHED, CACHE_BYTES / chunkBytes)) chunks.delete(chunks.keys().next().value!);
  }

  delete(key: string): void {
    this.#chunks.delete(key);
  }

  clear(): void {
    this.#chunks.clear();
  }
}

/** The data of a sealed file. What it delivers is what it has hashed, so a later change to the file cannot slip in. */
export class CheckedSource implements ByteSource {
  readonly byteLength: number;
  readonly fetching: Fetching;
  readonly #store: Store;
  readonly #inner: ByteSource;
  readonly #seal: Seal & { readonly dataBytes: number };
  readonly #cache: ChunkCache;
  readonly #cacheKey = crypto.randomUUID();

  constructor(store: Store, seal: Seal, cache: ChunkCache) {
    const inner = this.#inner = asByteSource(store.source);
    this.byteLength = inner.byteLength;
    this.fetching = { asyncOnly: false, ...inner.fetching, maxGapBytes: seal.chunkBytes };
    this.#store = store;
    this.#seal = { ...seal, dataBytes: inner.byteLength - store.header.dataOffset };
    this.#cache = cache;
  }

  readIntoSync(target: Uint8Array, byteOffset: number): void {
    for (const { index, bytes, skip, chunkLength } of this.#overlaps(target, byteOffset)) {
      const isWhole = bytes.length === chunkLength;
      let chunk = isWhole ? undefined : this.#cache.get(this.#cacheKey + index);
      if (!(chunk instanceof Uint8Array)) {
        chunk = isWhole ? bytes : new Uint8Array(chunkLength);
        this.#inner.readIntoSync(chunk, this.#offsetOf(index));
        if (this.damagedAmong(digestChunks(chunk, chunkLength), index).length > 0) throw this.damage([index]);
        if (!isWhole) this.#cache.set(this.#cacheKey + index, chunk, this.#seal.chunkBytes);
      }
      if (!isWhole) bytes.set(chunk.subarray(skip, skip + bytes.length));
    }
  }

  async readInto(target: Uint8Array, byteOffset: number, signal?: AbortSignal): Promise<void> {
    if (!signal) return this.readIntoSync(target, byteOffset);
    const overlaps = [...this.#overlaps(target, byteOffset)];
    const whole = overlaps.filter(({ bytes, chunkLength }) => bytes.length === chunkLength);
    // The reads start in the order of their bytes.
    await settleAll(overlaps.map(async (overlap) => {
      if (overlap.bytes.length < overlap.chunkLength) return await this.#readPart(overlap, signal);
      if (overlap !== whole[0]) return;
      const start = overlap.bytes.byteOffset - target.byteOffset;
      const end = whole.reduce((sum, { chunkLength }) => sum + chunkLength, start);
      await this.#readChecked(target.subarray(start, end), overlap.index, signal);
    }));
  }

  verify(): void {
    this.#inner.verify();
  }

  /** The chunks whose `digests` are not the sealed ones. The first of them has the number `first`. */
  damagedAmong(digests: Uint8Array, first: number): number[] {
    const damaged: number[] = [];
    for (let i = 0; i * DIGEST_BYTES < digests.length; i++) {
      if (Buffer.compare(digestAt(digests, i), digestAt(this.#seal.digests, first + i)) !== 0) {
        damaged.push(first + i);
      }
    }
    return damaged;
  }

  /** The error for chunks that fail their digests. A chunk can hold several tensors, and any of them may be the one. */
  damage(chunks: readonly number[]): TensorfileError {
    const { path, header } = this.#store, { chunkBytes } = this.#seal, sorted = chunks.toSorted((a, b) => a - b);
    const bad = new Set(chunks), names: string[] = [];
    for (const { name, byteOffset, byteLength } of header.entries.values()) {
      let index = Math.floor((byteOffset - header.dataOffset) / chunkBytes);
      while (this.#offsetOf(index) < byteOffset + byteLength && !bad.has(index)) index++;
      if (byteLength > 0 && this.#offsetOf(index) < byteOffset + byteLength) names.push(name);
    }
    return new TensorfileError(
      "integrity",
      `Cannot trust ${path === undefined ? "the data" : quote(path)}: its bytes have been changed in ` +
        `${names.length > 1 ? "one or more of the tensors" : "the tensor"} ${quoteSome(names, 20)}. ` +
        `${chunks.length} of its chunks ${chunks.length > 1 ? "fail their checksums" : "fails its checksum"}, ` +
        `from byte ${this.#offsetOf(sorted[0])} on. Download it again.`,
    );
  }

  #overlaps(bytes: Uint8Array, byteOffset: number): Iterable<Overlap> {
    return overlapsOf(bytes, byteOffset - this.#store.header.dataOffset, this.#seal);
  }

  #offsetOf(index: number): number {
    return this.#store.header.dataOffset + index * this.#seal.chunkBytes;
  }

  async #readChecked(target: Uint8Array, first: number, signal: AbortSignal): Promise<Uint8Array> {
    await this.#inner.readInto(target, this.#offsetOf(first), signal);
    const damaged = this.damagedAmong(await threadsOf(signal).chunks(target, this.#seal.chunkBytes), first);
    if (damaged.length > 0) throw this.damage(damaged);
    return target;
  }

  async #readPart({ index, bytes, skip, chunkLength }: Overlap, signal: AbortSignal): Promise<void> {
    const key = this.#cacheKey + index, known = this.#cache.get(key), { chunkBytes } = this.#seal;
    // The read that is under way may belong to a job that is then aborted, so its failure proves nothing.
    let chunk = known && await Promise.resolve(known).catch(() => undefined);
    if (!chunk) {
      const reading = this.#readChecked(new Uint8Array(chunkLength), index, signal);
      this.#cache.set(key, reading, chunkBytes);
      reading.catch(() => this.#cache.delete(key));
      this.#cache.set(key, chunk = await reading, chunkBytes);
    }
    bytes.set(chunk.subarray(skip, skip + bytes.length));
  }
}
