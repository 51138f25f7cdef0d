// The planner: from tensors to byte ranges of their sources, and from those to places in a destination.
import type { Dtype } from "../format/dtype.ts";
import { elementCount } from "../format/shape.ts";
import type { Conversion } from "../tensor/cast.ts";
import { type Grid, gridOf, wholeRegion } from "../tensor/region.ts";
import { currentBytes, isDetached } from "../tensor/tensor.ts";
import type { Derived, Part } from "./part.ts";
import type { ByteSource, Fetching, Stored } from "./source.ts";

/** Where one tensor's bytes come from. But for `source` it is plain data, so that it can go to another thread. */
export interface Supply<Source = ByteSource | Uint8Array> {
  readonly source: Source;
  /** The range of the source that the tensor is taken from. */
  readonly byteOffset: number;
  readonly storedBytes: number;
  /** Which bytes of that range, if not all. */
  readonly grid: Grid | undefined;
  readonly conversion: Conversion | undefined;
  /** Where the factors of the conversion's scale come from, if they are still to be fetched. */
  readonly unreadScale?: Supply;
  /** What is delivered. */
  readonly dtype: Dtype;
  readonly byteLength: number;
}

/** A range of a supply's delivered bytes, and its place in a chunk. */
export interface Piece<Source = ByteSource | Uint8Array> {
  readonly supply: Supply<Source>;
  readonly start: number;
  /** For a plain supply this may run on into its neighbours in the source. */
  byteLength: number;
  readonly at: number;
}

/** A supply and its place in a destination. */
export interface Placement {
  readonly supply: Supply;
  readonly byteOffset: number;
}

/** A range of a destination with all that goes into it: the unit of work. */
export interface Chunk {
  readonly byteOffset: number;
  byteLength: number;
  /** The bytes of its pieces, which leaves out padding. */
  dataBytes: number;
  readonly pieces: Piece[];
}

/** Bounds the bookkeeping of a chunk of very small tensors. */
const MAX_PIECES = 2048;

/** Whether a supply's bytes are delivered just as they are stored. */
export function isPlain({ grid, conversion }: Supply<unknown>): boolean {
  return !grid && !conversion;
}

/** How a supply's source must be fetched, if it must. */
export function fetchingOf({ source }: Supply): Fetching | undefined {
  return source instanceof Uint8Array ? undefined : source.fetching;
}

/** A supply of `bytes` as they are. */
export function memorySupply(dtype: Dtype, bytes: Uint8Array): Supply {
  return plainSupply(dtype, bytes, 0, bytes.length);
}

/** A supply of a range of `source` as it is. */
export function plainSupply(dtype: Dtype, source: Supply["source"], byteOffset: number, byteLength: number): Supply {
  return { source, byteOffset, storedBytes: byteLength, grid: undefined, conversion: undefined, dtype, byteLength };
}

function storedSupply({ dtype, tensor, source, store, byteOffset, byteLength }: Stored): Supply {
  // Edits leave with a buffer that is transferred, and the stored bytes are the source again.
  return tensor && !isDetached(tensor)
    ? memorySupply(dtype, currentBytes(tensor))
    : plainSupply(dtype, source ?? store.source, byteOffset, byteLength);
}

/** Resolves `part` to its source as of now. `readAll` fetches a quantization scale, the one thing needed up front. */
export function supplyOf(part: Part, readAll: (supply: Supply) => Uint8Array): Supply {
  if (!("stored" in part)) return storedSupply(part);
  const { stored, region, dtype, byteLength } = part;
  const { source, byteOffset } = storedSupply(stored);
  const grid = region && gridOf(stored.dtype, stored.shape, region);
  const run = grid?.axes.length === 0 ? grid : undefined;
  const { conversion, unreadScale } = conversionOf(part, readAll);
  return {
    source,
    byteOffset: byteOffset + (run?.byteOffset ?? 0),
    storedBytes: run?.runBytes ?? stored.byteLength,
    grid: run ? undefined : grid,
    conversion,
    unreadScale,
    dtype,
    byteLength,
  };
}

function conversionOf(
  { stored, region, scale, casts }: Derived,
  readAll: (supply: Supply) => Uint8Array,
): Pick<Supply, "conversion" | "unreadScale"> {
  if (casts.length === 0) return { conversion: undefined };
  const conversion = { name: stored.name, from: stored.dtype, casts };
  if (!scale) return { conversion };
  const supply: Supply = {
    ...storedSupply(scale.stored),
    conversion: { from: scale.stored.dtype, casts: [{ to: "F32", saturate: false }] },
    dtype: "F32",
    byteLength: 4 * elementCount(scale.shape),
  };
  const unreadScale = fetchingOf(supply)?.asyncOnly ? supply : undefined, { shape, blockShape } = scale;
  const factors = new Float32Array(unreadScale ? new ArrayBuffer(supply.byteLength) : readAll(supply).buffer);
  return {
    conversion: { ...conversion, scale: { factors, shape, blockShape, region: region ?? wholeRegion(stored.shape) } },
    unreadScale,
  };
}

/**
 * Cuts a destination at every multiple of `chunkBytes`, which must be a multiple of 8. `placements` come in ascending
 * order. Plain neighbours in both source and destination become one piece.
 */
export function* chunksOf(placements: Iterable<Placement>, chunkBytes: number): Generator<Chunk> {
  let chunk: Chunk | undefined, limit = 0;
  for (const { supply, byteOffset } of placements) {
    for (let start = 0; start < supply.byteLength;) {
      const position = byteOffset + start;
      if (!chunk || position >= limit || chunk.pieces.length >= MAX_PIECES) {
        if (chunk) yield chunk;
        chunk = { byteOffset: position, byteLength: 0, dataBytes: 0, pieces: [] };
        limit = position - position % chunkBytes + chunkBytes;
      }
      const byteLength = Math.min(supply.byteLength - start, limit - position), at = position - chunk.byteOffset;
      const last = chunk.pieces.at(-1);
      if (last && at === chunk.byteLength && continues(last, supply)) last.byteLength += byteLength;
      else chunk.pieces.push({ supply, start, byteLength, at });
      chunk.byteLength = at + byteLength;
      chunk.dataBytes += byteLength;
      start += byteLength;
    }
  }
  if (chunk) yield chunk;
}

function continues({ supply, start, byteLength }: Piece, next: Supply): boolean {
  return supply.source === next.source && supply.byteOffset + start + byteLength === next.byteOffset &&
    isPlain(supply) && isPlain(next);
}
