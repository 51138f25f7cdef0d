// The changes that an adapter makes to one tensor of its base, independent of the adapter's file format.

import { EMBEDDINGS_NAME, HEAD_NAME } from "../../architectures/conventions.ts";
import { isWideFloat } from "../../format/dtype.ts";
import { Fault } from "../../format/errors.ts";
import { elementCount } from "../../format/shape.ts";
import { formatShape, quote } from "../../format/text.ts";
import type { Unresolved } from "../../listing/part.ts";
import { widened } from "../../tensor/apply.ts";
import { concatOf, sliceOf } from "../../tensor/expression.ts";
import { regionOfSpecs } from "../../tensor/region.ts";
import { weightedSum, withProduct, withRowLengths } from "../../tensor/sums.ts";
import { transposed } from "../../tensor/view.ts";

/** LoRA's update of a weight: `scale * up * down`. */
export interface LowRankProduct {
  readonly up: Unresolved;
  readonly down: Unresolved;
  readonly scale: number;
  /** Whether the base stores the transpose, as embeddings and GPT-2's layers do. */
  readonly isTransposed?: boolean;
  /** DoRA's magnitude vector: the norm that each row is rescaled to. */
  readonly lengths?: Unresolved;
}

/** One change. `from` names the adapter's tensor, and `target` the base's. */
export type AdapterChange =
  & { readonly from: string; readonly target: string }
  & (
    | { readonly product: LowRankProduct }
    | { readonly addend: Unresolved; readonly scale: number }
    | { readonly replacement: Unresolved }
    | { readonly rows: Unresolved; readonly indices: readonly number[] }
  );

/** A change that adds a low-rank product. */
export type ProductChange = AdapterChange & { readonly product: LowRankProduct };

/** The fault for a tensor of an adapter. `detail` completes a sentence about it. */
export function adapterFault(name: string, detail: string): Fault {
  return new Fault("unsupported-job", `its tensor ${quote(name)} ${detail}.`, name);
}

/**
 * Applies `change` to `base`, scaled by `strength`. The result is F32 unless the tensor is replaced. Throws a `Fault`
 * if the shapes or dtypes do not fit.
 */
export function applyChange(base: Unresolved, change: AdapterChange, strength: number): Unresolved {
  if ("replacement" in change) {
    const { target, replacement } = change;
    const isSame = String(replacement.shape) === String(base.shape);
    // An adapter with new tokens has more rows in its embeddings and its head.
    const isResized = (HEAD_NAME.test(target.replace(/bias$/, "weight")) || EMBEDDINGS_NAME.test(target)) &&
      String(replacement.shape.slice(1)) === String(base.shape.slice(1));
    if (!isSame || replacement.dtype !== base.dtype) checkFits(isSame || isResized, change, [base, replacement]);
    return replacement;
  }
  if ("addend" in change) {
    checkFits(String(change.addend.shape) === String(base.shape), change, [base, change.addend]);
    return weightedSum([[base, 1], [change.addend, change.scale * strength]]);
  }
  if ("rows" in change) {
    const { rows, indices } = change;
    const isInside = indices.every((index) => Number.isInteger(index) && index >= 0 && index < base.shape[0]);
    const hasRowForEach = String(rows.shape) === String(base.shape.with(0, new Set(indices).size)) &&
      rows.shape[0] === indices.length;
    checkFits(isInside && hasRowForEach, change, [base, rows]);
    return blended(base, withRows(widened(base), widened(rows), indices), strength);
  }
  return applyProduct(base, change, strength);
}

/**
 * Throws unless the shapes `fit` and all `tensors`, of which the first is the base's, are floats of 16 bits or more.
 */
function checkFits(fit: boolean, { from, target }: AdapterChange, tensors: readonly Unresolved[]): void {
  if (fit && tensors.every(({ dtype }) => isWideFloat(dtype))) return;
  const [own, ...theirs] = tensors.map(({ dtype, shape }) => `${dtype} ${formatShape(shape)}`);
  throw adapterFault(from, `gives ${theirs.join(" by ")}, which does not fit ${quote(target)}, ${own}`);
}

function applyProduct(base: Unresolved, change: ProductChange, strength: number): Unresolved {
  const { up, down, scale, isTransposed, lengths } = change.product;
  const [rank] = down.shape;
  const shape = isTransposed ? base.shape.toReversed() : base.shape;
  // Ignore axes of length 1, since a linear layer and a 1x1 convolution can take each other's factors.
  const inputAxesOf = (shape: readonly number[]): string => String(shape.slice(1).filter((length) => length > 1));
  const isMatrix = isTransposed
    ? shape.length === 2 && down.shape.length === 2 && up.shape.length === 2
    : shape.length >= 2;
  const downFits = rank > 0 && inputAxesOf(down.shape) === inputAxesOf(shape);
  const upFits = up.shape[0] === shape[0] && up.shape[1] === rank && elementCount(up.shape) === shape[0] * rank;
  checkFits(isMatrix && base.byteLength > 0 && downFits && upFits, change, [base, up, down]);

  if (!lengths) {
    const factors = isTransposed ? { up: transposed(down), down: transposed(up) } : { up, down };
    return withProduct(base, { ...factors, scale: scale * strength });
  }
  checkFits(elementCount(lengths.shape) === shape[0], change, [base, lengths]);
  const orient = (matrix: Unresolved): Unresolved => isTransposed ? transposed(matrix) : matrix;
  return blended(base, orient(withRowLengths(withProduct(orient(base), { up, down, scale }), lengths)), strength);
}

/** Applies a strength to a change that is not additive, by interpolating between the old and the new values. */
function blended(before: Unresolved, after: Unresolved, strength: number): Unresolved {
  return strength === 1 ? after : weightedSum([[before, 1 - strength], [after, strength]]);
}

/** `base` with the row at each of `indices` replaced by the corresponding one of `rows`. */
function withRows(base: Unresolved, rows: Unresolved, indices: readonly number[]): Unresolved {
  const parts: Unresolved[] = [];
  const take = (from: Unresolved, start: number, end: number): void => {
    if (end > start) parts.push(sliceOf(from, regionOfSpecs(from.shape, [[start, end]])));
  };
  const order = [...indices.keys()].sort((a, b) => indices[a] - indices[b]);
  let next = 0;
  for (let i = 0; i < order.length;) {
    // Rows that are consecutive both in `rows` and in `base` become one slice.
    const first = order[i];
    let count = 1;
    while (order[i + count] === first + count && indices[first + count] === indices[first] + count) count++;
    i += count;
    take(base, next, indices[first]);
    take(rows, first, first + count);
    next = indices[first] + count;
  }
  take(base, next, base.shape[0]);
  return concatOf(parts, 0);
}
