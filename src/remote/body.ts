/** Takes the bytes of a stream in pieces of the caller's choosing. */
export class Body {
  readonly #reader: { read(): Promise<{ done: boolean; value?: unknown }>; cancel(): Promise<void> };
  #rest: Uint8Array = new Uint8Array();

  constructor(stream: ReadableStream<Uint8Array>) {
    this.#reader = stream.getReader();
  }

  /** A view of the next bytes, at most `most` of them, or `undefined` at the end. */
  async next(most: number): Promise<Uint8Array | undefined> {
    while (this.#rest.length === 0) {
      const { done, value } = await this.#reader.read();
      if (done) return undefined;
      if (!(value instanceof Uint8Array)) throw new TypeError("The stream must give Uint8Array chunks.");
      this.#rest = value;
    }
    const bytes = this.#rest;
    this.#rest = bytes.subarray(Math.min(most, bytes.length));
    return bytes.length > most ? bytes.subarray(0, most) : bytes;
  }

  /** Fills `target`, and returns how much of it was filled before the stream ended. */
  async read(target: Uint8Array): Promise<number> {
    let done = 0;
    for (let bytes; done < target.length && (bytes = await this.next(target.length - done)); done += bytes.length) {
      target.set(bytes, done);
    }
    return done;
  }

  /** Reads to the end, and returns how many bytes that was. */
  async drain(): Promise<number> {
    let count = 0;
    for (let bytes; (bytes = await this.next(Infinity));) count += bytes.length;
    return count;
  }

  /** Gives up the rest. A `next` that is waiting gives `undefined`. */
  cancel(): void {
    this.#reader.cancel().catch(() => {});
  }
}
