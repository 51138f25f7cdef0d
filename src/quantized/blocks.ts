// Which elements of a weight each element of its scale covers.
import { elementCount } from "../format/shape.ts";
import type { Blocks } from "../tensor/block_scales.ts";

/**
 * Infers the blocks from the shapes of a weight and its scale, and from the block shapes that a configuration has
 * `stated`. Returns the reason as a string if none fits, or if several do.
 */
export function blocksOf(
  weight: readonly number[],
  scale: readonly number[],
  stated: readonly (readonly number[])[] = [],
): Blocks | string {
  if (elementCount(scale) === 1) return { shape: weight.map(() => 1), blockShape: weight };
  // A scale with fewer axes has one factor per output channel, or per expert.
  const rank = weight.length;
  const shape = weight.map((_, axis) => scale[axis] ?? 1);
  if (scale.length > rank || (scale.length < rank && scale.some((count, axis) => count !== weight[axis]))) {
    return "their axes do not match";
  }
  const choicesFor = (given?: readonly number[]): number[][] =>
    shape.map((blocks, axis) => blockLengths(weight[axis], blocks, given?.at(axis - rank)));
  const fitting = stated.map(choicesFor).filter((choices) => choices.every((lengths) => lengths.length > 0));
  const all = stated.length === 0 ? [choicesFor()] : fitting;
  const choices = shape.map((_, axis) => [...new Set(all.flatMap((choices) => choices[axis]))]);
  if (stated.length > 0 && fitting.length === 0) return `the stated blocks of ${stated[0].join(" by ")} do not fit`;

  // Where an axis allows several block lengths, assume square blocks and take the length of an unambiguous axis.
  const unambiguous = choices.filter((lengths, axis) => lengths.length === 1 && shape[axis] > 1).flat();
  const blockShape = choices.map((lengths) =>
    lengths.length === 1 ? lengths[0] : lengths.find((length) => unambiguous.includes(length))
  );
  const open = choices[blockShape.indexOf(undefined)];
  if (!open) return { shape, blockShape: blockShape as number[] };
  return `${open.length === 0 ? "no block size fits" : `blocks of ${open.join(" or ")} would both fit`}. ` +
    "Put its config.json beside it, or give the block shape";
}

/** Whether two ways to divide a weight of one shape give each element the same factor. */
export function isSameCover(left: Blocks, right: Blocks): boolean {
  return left.shape.every((blocks, axis) => blocks <= 1 || left.blockShape[axis] === right.blockShape[axis]);
}

/**
 * The likely block lengths that divide `length` into `blocks`: the exact quotient, or a power of two with a short last
 * block.
 */
function blockLengths(length: number, blocks: number, given: number | undefined): number[] {
  if (blocks === 1) return [length];
  if (blocks === length) return [1];
  const candidates = given === undefined ? [length / blocks, 2 ** Math.ceil(Math.log2(length / blocks))] : [given];
  return [...new Set(candidates)].filter((block) => Number.isInteger(block) && Math.ceil(length / block) === blocks);
}
