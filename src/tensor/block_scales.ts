// Decoding a weight that has one scale for each rectangular block. The scales are rearranged, by views, into one for
// each group of a row, which is what the kernel takes.
import { elementCount } from "../format/shape.ts";
import { widened } from "./apply.ts";
import { scaled } from "./decoding.ts";
import { type Expression, type Leaf, type Overflow, sliceOf } from "./expression.ts";
import type { Region, Span } from "./region.ts";
import { denseStrides } from "./strides.ts";
import { reshaped, strided } from "./view.ts";

/** How a scale tensor divides its weight. Both shapes have one member for each axis of the whole weight. */
export interface Blocks {
  /** How many blocks there are. */
  readonly shape: readonly number[];
  /** How many elements each has. The last one may be short. */
  readonly blockShape: readonly number[];
}

/** With a single scale the shape does not matter, so the codes are taken as rows of this length. */
const FLAT_COLUMNS = 4096;

/** The F32 product of `codes` and the scales of their blocks. `codes` are `region` of the weight that `blocks` divide. */
export function scaledByBlocks<L extends Leaf>(
  codes: Expression<L>,
  { scales, blocks, region, overflow }: { scales: Expression<L>; blocks: Blocks; region: Region; overflow: Overflow },
): Expression<L> {
  const factors = widened(scales, overflow.name);
  const count = elementCount(codes.shape);
  if (count === 0 || elementCount(blocks.shape) === 1) {
    const repeated = strided(factors, [Math.ceil(count / FLAT_COLUMNS)], [0]);
    return scaled(widened(codes), { scales: repeated, group: FLAT_COLUMNS, columns: FLAT_COLUMNS, overflow });
  }
  const columns = region.at(-1)!;
  const { group, groupsPerBlock, groups } = groupsOfRow(columns, blocks);
  const all = repeatedAlongAxes(factors, blocks.shape, blocks.blockShape.with(-1, groupsPerBlock));
  const taken = sliceOf(all, region.with(-1, groups));
  return scaled(widened(codes), { scales: taken, group, columns: columns.count, overflow });
}

/** Cuts a row into the longest groups that each lie within one block. `groups` are those that `columns` take. */
function groupsOfRow(columns: Span, blocks: Blocks): { group: number; groupsPerBlock: number; groups: Span } {
  const { start, step, count } = columns;
  if (blocks.shape.at(-1) === 1) {
    return { group: count, groupsPerBlock: 1, groups: { start: 0, step: 1, count: 1, dropped: false } };
  }
  const blockColumns = blocks.blockShape.at(-1)!;
  const group = step === 1 ? greatestCommonDivisor(blockColumns, start) : 1;
  const groups = { start: start / group, step, count: Math.ceil(count / group), dropped: false };
  return { group, groupsPerBlock: blockColumns / group, groups };
}

/** `input`, taken as `shape`, with each element repeated along each axis as often as `repeats` says. */
function repeatedAlongAxes<L extends Leaf>(
  input: Expression<L>,
  shape: readonly number[],
  repeats: readonly number[],
): Expression<L> {
  const expanded = strided(
    input,
    shape.flatMap((length, axis) => [length, repeats[axis]]),
    denseStrides(shape, 1).flatMap((stride) => [stride, 0]),
  );
  return reshaped(expanded, shape.map((length, axis) => length * repeats[axis]));
}

/** Of two whole numbers. */
export function greatestCommonDivisor(a: number, b: number): number {
  return b === 0 ? a : greatestCommonDivisor(b, a % b);
}
