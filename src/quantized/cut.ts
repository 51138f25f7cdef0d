// Cutting a quantized weight together with its companions.
import { elementCount } from "../format/shape.ts";
import type { Stored } from "../listing/part.ts";
import type { Blocks } from "../tensor/block_scales.ts";
import { type Region, shapeOf, type Span } from "../tensor/region.ts";
import { blocksOf, isSameCover } from "./blocks.ts";
import type { Weight } from "./grouping.ts";
import { type QuantizationContext, refusal, schemeOf } from "./scheme.ts";

/** The region that a selection takes of a weight's codes, and how it came about. */
export interface Cut {
  readonly region: Region;
  /** The regions before `slices` was applied, and after that but before `split`. */
  readonly unsliced: Region;
  readonly unsplit: Region;
  readonly worldSize: number;
}

function isSameSpan(left: Span, right: Span): boolean {
  return left.count === right.count && left.dropped === right.dropped &&
    (left.count === 0 || (left.start === right.start && left.step === right.step));
}

/** Whether two regions of one tensor are the same. */
export function isSameRegion(left: Region, right: Region): boolean {
  return left.every((span, axis) => isSameSpan(span, right[axis]));
}

/**
 * The region to take of each companion so that it matches `cut`. Companions that are not listed stay whole. Throws a
 * `Fault`.
 */
export function followCut(weight: Weight<Stored>, cut: Cut, context: QuantizationContext): Map<Stored, Region> {
  const { codes, companions } = weight;
  const { region } = cut;
  const scheme = schemeOf(weight, context);
  const refuse = (reason: string): Error => refusal(codes, "cut", reason);
  if (typeof scheme === "string") throw refuse(scheme);
  const { scale, packedAxis = Infinity, undecodable } = scheme;
  if (!scale || elementCount(scale.stored.shape) === 1) return new Map();

  // Along a packed axis, indices count words and not values, so slices are refused. An even split is allowed if only
  // the last axis is packed, since equal shares of the words are equal shares of the values.
  const cutsPackedAxis = (axis: number): boolean =>
    !isSameSpan(cut.unsliced[axis], cut.unsplit[axis]) ||
    (!isSameSpan(cut.unsplit[axis], region[axis]) &&
      (packedAxis < region.length - 1 || cut.unsplit[axis].count % cut.worldSize !== 0));
  const moved = region.findIndex((_, axis) => axis >= packedAxis && cutsPackedAxis(axis));
  if (moved >= 0) throw refuse(`its values are packed along axis ${moved}`);
  if (packedAxis < Infinity && region.some(({ dropped }) => dropped)) {
    throw refuse("it is packed, so it must keep its axes");
  }

  const advice = undecodable ? "" : ", or dequantize it";
  const blocks = region.map((span, axis) => {
    const covered = blocksUnder(span, {
      length: codes.shape[axis],
      blocks: scale.shape[axis],
      block: scale.blockShape[axis],
    });
    if (covered) return covered;
    throw refuse(
      `along axis ${axis}, blocks of ${
        scale.blockShape[axis]
      } share a scale, and the cut falls inside one. Cut between blocks${advice}`,
    );
  });
  const scaleRegion = blocks.slice(0, scale.stored.shape.length);
  const kept = (_: number, axis: number): boolean => !region[axis].dropped;
  const actualBlocks: Blocks = {
    shape: blocks.map(({ count }) => count).filter(kept),
    blockShape: scale.blockShape.filter(kept),
  };
  // Whoever reads the result must infer its blocks from the new shapes.
  const inferredBlocks = packedAxis === Infinity && blocksOf(shapeOf(region), shapeOf(scaleRegion));
  if (typeof inferredBlocks === "object" && !isSameCover(actualBlocks, inferredBlocks)) {
    throw refuse(`the shapes of the part would suggest other blocks than its own. Cut it elsewhere${advice}`);
  }
  const followers = companions.filter(({ tensor, role }) =>
    (role === "scale" || role === "term") && elementCount(tensor.shape) !== 1
  );
  return new Map(followers.map(({ tensor }) => [tensor, scaleRegion]));
}

/** The blocks that hold the indices of `span`, or `undefined` if those are not whole blocks in their order. */
function blocksUnder(
  span: Span,
  { length, blocks, block }: { length: number; blocks: number; block: number },
): Span | undefined {
  const { start, step, count, dropped } = span;
  const end = start + count;
  if (blocks === 1) return { start: 0, step: 1, count: 1, dropped };
  if (block === 1 || count === 0) return span;
  if (step !== 1 || start % block !== 0 || (end % block !== 0 && end !== length)) return undefined;
  return { start: start / block, step, count: Math.ceil(count / block), dropped };
}
