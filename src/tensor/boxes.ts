// A tensor whose axes are permuted, as a transposed one's are, is read in boxes: a range of the result is fetched in the
// order of the storage, where its runs are long, and then reordered in memory.
import type { Allocator, ScratchBlock } from "./allocator.ts";
import type { Grid, Range, Strided } from "./expression.ts";
import { copyItems, gathered, gatherNeeds, levelsOf, MAX_GAP_BYTES, type Walker, walkGrid } from "./gather.ts";
import { BLOCK_BYTES, type HeapLoader, type Load } from "./load.ts";
import { denseStrides, gridOfAxes } from "./strides.ts";
import { workspace } from "./workspace.ts";

/** The size of the largest box. */
export const BOX_BYTES = 2 ** 24;

/** Whether a leaf is read in boxes. Runs that are long enough to be read one by one need none, in whatever order. */
export function isBoxedLeaf({ isPermuted, runBytes }: Strided): boolean {
  return isPermuted && runBytes < MAX_GAP_BYTES;
}

/** The same for a view. Its input is computed in tiles, so going back and forth would compute a tile for every run. */
export function isBoxedView({ isPermuted, runBytes }: Strided): boolean {
  return isPermuted && runBytes < BLOCK_BYTES;
}

/** Some items of one axis with all that lies under them. */
interface Box extends Range {
  /** Where its bytes are, in the order of the storage. */
  readonly stored: Grid;
  /** Where they then are in memory, in the order of the result. */
  readonly fetched: Grid;
}

/** The boxes that hold `range` of a permuted grid, in order. */
function boxesOf({ byteOffset, runBytes, axes }: Grid, range: Range): Box[] {
  const itemBytesOf = (axis: number): number =>
    axes.slice(axis + 1).reduce((bytes, { count }) => bytes * count, runBytes);
  const cut = axes.findIndex((_, axis) => itemBytesOf(axis) <= BOX_BYTES);
  const itemBytes = itemBytesOf(cut);
  const { count: length, strideBytes } = axes[cut];
  // More items make the stored runs longer only if they are interleaved. Otherwise a box should stay in the cache.
  const isInterleaved = axes.slice(cut + 1).some((axis) => Math.abs(axis.strideBytes) >= Math.abs(strideBytes));
  const mostItems = Math.max(1, Math.floor((isInterleaved ? BOX_BYTES : BLOCK_BYTES) / itemBytes));
  const endItem = Math.ceil(range.end / itemBytes);
  const all: Box[] = [];
  // An item's number runs on through the axes outside the cut one.
  for (let item = Math.floor(range.start / itemBytes); item < endItem;) {
    const count = Math.min(mostItems, length - item % length, endItem - item);
    let from = byteOffset;
    let index = item;
    for (let axis = cut; axis >= 0; axis--) {
      from += index % axes[axis].count * axes[axis].strideBytes;
      index = Math.floor(index / axes[axis].count);
    }
    const own = [{ count, strideBytes }, ...axes.slice(cut + 1)];
    // An expanded axis has the stride 0, and is fetched once.
    const order = [...own.keys()].filter((axis) => own[axis].strideBytes !== 0)
      .sort((a, b) => Math.abs(own[b].strideBytes) - Math.abs(own[a].strideBytes));
    const strides = denseStrides(own.map((axis) => axis.count), runBytes, order);
    all.push({
      start: item * itemBytes,
      end: (item + count) * itemBytes,
      stored: gridOfAxes(from, runBytes, order.map((axis) => own[axis])),
      fetched: gridOfAxes(0, runBytes, own.map(({ count }, axis) => ({ count, strideBytes: strides[axis] }))),
    });
    item += count;
  }
  return all;
}

function sizeOf({ runBytes, axes }: Grid): number {
  return axes.reduce((bytes, { count }) => bytes * count, runBytes);
}

/** Calls `visit` with each range of the input that `boxed` reads for `range`. */
export function boxNeeds(grid: Grid, range: Range, visit: (start: number, end: number) => void): void {
  for (const { stored } of boxesOf(grid, range)) gatherNeeds(stored, { start: 0, end: sizeOf(stored) }, visit);
}

/** Loads `range` of a permuted grid of what `input` loads. */
export function boxed(
  input: Load,
  grid: Grid,
  { range, window, allocator }: { range: Range; window: ScratchBlock; allocator: Allocator },
): HeapLoader {
  const { heap } = workspace();
  const boxes = boxesOf(grid, range);
  const walker: Walker = {
    run: (to, from, byteLength) => heap.copyWithin(to, from, from + byteLength),
    items: copyItems,
  };
  const slot = allocator.keep<Box>(boxes.reduce((most, { stored }) => Math.max(most, sizeOf(stored)), 0));

  function load(address: number, start: number, byteLength: number): void {
    for (const box of boxes) {
      const first = Math.max(start, box.start);
      const end = Math.min(start + byteLength, box.end);
      if (first >= end) continue;
      if (slot.holds !== box) {
        gathered(input, box.stored, { window }).load(slot.address, 0, sizeOf(box.stored));
        slot.holds = box;
      }
      const to = address + first - start;
      walkGrid(levelsOf(box.fetched, 0), slot.address, first - box.start, end - box.start, to, walker);
    }
  }

  return { load, scratchEnd: window.scratchEnd };
}
