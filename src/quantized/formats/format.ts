// What a packed format says of a weight, and what it is given to say it from.

import { alignmentOf, type Dtype } from "../../format/dtype.ts";
import { elementCount } from "../../format/shape.ts";
import { formatShape } from "../../format/text.ts";
import type { Part } from "../../listing/part.ts";
import { greatestCommonDivisor } from "../../tensor/block_scales.ts";
import { type Expression, sliceOf } from "../../tensor/expression.ts";
import type { Region, Span } from "../../tensor/region.ts";
import type { LayerMarker } from "../markers.ts";
import type { QuantizationSettings } from "../settings.ts";

/** The tensors of one weight, by what follows the layer in their names, as the selection has them now. */
export type Members = ReadonlyMap<string, Part>;

/** A weight that some format has claimed. */
export interface PackedWeight {
  /** The stored name of its codes. */
  readonly name: string;
  readonly codes: Part;
  readonly members: Members;
  /** Absent if there are none that may be trusted. */
  readonly settings: QuantizationSettings | undefined;
  readonly marker: LayerMarker | undefined;
  /** The shape of the bias of its layer, if that has one. */
  readonly biasShape: readonly number[] | undefined;
}

/** A weight whose layout is settled. */
export interface PackedLayout {
  /** What people call its scheme. */
  readonly scheme: string;
  /** The shape of its values. */
  readonly shape: readonly number[];
  /** Whether the unquantized model has the transpose of those values. */
  readonly isTransposedUnquantized?: boolean;
  /** Its values as F32. */
  decode(): Expression<Part>;
  /** For formats whose tensors do not follow the axes of the values: those that change if `region` of the values is taken. */
  cut?(region: Region): Map<string, Expression<Part>>;
}

/** One family of formats. */
export interface PackedFormat {
  /** Whether a weight is of this family. */
  claims(weight: PackedWeight): boolean;
  /** The tensors that such a weight may have. */
  readonly leaves: RegExp;
  /** Throws an `LayoutError`. */
  layoutOf(weight: PackedWeight): PackedLayout;
}

/** Why a weight cannot be decoded or cut. The message completes a sentence. */
export class LayoutError extends Error {}

/** Throws `reason` unless `condition` holds. */
export function checkLayout(condition: unknown, reason: string): asserts condition {
  if (!condition) throw new LayoutError(reason);
}

/** The member `leaf`, which must be there, with one of `dtypes` and with `shape` if that is given. */
export function memberOf(members: Members, leaf: string, dtypes: readonly Dtype[], shape?: readonly number[]): Part {
  const part = members.get(leaf);
  checkLayout(part, `its ${leaf} is missing`);
  const fits = dtypes.includes(part.dtype) && (!shape || String(part.shape) === String(shape));
  checkLayout(
    fits,
    `its ${leaf} is ${part.dtype} ${formatShape(part.shape)}, and should be ${dtypes.join(" or ")}${
      shape ? ` ${formatShape(shape)}` : ""
    }`,
  );
  return part;
}

/** Why a weight with a group for each column is not cut between columns. */
export const REORDERED = "its columns may belong to their groups in any order, so only its rows can be cut";

/** The dtypes of scales. */
export const FLOATS: readonly Dtype[] = ["F32", "F16", "BF16"];

/** The length of the groups, of which `groups` cover `columns`. Only one of the `stated` lengths may leave the last short. */
export function groupLength(columns: number, groups: number, stated: readonly unknown[]): number {
  const lengths = stated.filter((length): length is number =>
    Number.isSafeInteger(length) && Math.ceil(columns / (length as number)) === groups
  );
  const [length = columns / groups, other] = groups === 1 ? [columns] : new Set(lengths);
  checkLayout(
    Number.isInteger(length) && length > 0 && other === undefined,
    `nothing says how ${groups} scales share a row of ${columns}`,
  );
  return length;
}

/** The member `leaf`, with one scale for all of a weight, or one for each matrix of a stack of this `shape`. */
export function globalScaleOf(members: Members, leaf: string, shape: readonly number[]): Part {
  const part = memberOf(members, leaf, FLOATS);
  const count = elementCount(part.shape);
  checkLayout(
    count === 1 || (shape.length === 3 && count === shape[0] && count === part.shape[0]),
    "it does not have just one global scale",
  );
  return part;
}

/** Throws unless `region` is a range that parts none of the `steps` values that belong together along each axis. */
export function checkWholeSteps(region: Region, shape: readonly number[], steps: readonly number[]): void {
  region.forEach(({ start, step, count, dropped }, axis) => {
    const size = steps[axis];
    const end = start + count;
    checkLayout(
      step === 1 && !dropped && count > 0,
      "it is packed, so it can only be cut into ranges that are not empty",
    );
    checkLayout(
      start % size === 0 && (end % size === 0 || end === shape[axis]),
      `along axis ${axis}, ${size} values are coded together, and the cut falls among them. Cut between them, or dequantize it`,
    );
  });
}

/** How a tensor of a weight follows its values. */
export interface Coverage {
  /** The shape of the values. */
  readonly shape: readonly number[];
  /** How many of them along each axis share one number of the tensor. By default, none do. */
  readonly groups?: readonly number[];
  /** If those numbers are packed into the tensor's elements: along which axis, and with how many bits each. */
  readonly packing?: { readonly axis: number; readonly bits: number };
  readonly isTransposed?: boolean;
}

/** The part of a tensor that covers `region` of the values. */
export function cutBy(
  part: Expression<Part>,
  region: Region,
  { shape, groups = shape.map(() => 1), packing, isTransposed }: Coverage,
): Expression<Part> {
  const wordBits = 8 * alignmentOf(part.dtype);
  const bitsOf = (axis: number): number => axis === packing?.axis ? packing.bits : wordBits;
  const isShared = (axis: number): boolean => groups[axis] >= shape[axis];
  // Numbers of an odd width cross words, so several words lie between the places where both end.
  const perRun = (axis: number): number => wordBits / greatestCommonDivisor(wordBits, bitsOf(axis));
  checkWholeSteps(region, shape, groups.map((group, axis) => isShared(axis) ? 1 : group * perRun(axis)));
  const spans = region.map(({ start, step, count, dropped }, axis): Span => {
    const wordsOf = (values: number): number => Math.ceil(Math.ceil(values / groups[axis]) * bitsOf(axis) / wordBits);
    return { start: isShared(axis) ? 0 : wordsOf(start), step, count: wordsOf(count), dropped };
  });
  return sliceOf(part, isTransposed ? spans.toReversed() : spans);
}
