import { Cache, shared } from "../../engine/cache.ts";
import type { ByteSource, Source } from "../../engine/source.ts";
import { readFrom } from "../../tensor/read.ts";
import { type Extent, extentOf } from "../extent.ts";
import { previewOf } from "../preview.ts";

/** Unpacked extents are kept up to this size, and the latest one whatever its size. */
const CACHE_BYTES = 2 ** 25;

/** How to unpack some bytes. */
export interface UnpackMethod {
  /** The size of the result, which both ways must give. */
  readonly byteLength: number;
  now(packed: Extent): Uint8Array;
  /** For bytes that had to be waited for, if `now` does not work wherever those are read. */
  later?(packed: Uint8Array<ArrayBuffer>): Promise<Uint8Array>;
}

/** Makes extents whose bytes must be unpacked from a file first, and keeps the latest of those bytes. */
export class Unpacker {
  readonly #cache = new Cache<UnpackMethod, Uint8Array>(CACHE_BYTES);
  readonly #pending = new Cache<UnpackMethod, Promise<Uint8Array>>(CACHE_BYTES);
  readonly #file: Source;

  constructor(file: Source) {
    this.#file = file;
  }

  extent(packed: Extent, how: UnpackMethod): Extent {
    const { byteLength } = how;
    const cache = this.#cache;
    const preview = previewOf(packed.source);
    return extentOf(
      preview?.derive(`${packed.byteOffset} ${packed.byteLength} ${byteLength}`, {
        byteLength,
        fetching: { maxGapBytes: 0, asyncOnly: true },
        readInto: async (target, at, signal) => readFrom(await this.#fetch(packed, how, signal), target, at),
      }).source ?? {
        byteLength,
        readIntoSync: (target, at) =>
          readFrom(cache.get(how) ?? cache.add(how, byteLength, () => how.now(packed)), target, at),
        verify: () => (this.#file as ByteSource).verify?.(),
      },
    );
  }

  #fetch({ source, byteOffset, byteLength }: Extent, how: UnpackMethod, signal?: AbortSignal): Promise<Uint8Array> {
    return shared(this.#pending, { key: how, byteLength: how.byteLength }, async () => {
      const bytes = new Uint8Array(byteLength);
      await (source as ByteSource).readInto!(bytes, byteOffset, signal);
      return how.later?.(bytes) ?? how.now(extentOf(bytes));
    });
  }
}
