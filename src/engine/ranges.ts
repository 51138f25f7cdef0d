import type { Range } from "../tensor/expression.ts";
import { MAX_GAP_BYTES } from "../tensor/gather.ts";
import { groupRanges } from "../tensor/range_groups.ts";
import { type Input, type Read, readFrom } from "../tensor/read.ts";

/** Where some ranges of a source lie in a buffer. */
export interface RangeMap {
  /** Where each starts in the source, in ascending order. */
  readonly starts: readonly number[];
  /** Where each starts in the buffer, and then where the last one ends. */
  readonly places: readonly number[];
}

/** Lays the ranges of some sources end to end in one buffer, with the short gaps between them. */
export function planStaging<S>(
  wanted: ReadonlyMap<S, Range[]>,
): { byteLength: number; maps: Map<S, RangeMap> } {
  const maps = new Map<S, RangeMap>();
  let byteLength = 0;
  for (const [source, ranges] of wanted) {
    const groups = groupRanges(ranges, MAX_GAP_BYTES);
    const places = [byteLength];
    for (const { start, end } of groups) {
      byteLength += end - start;
      places.push(byteLength);
    }
    maps.set(source, { starts: groups.map(({ start }) => start), places });
  }
  return { byteLength, maps };
}

/** Copies the ranges of `map` from `input` to their places in `buffer`. */
export function readRanges(input: Input, { starts, places }: RangeMap, buffer: Uint8Array): void {
  starts.forEach((start, i) => readFrom(input, buffer.subarray(places[i], places[i + 1]), start));
}

/** Reads a source through `bytes`, which hold some of its ranges. Any other range goes to `otherwise`. */
export function mappedReader(bytes: Input, { starts, places }: RangeMap, otherwise?: Input): Read {
  return (target, byteOffset) => {
    const i = lastAtMost(starts, byteOffset);
    const place = places[i] + byteOffset - starts[i];
    if (i >= 0 && place + target.length <= places[i + 1]) readFrom(bytes, target, place);
    else if (otherwise) readFrom(otherwise, target, byteOffset);
    else if (target.length > 0) throw new Error(`Bytes from ${byteOffset} on were read without being asked for.`);
  };
}

/** The index of the last of `ascending` that is not above `value`, or -1. */
export function lastAtMost(ascending: readonly number[], value: number): number {
  let low = -1;
  for (let high = ascending.length - 1; low < high;) {
    const middle = Math.ceil((low + high) / 2);
    if (ascending[middle] <= value) low = middle;
    else high = middle - 1;
  }
  return low;
}
