/** The latest values that were set, up to a total size, and the very latest whatever its size. */
export class Cache<Key, Value> {
  readonly #entries = new Map<Key, { readonly value: Value; readonly byteLength: number }>();
  readonly #maxBytes: number;
  #byteLength = 0;

  constructor(maxBytes: number) {
    this.#maxBytes = maxBytes;
  }

  get(key: Key): Value | undefined {
    return this.#entries.get(key)?.value;
  }

  /** Keeps the result of `make`, which is called once there is room for it. */
  add<Made extends Value>(key: Key, byteLength: number, make: () => Made): Made {
    this.delete(key);
    if (this.#byteLength + byteLength > this.#maxBytes) this.#evictFor(byteLength);
    const value = make();
    this.#entries.set(key, { value, byteLength });
    this.#byteLength += byteLength;
    return value;
  }

  delete(key: Key): void {
    this.#byteLength -= this.#entries.get(key)?.byteLength ?? 0;
    this.#entries.delete(key);
  }

  clear(): void {
    this.#entries.clear();
    this.#byteLength = 0;
  }

  /** Frees a quarter more than is needed: a `Map` scans its deleted slots at each iteration, so evicting singly is slow. */
  #evictFor(byteLength: number): void {
    for (const oldest of this.#entries.keys()) {
      if (this.#byteLength + byteLength <= 0.75 * this.#maxBytes) return;
      this.delete(oldest);
    }
  }
}

/**
 * The result of `fetch`, which those who ask for one key share. A fetch that is under way may belong to a job that is
 * then aborted, so its failure proves nothing, and the next one to ask tries for itself.
 */
export async function shared<Key, Value>(
  cache: Cache<Key, Promise<Value>>,
  { key, byteLength }: { key: Key; byteLength: number },
  fetch: () => Promise<Value>,
): Promise<Value> {
  let failed: Promise<Value> | undefined;
  // After a failure, another caller who was waiting may already have started a new fetch.
  for (let known = cache.get(key); known && known !== failed; known = cache.get(key)) {
    try {
      return await known;
    } catch {
      failed = known;
    }
  }
  return await cache.add(key, byteLength, fetch);
}
