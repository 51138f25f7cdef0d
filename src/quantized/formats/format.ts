// What a packed format says of a weight, and what it is given to say it from.

import type { Dtype } from "../../format/dtype.ts";
import { formatShape } from "../../format/text.ts";
import type { Part } from "../../listing/part.ts";
import { type Expression, sliceOf } from "../../tensor/expression.ts";
import type { Region, Span } from "../../tensor/region.ts";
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
}

/** A weight whose layout is settled. */
export interface PackedLayout {
  /** What people call its scheme. */
  readonly scheme: string;
  /** The shape of its values. */
  readonly shape: readonly number[];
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

/** `region` of the values in a tensor that has one element for `steps` of them along each axis. It may be stored transposed. */
export function cutBy(
  part: Expression<Part>,
  region: Region,
  { shape, steps, isTransposed }: { shape: readonly number[]; steps: readonly number[]; isTransposed?: boolean },
): Expression<Part> {
  const spans = region.map(({ start, step, count, dropped }, axis): Span => {
    const size = steps[axis];
    const end = start + count;
    checkLayout(
      step === 1 && !dropped && count > 0,
      "it is packed, so it can only be cut into ranges that are not empty",
    );
    if (size >= shape[axis]) return { start: 0, step, count: 1, dropped };
    checkLayout(
      start % size === 0 && (end % size === 0 || end === shape[axis]),
      `along axis ${axis}, ${size} values share a word or a scale, and the cut falls among them. Cut between them, or dequantize it`,
    );
    return { start: start / size, step, count: Math.ceil(count / size), dropped };
  });
  return sliceOf(part, isTransposed ? spans.toReversed() : spans);
}
