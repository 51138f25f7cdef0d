// Presents a tensor of a checkpoint as safetensors would store it: dense, row-major and little-endian.
import { Buffer } from "node:buffer";
import { FILE_HOST } from "../../io/files/host.ts";
import { alignmentOf, FACTS } from "../../format/dtype.ts";
import { converted } from "../../tensor/cast.ts";
import { gathered } from "../../tensor/gather.ts";
import type { Read } from "../../tensor/read.ts";
import { type GridAxis, gridOfAxes } from "../../tensor/region.ts";
import { denseStrides, type StoredArray } from "./array.ts";

/** A permuted tensor is fetched in boxes of up to this size. Larger ones mean fewer passes over a wide matrix. */
const BOX_BYTES = 2 ** 25;

/** The one box of a checkpoint that is in memory. */
export interface Box {
  bytes?: Uint8Array;
  holds?: { readonly array: StoredArray; readonly start: number; readonly read: Read };
}

function axesOf({ dtype, shape, strides }: StoredArray): GridAxis[] {
  return shape.map((count, axis) => ({ count, strideBytes: strides[axis] * alignmentOf(dtype) })).filter(({ count }) =>
    count > 1
  );
}

/** Where the first element of `array` lies for its extent's `read`. */
export function startOf({ extent, offset, dtype }: StoredArray): number {
  return extent.byteOffset + offset * alignmentOf(dtype);
}

/** Whether `array` lies in the file just as safetensors would store it. */
export function isPlain(array: StoredArray): boolean {
  const { extent, dtype, bigEndian, negated, conjugated, finalDtype } = array, elementBytes = alignmentOf(dtype);
  const changed = (bigEndian && elementBytes > 1) || negated || conjugated || finalDtype !== undefined;
  return extent.inFile && !changed && gridOfAxes(0, elementBytes, axesOf(array)).axes.length === 0;
}

/** Reads whole elements of `array` in its logical order. */
export function readerOf(array: StoredArray, box: Box): Read {
  const { extent, dtype, finalDtype } = array, axes = axesOf(array);
  const inOrder = axes.every(({ strideBytes }, i) => strideBytes > (axes[i + 1]?.strideBytes ?? 0));
  const dense = inOrder
    ? gathered(extent.read, gridOfAxes(startOf(array), alignmentOf(dtype), axes))
    : permuted(array, axes, box);
  const read: Read = (target, byteOffset) => {
    dense(target, byteOffset);
    adjust(array, target);
  };
  return finalDtype ? converted(read, { from: dtype, casts: [{ to: finalDtype, saturate: false }] }) : read;
}

/** Fetches a box of the result in the order of the storage, where its runs are long, and reorders it in memory. */
function permuted(array: StoredArray, axes: readonly GridAxis[], box: Box): Read {
  const elementBytes = alignmentOf(array.dtype);
  const itemBytesOf = (axis: number): number =>
    axes.slice(axis + 1).reduce((bytes, { count }) => bytes * count, elementBytes);
  const cut = axes.findIndex((_, axis) => itemBytesOf(axis) <= BOX_BYTES), itemBytes = itemBytesOf(cut);
  const itemsPerBox = Math.floor(BOX_BYTES / itemBytes), { count: length, strideBytes } = axes[cut];

  /** `first` counts items of the cut axis, running on through the axes outside it. */
  function fetch(first: number, count: number): Read {
    let from = startOf(array);
    for (let axis = cut, index = first; axis >= 0; index = Math.floor(index / axes[axis--].count)) {
      from += index % axes[axis].count * axes[axis].strideBytes;
    }
    const boxAxes = [{ count, strideBytes }, ...axes.slice(cut + 1)];
    // An expanded axis has the stride 0, and is fetched once.
    const order = [...boxAxes.keys()].filter((axis) => boxAxes[axis].strideBytes > 0)
      .sort((a, b) => boxAxes[b].strideBytes - boxAxes[a].strideBytes);
    const strides = denseStrides(boxAxes.map((axis) => axis.count), order);
    const bytes = (box.bytes ??= FILE_HOST.allocate(BOX_BYTES)).subarray(
      0,
      order.reduce((n, axis) => n * boxAxes[axis].count, elementBytes),
    );
    gathered(array.extent.read, gridOfAxes(from, elementBytes, order.map((axis) => boxAxes[axis])))(bytes, 0);
    return gathered(
      bytes,
      gridOfAxes(
        0,
        elementBytes,
        boxAxes.map(({ count }, axis) => ({ count, strideBytes: strides[axis] * elementBytes })),
      ),
    );
  }

  return (target, byteOffset) => {
    for (let done = 0; done < target.length;) {
      const item = Math.floor((byteOffset + done) / itemBytes), first = item - item % length % itemsPerBox;
      const count = Math.min(itemsPerBox, length - first % length),
        start = first * itemBytes,
        skip = byteOffset + done - start;
      if (box.holds?.array !== array || box.holds.start !== start) {
        box.holds = undefined;
        box.holds = { array, start, read: fetch(first, count) };
      }
      const part = target.subarray(done, done + count * itemBytes - skip);
      box.holds.read(part, skip);
      done += part.length;
    }
  };
}

/** Applies the byte order and the lazy signs to whole elements, in place. */
function adjust({ dtype, bigEndian, negated, conjugated }: StoredArray, bytes: Uint8Array): void {
  const size = dtype === "C64" ? 4 : alignmentOf(dtype);
  if (bigEndian && size > 1) {
    Buffer.from(bytes.buffer, bytes.byteOffset, bytes.length)
      [size === 2 ? "swap16" : size === 4 ? "swap32" : "swap64"]();
  }
  if (conjugated) { for (let at = 7; at < bytes.length; at += 8) bytes[at] ^= 0x80; }
  if (!negated) return;
  const hasSignBit = FACTS[dtype].kind === "float" || dtype === "C64";
  for (let at = 0; at < bytes.length; at += size) {
    if (hasSignBit) bytes[at + size - 1] ^= 0x80;
    else {for (let i = at, borrow = 0; i < at + size; i++) {
        [bytes[i], borrow] = [-bytes[i] - borrow, bytes[i] + borrow > 0 ? 1 : 0];
      }}
  }
}
