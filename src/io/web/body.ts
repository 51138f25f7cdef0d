import { countGarbage } from "../../../ffi/garbage.ts";
import { UsageError } from "../../format/errors.ts";

/** Long enough to take what a socket holds, and short enough to stay in the processor's cache. */
const BUFFER_BYTES = 2 ** 19;

interface ChunkReader {
  /** `wanted` is a hint. */
  read(wanted: number): Promise<{ done: boolean; value?: unknown }>;
  cancel(): Promise<void>;
}

/** Reads into one buffer again and again, where Deno's usual reader would make a new one for each 64 KiB. */
function refilling(stream: ReadableStream<Uint8Array>): ChunkReader | undefined {
  let reader: ReadableStreamBYOBReader;
  let buffer = new ArrayBuffer(0);
  try {
    reader = stream.getReader({ mode: "byob" });
  } catch {
    // Bun's bodies are not byte streams.
    return undefined;
  }
  return {
    async read(wanted) {
      const length = Math.min(wanted, BUFFER_BYTES);
      const result = await reader.read(new Uint8Array(buffer.byteLength < length ? new ArrayBuffer(length) : buffer));
      if (result.value) buffer = result.value.buffer;
      return result;
    },
    cancel: () => reader.cancel(),
  };
}

/** Takes the bytes of a stream in pieces of the caller's choosing. */
export class Body {
  readonly #reader: ChunkReader;
  #rest: Uint8Array = new Uint8Array();

  /**
   * A BYOB reader is used only if `isFetched`, since a program's own byte stream may never tell such a reader that it
   * ended.
   */
  constructor(stream: ReadableStream<Uint8Array>, { isFetched = false } = {}) {
    this.#reader = (isFetched ? refilling(stream) : undefined) ?? stream.getReader();
  }

  /** A view of at most `most` next bytes, which is good until the next call, or `undefined` at the end. */
  async next(most: number): Promise<Uint8Array | undefined> {
    while (this.#rest.length === 0) {
      const { done, value } = await this.#reader.read(most);
      if (done) return undefined;
      if (!(value instanceof Uint8Array)) throw new UsageError("The stream must give Uint8Array chunks.");
      this.#rest = value;
      countGarbage(value.length);
    }
    const bytes = this.#rest;
    this.#rest = bytes.subarray(Math.min(most, bytes.length));
    return bytes.length > most ? bytes.subarray(0, most) : bytes;
  }

  /** Fills `target`, and returns how much of it was filled before the stream ended. */
  async read(target: Uint8Array): Promise<number> {
    let done = 0;
    while (done < target.length) {
      const bytes = await this.next(target.length - done);
      if (!bytes) break;
      target.set(bytes, done);
      done += bytes.length;
    }
    return done;
  }

  /** Reads to the end, and returns how many bytes that was. */
  async drain(): Promise<number> {
    let count = 0;
    for (;;) {
      const bytes = await this.next(Infinity);
      if (!bytes) return count;
      count += bytes.length;
    }
  }

  /** Gives up the rest. A `next` that is waiting gives `undefined`. */
  cancel(): void {
    this.#reader.cancel().catch(() => {});
  }
}
