import { Cache } from "../../engine/cache.ts";
import { type ByteSource, inputOf, type Source } from "../../engine/source.ts";
import { readFrom } from "../../tensor/read.ts";
import { corrupt, LIMITS, overLimit } from "./faults.ts";

/** A range of bytes that is read only when it is needed. */
export interface Extent {
  readonly source: Source;
  readonly byteOffset: number;
  readonly byteLength: number;
}

const WINDOW_BYTES = 2 ** 16;
/** Unpacked extents are kept up to this size, and the latest one whatever its size. */
const CACHE_BYTES = 2 ** 25;

/** A part of `extent`. */
export function partOf(
  { source, byteOffset, byteLength }: Extent,
  start: number,
  length = byteLength - start,
): Extent {
  if (!(start >= 0 && length >= 0 && start + length <= byteLength)) {
    throw corrupt(`it is cut off: ${start + Math.max(0, length)} bytes are needed where there are ${byteLength}`);
  }
  return { source, byteOffset: byteOffset + start, byteLength: length };
}

/** A copy of all of `extent`. */
export function bytesOf({ source, byteOffset, byteLength }: Extent): Uint8Array {
  const bytes = new Uint8Array(byteLength);
  readFrom(inputOf(source), bytes, byteOffset);
  return bytes;
}

/** The first `length` bytes of `extent`, or all if it is shorter, with one character per byte. */
export function headOf(extent: Extent, length: number): string {
  return String.fromCharCode(...bytesOf(partOf(extent, 0, Math.min(length, extent.byteLength))));
}

/** Whether `extent` is on a server, and only what lists its tensors will be fetched. */
export function isListingOnly({ source }: Extent): boolean {
  return (source as ByteSource).isListingOnly === true;
}

/** All of `source`. */
export function extentOf(source: Source): Extent {
  return { source, byteOffset: 0, byteLength: source.byteLength };
}

/** Makes extents whose bytes must be unpacked from a file first, and keeps the latest of those bytes. */
export class Unpacker {
  readonly #cache = new Cache<unknown, Uint8Array>(CACHE_BYTES);
  readonly #file: Source;

  constructor(file: Source) {
    this.#file = file;
  }

  /** `unpack` must give `byteLength` bytes. */
  extent(byteLength: number, unpack: () => Uint8Array): Extent {
    const cache = this.#cache;
    return extentOf({
      byteLength,
      readIntoSync: (target, at) => readFrom(cache.get(unpack) ?? cache.add(unpack, byteLength, unpack), target, at),
      verify: () => (this.#file as ByteSource).verify?.(),
    });
  }
}

/** Reads small little-endian fields from an extent through a window. Reading past the end is a `Fault`. */
export class Cursor {
  readonly extent: Extent;
  position: number;
  readonly #window: Uint8Array;
  readonly #fields: DataView;
  #start = 0;
  #end = 0;

  constructor(extent: Extent, position = 0) {
    this.extent = extent;
    this.position = position;
    this.#window = new Uint8Array(Math.min(WINDOW_BYTES, extent.byteLength));
    this.#fields = new DataView(this.#window.buffer);
  }

  u8(): number {
    return this.#window[this.#advance(1)];
  }

  u16(): number {
    return this.#fields.getUint16(this.#advance(2), true);
  }

  u32(): number {
    return this.#fields.getUint32(this.#advance(4), true);
  }

  /** Rounded past 2^53, which is past the end of any file. */
  u64(): number {
    return this.u32() + this.u32() * 2 ** 32;
  }

  bigEndianF64(): number {
    return this.#fields.getFloat64(this.#advance(8));
  }

  /** The next bytes, good until the next call. */
  bytes(length: number): Uint8Array {
    if (length > this.#window.length) return bytesOf(this.skip(length));
    const start = this.#advance(length);
    return this.#window.subarray(start, start + length);
  }

  /** Passes over the next bytes without reading them. */
  skip(length: number): Extent {
    const skipped = partOf(this.extent, this.position, length);
    this.position += length;
    return skipped;
  }

  /** The bytes up to the next line feed, good until the next call. */
  line(): Uint8Array {
    const start = this.position;
    while (this.u8() !== 0x0a) {
      if (this.position - start > LIMITS.lineBytes) throw overLimit("one line of a text pickle", LIMITS.lineBytes);
    }
    const length = this.position - start;
    this.position = start;
    return this.bytes(length).subarray(0, -1);
  }

  /** Brings the next bytes into the window, and returns where they are in it. */
  #advance(length: number): number {
    const { position, extent } = this;
    if (position < this.#start || position + length > this.#end) {
      const { byteOffset } = partOf(extent, position, length),
        filled = Math.min(this.#window.length, extent.byteLength - position);
      this.#end = 0;
      readFrom(inputOf(extent.source), this.#window.subarray(0, filled), byteOffset);
      this.#start = position;
      this.#end = position + filled;
    }
    this.position += length;
    return position - this.#start;
  }
}
