import { type ByteSource, inputOf, type Source } from "../engine/source.ts";
import { latin1TextOf } from "../format/latin1.ts";
import { readFrom } from "../tensor/read.ts";
import { corrupt, LIMITS, overLimit } from "./faults.ts";
import { NotFetched, previewOf } from "./preview.ts";

/** A range of bytes that is read only when it is needed. */
export interface Extent {
  readonly source: Source;
  readonly byteOffset: number;
  readonly byteLength: number;
}

const WINDOW_BYTES = 2 ** 16;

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
  return latin1TextOf(bytesOf(startOf(extent, length)));
}

/** Whether `extent` is on a server, and only what lists its tensors will be fetched. */
export function isListingOnly({ source }: Extent): boolean {
  return (source as ByteSource).isListingOnly === true;
}

/** All of `source`. */
export function extentOf(source: Source): Extent {
  return { source, byteOffset: 0, byteLength: source.byteLength };
}

/**
 * Announces the parts of `file` that a reader will need. For a remote file or a blob, the missing ones are fetched
 * together, by throwing `NotFetched`. For any other file, `parts` is not called.
 */
export function prefetch(file: Extent, parts: () => Iterable<Extent>): void {
  if (!previewOf(file.source)) return;
  const ranges = Array.from(
    parts(),
    ({ source, byteOffset: start, byteLength }) => ({ preview: previewOf(source)!, start, end: start + byteLength }),
  );
  const missing = Map.groupBy(ranges.filter((range) => !range.preview.has(range)), ({ preview }) => preview);
  if (missing.size === 0) return;
  throw new NotFetched(async () => {
    for (const [preview, some] of missing) await preview.fetch(some);
  });
}

/** The first `length` bytes of `extent`, or all if it is shorter. The default is what a `Cursor` reads at once. */
export function startOf(extent: Extent, length = WINDOW_BYTES): Extent {
  return partOf(extent, 0, Math.min(length, extent.byteLength));
}

/** Reads small little-endian fields from an extent through a window. Reading past the end is a `Fault`. */
export class Cursor {
  readonly extent: Extent;
  position: number;
  readonly #window: Uint8Array;
  readonly #fields: DataView;
  #start = 0;
  #end = 0;

  constructor(extent: Extent, position = 0, windowBytes = WINDOW_BYTES) {
    this.extent = extent;
    this.position = position;
    this.#window = new Uint8Array(Math.min(windowBytes, extent.byteLength));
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

  /** A value above 2^53 is rounded, which is harmless for a size or an offset, since no file is that large. */
  u64(): number {
    return this.u32() + this.u32() * 2 ** 32;
  }

  bigEndianF64(): number {
    return this.#fields.getFloat64(this.#advance(8));
  }

  /** The next bytes. They may be a view of the window, which is valid only until the next call. */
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

  /** The bytes up to the next line feed, which are valid only until the next call. */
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
      const { byteOffset } = partOf(extent, position, length);
      const filled = Math.min(this.#window.length, extent.byteLength - position);
      this.#end = 0;
      readFrom(inputOf(extent.source), this.#window.subarray(0, filled), byteOffset);
      this.#start = position;
      this.#end = position + filled;
    }
    this.position += length;
    return position - this.#start;
  }
}
