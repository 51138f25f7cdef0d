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
    for (const oldest of this.#byteLength + byteLength > this.#maxBytes ? this.#entries.keys() : []) {
      // Making room in bulk keeps the deleted slots of the map from being scanned for each small value.
      if (this.#byteLength + byteLength <= 0.75 * this.#maxBytes) break;
      this.delete(oldest);
    }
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
  for (let known, failed; (known = cache.get(key)) && known !== failed; failed = known) {
    try {
      return await known;
    } catch {
      // Another who was waiting may have started again meanwhile.
    }
  }
  return await cache.add(key, byteLength, fetch);
}
