// Running a kernel over units, such as rows or blocks. The units that are computed together are a tile.

import { Fault } from "../format/errors.ts";
import { byteLengthOf, roundUp } from "../format/shape.ts";
import { type Apply, castOf, type Codec, type Expression, type Leaf, type Range } from "./expression.ts";
import { Room, ROOM_PADDING_BYTES } from "./room.ts";
import { sliceLast } from "./view.ts";
import { type UnitKernel, workspace } from "./workspace.ts";

/** A tile with its inputs should stay in the processor's second cache. */
const TILE_BYTES = 2 ** 18;
/** What `leastUnits` may raise that to. */
const MAX_TILE_BYTES = 2 ** 21;

/** Decodes, quantizes or sums, by the kernel that the node names. */
export const APPLY: Codec<Apply> = {
  slice: sliceLast,
  inputRanges: (node, range) => node.feeds.map((_, i) => feedRange(node, i, unitsOf(node, range))),
  loader(node, inputs, { range }) {
    const { kernels, heap } = workspace();
    const { unitBytes, feeds, leastUnits = 1 } = node;
    const all = unitsOf(node, range);
    const bytesPerUnit = feeds.reduce((sum, { bytes, every }) => sum + (every ? 0 : bytes), unitBytes);
    const wanted = Math.max(TILE_BYTES, Math.min(MAX_TILE_BYTES, leastUnits * bytesPerUnit));
    const most = Math.max(1, Math.min(all.end - all.start, Math.floor(wanted / bytesPerUnit)));
    // The room has the result of the last tile, and then each input.
    const sizes = [most * unitBytes, ...feeds.map(({ bytes, every }) => every ? bytes : most * bytes)];
    const places = [0];
    for (const size of sizes) places.push(places.at(-1)! + roundUp(size + ROOM_PADDING_BYTES, 64));
    const room = new Room<{ tile?: Range; starts: number[] }>(places.at(-1)!);

    function compute(tile: Range, base: number, to: number): void {
      const { starts } = room.holds!;
      const addresses = feeds.map((_, i) => base + places[i + 1]);
      feeds.forEach(({ bytes, every }, i) => {
        const { start, end } = feedRange(node, i, tile);
        const full = every ? bytes : (tile.end - tile.start) * bytes;
        if (every && starts[i] === start) return;
        starts[i] = -1;
        inputs[i](addresses[i], start, end - start);
        heap.fill(0, addresses[i] + end - start, addresses[i] + full + 64);
        starts[i] = start;
      });
      if (!kernels[node.kernel](to, tile.end - tile.start, ...node.numbers, ...addresses)) return;
      throw new Fault(node.refusal!.code, node.refusal!.detail, node.refusal!.name);
    }

    /** A tile ends where an input that several units share moves on. */
    function tileFrom(start: number): Range {
      const ends = feeds.map(({ every = Infinity }) => (Math.floor(start / every) + 1) * every);
      return { start, end: Math.min(start + most, all.end, ...ends) };
    }

    return (address, byteOffset, byteLength) => {
      const base = room.enter();
      const state = room.holds ??= { starts: [] };
      const end = byteOffset + byteLength;
      try {
        for (let at = byteOffset; at < end;) {
          const unit = Math.floor(at / unitBytes);
          const isKept = state.tile && unit >= state.tile.start && unit < state.tile.end;
          const tile = isKept ? state.tile! : tileFrom(unit);
          const to = address + at - byteOffset;
          const [first, last] = [tile.start * unitBytes, tile.end * unitBytes];
          if (!isKept && first === at && last <= end) compute(tile, base, to);
          else {
            state.tile = undefined;
            if (!isKept) compute(tile, base, base);
            state.tile = tile;
            heap.copyWithin(to, base + at - first, base + Math.min(last, end) - first);
          }
          at = last;
        }
      } finally {
        room.leave();
      }
    };
  },
};

function unitsOf({ unitBytes }: Apply, { start, end }: Range): Range {
  return end > start ? { start: Math.floor(start / unitBytes), end: Math.ceil(end / unitBytes) } : { start: 0, end: 0 };
}

function feedRange({ feeds, inputs }: Apply, i: number, units: Range): Range {
  const { bytes, every = 1 } = feeds[i];
  const isWhole = every === Infinity;
  const [start, end] = isWhole
    ? [0, Math.sign(units.end)]
    : [Math.floor(units.start / every), Math.ceil(units.end / every)];
  return { start: start * bytes, end: Math.min(end * bytes, inputs[i].byteLength) };
}

/** An input with what the kernel takes of it. Without `bytes`, every unit needs all of it. */
export type Fed<L extends Leaf> = readonly [input: Expression<L>, bytes?: number, every?: number];

/** The node for a kernel. */
export function applied<L extends Leaf>(
  kernel: UnitKernel,
  inputs: readonly Fed<L>[],
  { dtype = "F32", shape, numbers = [], ...rest }:
    & Pick<Apply, "shape" | "unitBytes" | "leastUnits" | "refusal">
    & Partial<Pick<Apply, "dtype" | "numbers">>,
): Apply<L> {
  const feeds = inputs.map(([input, bytes, every]) =>
    bytes === undefined ? { bytes: input.byteLength, every: Infinity } : { bytes, every }
  );
  return {
    kind: "apply",
    dtype,
    shape,
    byteLength: byteLengthOf(dtype, shape),
    inputs: inputs.map(([input]) => input),
    kernel,
    feeds,
    numbers,
    ...rest,
  };
}

/** `input` as F32. */
export function widened<L extends Leaf>(input: Expression<L>, name?: string): Expression<L> {
  return input.dtype === "F32" ? input : castOf(input, "F32", { saturate: false, name });
}
