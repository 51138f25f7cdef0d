// Reading a leaf with strides. One whose axes are permuted, as in a transposed tensor, is fetched in boxes: a range of
// the result is read in the order of the storage, where its runs are long, and then reordered in memory.
import type { Grid, Range, Strided } from "./expression.ts";
import { gathered, gatherNeeds } from "./gather.ts";
import type { Input, Read } from "./read.ts";
import { denseStrides, gridOfAxes } from "./strides.ts";

/** Larger boxes mean fewer passes over a wide matrix. */
export const BOX_BYTES = 2 ** 24;

/** Some items of one axis with all that lies under them. */
interface Box extends Range {
  /** Where its bytes are, in the order of the storage. */
  readonly stored: Grid;
  /** Where they then are in memory, in the order of the result. */
  readonly fetched: Grid;
}

/** Boxes that no reader is filling or emptying. Each remembers whose bytes it has, in case that reader comes back. */
const boxes: { readonly bytes: Uint8Array; holds?: Box }[] = [];
/** An operation may read two permuted inputs in turn. */
const MAX_BOXES = 2;

/** The boxes that hold `range` of a permuted grid, in order. */
function boxesOf({ byteOffset, runBytes, axes }: Grid, range: Range): Box[] {
  const itemBytesOf = (axis: number): number =>
    axes.slice(axis + 1).reduce((bytes, { count }) => bytes * count, runBytes);
  const cut = axes.findIndex((_, axis) => itemBytesOf(axis) <= BOX_BYTES), itemBytes = itemBytesOf(cut);
  const { count: length, strideBytes } = axes[cut], endItem = Math.ceil(range.end / itemBytes), all: Box[] = [];
  // An item's number runs on through the axes outside the cut one.
  for (let item = Math.floor(range.start / itemBytes), count; item < endItem; item += count) {
    count = Math.min(Math.floor(BOX_BYTES / itemBytes), length - item % length, endItem - item);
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

/** Calls `visit` with each range of the source that is read for `range` of a leaf. */
export function stridedNeeds(grid: Strided, range: Range, visit: (start: number, end: number) => void): void {
  if (!grid.isBoxed) return gatherNeeds(grid, range, visit);
  for (const { stored } of boxesOf(grid, range)) gatherNeeds(stored, { start: 0, end: sizeOf(stored) }, visit);
}

/** Presents `range` of a leaf. */
export function stridedReader(grid: Strided, input: Input, range: Range): Read {
  if (!grid.isBoxed) return gathered(input, grid);
  const all = boxesOf(grid, range);
  return (target, byteOffset) => {
    for (let done = 0; done < target.length;) {
      const box = all.find(({ end }) => end > byteOffset + done)!, part = target.subarray(done, box.end - byteOffset);
      gathered(bytesOfBox(box, input, all), box.fetched)(part, byteOffset + done - box.start);
      done += part.length;
    }
  };
}

/** A view of a box's bytes, good until another box is fetched. `own` are the boxes whose memory it should take over. */
function bytesOfBox(box: Box, input: Input, own: readonly Box[]): Uint8Array {
  const known = boxes.findIndex(({ holds }) => own.includes(holds!));
  const [buffer = { bytes: new Uint8Array(BOX_BYTES) }] = boxes.splice(
    Math.max(0, known),
    Number(known >= 0 || boxes.length === MAX_BOXES),
  );
  boxes.push(buffer);
  const bytes = buffer.bytes.subarray(0, sizeOf(box.stored));
  if (buffer.holds === box) return bytes;
  buffer.holds = undefined;
  gathered(input, box.stored)(bytes, 0);
  buffer.holds = box;
  return bytes;
}
