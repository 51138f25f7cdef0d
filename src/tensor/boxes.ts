// A tensor whose axes are permuted, as a transposed one's are, is read in boxes: a range of the result is fetched in the
// order of the storage, where its runs are long, and then reordered in memory.
import type { Grid, Range } from "./expression.ts";
import { copyItems, gathered, gatherNeeds, levelsOf, type Walker, walkGrid } from "./gather.ts";
import { denseStrides, gridOfAxes } from "./strides.ts";
import { BOX_ADDRESSES, type Load, STAGE_BYTES, workspace } from "./workspace.ts";

/** Some items of one axis with all that lies under them. */
interface Box extends Range {
  /** Where its bytes are, in the order of the storage. */
  readonly stored: Grid;
  /** Where they then are in memory, in the order of the result. */
  readonly fetched: Grid;
}

/** Which box is at each address, the one that was used last first. An operation may read two permuted inputs in turn. */
const slots: { readonly address: number; holds?: Box }[] = BOX_ADDRESSES.map((address) => ({ address }));

/** The boxes that hold `range` of a permuted grid, in order. */
function boxesOf({ byteOffset, runBytes, axes }: Grid, range: Range): Box[] {
  const itemBytesOf = (axis: number): number =>
    axes.slice(axis + 1).reduce((bytes, { count }) => bytes * count, runBytes);
  const cut = axes.findIndex((_, axis) => itemBytesOf(axis) <= STAGE_BYTES), itemBytes = itemBytesOf(cut);
  const { count: length, strideBytes } = axes[cut], endItem = Math.ceil(range.end / itemBytes), all: Box[] = [];
  // An item's number runs on through the axes outside the cut one.
  for (let item = Math.floor(range.start / itemBytes), count; item < endItem; item += count) {
    count = Math.min(Math.floor(STAGE_BYTES / itemBytes), length - item % length, endItem - item);
    let from = byteOffset;
    for (let axis = cut, index = item; axis >= 0; index = Math.floor(index / axes[axis--].count)) {
      from += index % axes[axis].count * axes[axis].strideBytes;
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

/** Presents `range` of a permuted grid. */
export function boxed(load: Load, grid: Grid, range: Range): Load {
  const { heap } = workspace(), boxes = boxesOf(grid, range);
  const walker: Walker = {
    run: (to, from, byteLength) => heap.copyWithin(to, from, from + byteLength),
    items: copyItems,
  };

  function addressOf(box: Box): number {
    if (!boxes.includes(slots[0].holds!)) slots.reverse();
    const [slot] = slots;
    if (slot.holds === box) return slot.address;
    slot.holds = undefined;
    gathered(load, box.stored)(slot.address, 0, sizeOf(box.stored));
    slot.holds = box;
    return slot.address;
  }

  return (address, start, byteLength) => {
    for (const box of boxes) {
      const first = Math.max(start, box.start), end = Math.min(start + byteLength, box.end);
      if (first < end) {
        walkGrid(
          levelsOf(box.fetched, 0),
          addressOf(box),
          first - box.start,
          end - box.start,
          address + first - start,
          walker,
        );
      }
    }
  };
}
