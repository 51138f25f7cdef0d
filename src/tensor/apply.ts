// Running a kernel over units, such as rows or blocks. The units that are computed together are a tile.

import { Fault } from "../format/errors.ts";
import { byteLengthOf } from "../format/shape.ts";
import { type Allocator, type Footprint, type KeptBlock, type ScratchBlock, scratchEndOf } from "./allocator.ts";
import { type Apply, castOf, type Codec, type Expression, type Leaf, type Range } from "./expression.ts";
import type { HeapLoader } from "./load.ts";
import { sliceLast } from "./view.ts";
import { type UnitKernel, workspace } from "./workspace.ts";

/** A tile with its inputs should stay in the processor's L2 cache. */
export const TILE_BYTES = 2 ** 18;
/** What `leastUnits` may raise that to. */
const MAX_TILE_BYTES = 2 ** 22;
/**
 * A large input that many tiles share, such as a factor of an adapter, is cached while a computation keeps less than
 * this. Further ones are loaded again for each tile, so that memory does not grow by their size.
 */
const MAX_CACHED_BYTES = 2 ** 25;

/** Where an input of the kernel is loaded. A slot notes the offset in the input of the bytes that it caches. */
type FeedBlock = ScratchBlock | KeptBlock<number>;

/** Decodes, quantizes or sums, by the kernel that the node names. */
export const APPLY: Codec<Apply> = {
  slice: sliceLast,
  inputRanges: (node, range) => node.feeds.map((_, i) => feedRange(node, i, unitsOf(node, range))),
  readAheadBytes: (node, range) => tileUnitsOf(node, range) * bytesPerUnitOf(node),
  loader(node, inputs, { range, allocator }) {
    const { kernels, kernelsOf, heap } = workspace();
    const kernel = (node.library ? kernelsOf(node.library) : kernels)[node.kernel];
    const { unitBytes, feeds } = node;
    const all = unitsOf(node, range);
    const tileUnits = tileUnitsOf(node, range);
    const { blocks, addresses, scratchEnd } = allocateFeeds(node, inputs, { tileUnits, allocator });
    const lastTile = allocator.keep<Range>(tileUnits * unitBytes);

    function computeTile(tile: Range, to: number): void {
      for (let i = 0; i < feeds.length; i++) {
        const block = blocks[i];
        const { start, end } = feedRange(node, i, tile);
        if ("holds" in block && block.holds === start) continue;
        inputs[i].load(block.address, start, end - start);
        const fullBytes = feeds[i].every ? feeds[i].bytes : (tile.end - tile.start) * feeds[i].bytes;
        heap.fill(0, block.address + end - start, block.address + fullBytes + 64);
        if ("holds" in block) block.holds = start;
      }
      if (!kernel(to, tile.end - tile.start, ...node.numbers, ...addresses)) return;
      throw new Fault(node.refusal!.code, node.refusal!.detail, node.refusal!.name);
    }

    /** A tile ends where an input that several units share moves on. */
    function tileFrom(start: number): Range {
      const ends = feeds.map(({ every = Infinity }) => (Math.floor(start / every) + 1) * every);
      return { start, end: Math.min(start + tileUnits, all.end, ...ends) };
    }

    function load(address: number, byteOffset: number, byteLength: number): void {
      const end = byteOffset + byteLength;
      for (let at = byteOffset; at < end;) {
        const unit = Math.floor(at / unitBytes);
        const kept = lastTile.holds;
        const isKept = kept && unit >= kept.start && unit < kept.end;
        const tile = isKept ? kept : tileFrom(unit);
        const to = address + at - byteOffset;
        const [first, last] = [tile.start * unitBytes, tile.end * unitBytes];
        if (!isKept && first === at && last <= end) computeTile(tile, to);
        else {
          if (!isKept) computeTile(tile, lastTile.address);
          lastTile.holds = tile;
          heap.copyWithin(to, lastTile.address + at - first, lastTile.address + Math.min(last, end) - first);
        }
        at = last;
      }
    }

    return { load, scratchEnd };
  },
};

/** A block for each input, and the addresses that the kernel takes. */
function allocateFeeds(
  { feeds, spareBytes }: Apply,
  inputs: readonly HeapLoader[],
  { tileUnits, allocator }: { tileUnits: number; allocator: Allocator },
): Footprint & { blocks: FeedBlock[]; addresses: number[] } {
  const spare = spareBytes === undefined ? [] : [allocator.scratch(spareBytes)];
  const blocks: FeedBlock[] = [];
  // Inputs are loaded in order, so a block must outlast its own input, the later ones and the kernel. The factors of
  // chained adapters come last, and so all take the same memory.
  const later: Footprint[] = [...spare];
  for (let i = feeds.length - 1; i >= 0; i--) {
    const { bytes, every } = feeds[i];
    later.push(inputs[i]);
    if (every && (bytes <= TILE_BYTES || allocator.keptBytes + bytes <= MAX_CACHED_BYTES)) {
      blocks.unshift(allocator.keep<number>(bytes));
    } else {
      const block = allocator.scratch(every ? bytes : tileUnits * bytes, later);
      blocks.unshift(block);
      later.push(block);
    }
  }
  return { blocks, addresses: [...blocks, ...spare].map(({ address }) => address), scratchEnd: scratchEndOf(later) };
}

/** The bytes that one unit takes of the result, and of the inputs that are its own. */
function bytesPerUnitOf({ feeds, unitBytes }: Apply): number {
  return feeds.reduce((sum, { bytes, every }) => sum + (every ? 0 : bytes), unitBytes);
}

function tileUnitsOf(node: Apply, range: Range): number {
  const { start, end } = unitsOf(node, range);
  const bytesPerUnit = bytesPerUnitOf(node);
  const tileBytes = Math.max(TILE_BYTES, Math.min(MAX_TILE_BYTES, (node.leastUnits ?? 1) * bytesPerUnit));
  return Math.max(1, Math.min(end - start, Math.floor(tileBytes / bytesPerUnit)));
}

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
export type KernelInput<L extends Leaf> = readonly [input: Expression<L>, bytes?: number, every?: number];

/** The node for a kernel. */
export function applied<L extends Leaf>(
  kernel: UnitKernel,
  inputs: readonly KernelInput<L>[],
  { dtype = "F32", shape, numbers = [], ...rest }:
    & Pick<Apply, "library" | "shape" | "unitBytes" | "effort" | "spareBytes" | "leastUnits" | "refusal">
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
