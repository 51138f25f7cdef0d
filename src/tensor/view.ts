// Reshaping, transposing and slicing what is computed. Of a plain leaf, a view is just another leaf.

import { alignmentOf, type Dtype } from "../format/dtype.ts";
import { byteLengthOf } from "../format/shape.ts";
import { BOX_BYTES, boxed, boxNeeds, isBoxedView } from "./boxes.ts";
import {
  type Bytes,
  bytesAt,
  type Codec,
  type Expression,
  type Leaf,
  type Literal,
  type Operation,
  type Range,
  type View,
} from "./expression.ts";
import { gathered, gatherNeeds } from "./gather.ts";
import { BLOCK_BYTES, loaderOf } from "./load.ts";
import type { Region } from "./region.ts";
import { denseStrides, sliceBytes, stridedAt } from "./strides.ts";

/** Picks elements from its input as a leaf picks them from its source. */
export const VIEW: Codec<View> = {
  slice: (node, region) => viewOf(node.inputs[0], sliceBytes(node.layout, region)),
  inputRanges: (node, range) => [spanOf(node.layout, range)],
  shareOf({ layout, inputs: [{ byteLength }] }) {
    const { runBytes = layout.byteLength, axes = [] } = layout.strided ?? {};
    return axes.reduce((span, { count, strideBytes }) => span + (count - 1) * Math.abs(strideBytes), runBytes) /
      (byteLength || 1);
  },
  readAheadBytes: ({ layout: { strided }, inputs: [input] }) =>
    strided && isBoxedView(strided) ? Math.min(BOX_BYTES, input.byteLength) : 0,
  loader({ layout: { strided, byteOffset } }, [input], { range, allocator }) {
    const { load, scratchEnd } = input;
    if (!strided) return { scratchEnd, load: (address, start, length) => load(address, byteOffset + start, length) };
    const window = allocator.scratch(BLOCK_BYTES, [input]);
    if (isBoxedView(strided)) return boxed(load, strided, { range, window, allocator });
    return gathered(load, strided, { window });
  },
};

/** Gives constant bytes. */
export const LITERAL: Codec<Literal> = {
  slice: sliceLast,
  inputRanges: ({ inputs }) => inputs.map(() => ({ start: 0, end: 0 })),
  shareOf: () => 0,
  loader: ({ bytes }) => loaderOf(bytes),
};

function spanOf({ strided, byteOffset }: Bytes<null>, range: Range): Range {
  if (!strided || range.end <= range.start) return { start: byteOffset + range.start, end: byteOffset + range.end };
  const span = { start: Infinity, end: 0 };
  const needsOfGrid = isBoxedView(strided) ? boxNeeds : gatherNeeds;
  needsOfGrid(strided, range, (start, end) => {
    span.start = Math.min(span.start, start);
    span.end = Math.max(span.end, end);
  });
  return span;
}

function viewOf<L extends Leaf>(input: Expression<L>, layout: Bytes<null>): View<L> {
  const { dtype, shape, byteLength } = layout;
  return { kind: "view", dtype, shape, byteLength, inputs: [input], layout };
}

/** For an operation that cannot pass a slice on to its inputs: it computes the units that the slice touches. */
export function sliceLast(node: Operation, region: Region): View {
  return viewOf(node, sliceBytes(bytesAt(null, 0, node), region));
}

/** The first bytes of `input` as another shape, and perhaps another dtype. */
export function reshaped<L extends Leaf>(
  input: Expression<L>,
  shape: readonly number[],
  dtype: Dtype = input.dtype,
): View<L> {
  return viewOf(input, bytesAt(null, 0, { dtype, shape, byteLength: byteLengthOf(dtype, shape) }));
}

/** Elements of `input` that lie `strides` apart, counted in elements. */
export function strided<L extends Leaf>(
  input: Expression<L>,
  shape: readonly number[],
  strides: readonly number[],
): View<L> {
  const { dtype } = input;
  const form = { dtype, shape, byteLength: byteLengthOf(dtype, shape) };
  return viewOf(input, stridedAt(null, 0, form, strides.map((stride) => stride * alignmentOf(dtype))));
}

/** `input` with its last two axes swapped. */
export function transposed<L extends Leaf>(input: Expression<L>): View<L> {
  const swap = (all: readonly number[]): number[] => [...all.slice(0, -2), all.at(-1)!, all.at(-2)!];
  return strided(input, swap(input.shape), swap(denseStrides(input.shape, 1)));
}

/** A tensor of `data`. With `stored`, it takes that one's place. */
export function literalOf<L extends Leaf>(dtype: Dtype, data: ArrayBufferView, stored?: Expression<L>): Literal<L> {
  const bytes = new Uint8Array(data.buffer.slice(data.byteOffset, data.byteOffset + data.byteLength));
  const { byteLength } = bytes;
  return {
    kind: "literal",
    dtype,
    shape: [byteLength / alignmentOf(dtype)],
    byteLength,
    inputs: stored ? [stored] : [],
    bytes,
  };
}
