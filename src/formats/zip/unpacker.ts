import { Cache, shared } from "../../engine/cache.ts";
import type { ByteSource, Source } from "../../engine/source.ts";
import { readFrom } from "../../tensor/read.ts";
import { type Extent, extentOf } from "../extent.ts";
import { previewOf } from "../preview.ts";

/** The size of the cache of unpacked bytes. The most recent entry is kept even if it is larger. */
const CACHE_BYTES = 2 ** 25;

/** How to decompress or decode some bytes of a file. */
export interface UnpackMethod {
  /** The size of the unpacked bytes. */
  readonly byteLength: number;
  unpackSync(packed: Extent): Uint8Array;
  /** Used for fetched bytes if it is there. Those may be read in a browser, where `unpackSync` may not work. */
  unpackAsync?(packed: Uint8Array<ArrayBuffer>): Promise<Uint8Array>;
}

/** Makes extents that are unpacked from a file on demand, and caches the most recent results. */
export class Unpacker {
  readonly #cache = new Cache<UnpackMethod, Uint8Array>(CACHE_BYTES);
  readonly #pending = new Cache<UnpackMethod, Promise<Uint8Array>>(CACHE_BYTES);
  readonly #file: Source;

  constructor(file: Source) {
    this.#file = file;
  }

  /** The unpacked form of `packed`. Nothing is unpacked until it is read. */
  extent(packed: Extent, method: UnpackMethod): Extent {
    const { byteLength } = method;
    const preview = previewOf(packed.source);
    if (preview) {
      const unpacked = preview.derive(`${packed.byteOffset} ${packed.byteLength} ${byteLength}`, {
        byteLength,
        fetching: { maxGapBytes: 0, asyncOnly: true },
        readInto: async (target, at, signal) => readFrom(await this.#fetch(packed, method, signal), target, at),
      });
      return extentOf(unpacked.source);
    }
    const cache = this.#cache;
    return extentOf({
      byteLength,
      readIntoSync: (target, at) =>
        readFrom(cache.get(method) ?? cache.add(method, byteLength, () => method.unpackSync(packed)), target, at),
      verify: () => (this.#file as ByteSource).verify?.(),
    });
  }

  #fetch({ source, byteOffset, byteLength }: Extent, method: UnpackMethod, signal?: AbortSignal): Promise<Uint8Array> {
    return shared(this.#pending, { key: method, byteLength: method.byteLength }, async () => {
      const bytes = new Uint8Array(byteLength);
      await (source as ByteSource).readInto!(bytes, byteOffset, signal);
      return method.unpackAsync?.(bytes) ?? method.unpackSync(extentOf(bytes));
    });
  }
}
