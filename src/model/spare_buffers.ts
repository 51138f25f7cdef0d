/** A smaller buffer costs less to make than to keep. */
const MIN_KEPT_BYTES = 2 ** 18;

/** Buffers that one job uses again and again. New ones would each fault their pages in, and pile up as garbage. */
export class SpareBuffers {
  /** By their length, which is a power of two. */
  readonly #idle = new Map<number, Uint8Array[]>();

  /** Runs `use` with a way to take memory, which is not zeroed and is good until `use` settles. */
  async lend<T>(use: (take: (byteLength: number) => Uint8Array) => Promise<T>): Promise<T> {
    const taken: Uint8Array[] = [];
    try {
      return await use((byteLength) => {
        if (byteLength < MIN_KEPT_BYTES) return new Uint8Array(byteLength);
        const length = 2 ** Math.ceil(Math.log2(byteLength));
        const buffer = this.#idleOf(length).pop() ?? new Uint8Array(length);
        taken.push(buffer);
        return buffer.subarray(0, byteLength);
      });
    } finally {
      for (const buffer of taken) this.#idleOf(buffer.length).push(buffer);
    }
  }

  #idleOf(length: number): Uint8Array[] {
    return this.#idle.get(length) ?? this.#idle.set(length, []).get(length)!;
  }
}
