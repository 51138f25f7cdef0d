// Sums of tensors, computed in F32 or F64 and left unrounded.

import { elementCount } from "../format/shape.ts";
import { applied, widened } from "./apply.ts";
import { castOf, type Expression, type Leaf } from "./expression.ts";
import { SPARE_AT } from "./workspace.ts";

/** The sum of `terms`, each times its weight. They are summed in pairs, so that few wait for each other. */
export function weightedSum<L extends Leaf>(
  terms: readonly (readonly [Expression<L>, number])[],
  dtype: "F32" | "F64" = "F32",
): Expression<L> {
  const sideOf = (some: typeof terms): readonly [Expression<L>, number] =>
    some.length > 1 ? [weightedSum(some, dtype), 1] : [castOf(some[0][0], dtype, { saturate: false }), some[0][1]];
  const half = terms.length >> 1;
  const [left, a] = half > 0 ? sideOf(terms.slice(0, half)) : [undefined, 0];
  const [right, b] = sideOf(terms.slice(half));
  // A single term is two halves of itself.
  const numbers = [dtype === "F64", ...left ? [a, b] : [b / 2, b / 2]];
  return applied("weightedSum", [[left ?? right, 16], [right, 16]], {
    dtype,
    shape: right.shape,
    unitBytes: 16,
    numbers,
  });
}

/** The most elements of the right factor of a product, which is held whole. */
export const MAX_FACTOR_ELEMENTS: number = 6 * 2 ** 20;
/** Its most rows. The kernel copies a few columns of each, and those must fit in the spare blocks. */
export const MAX_RANK = 4096;

/** `base + scale * up * down`, where `base` and `down` are matrices with all their later axes as one. */
export function withProduct<L extends Leaf>(
  base: Expression<L>,
  { up, down, scale }: { up: Expression<L>; down: Expression<L>; scale: number },
): Expression<L> {
  const { shape } = base;
  const columns = elementCount(shape.slice(1));
  const [rank] = down.shape;
  const unitBytes = 4 * columns;
  const numbers = [columns, rank, scale, SPARE_AT];
  return applied("addLowRank", [[widened(base), unitBytes], [widened(up), 4 * rank], [widened(down)]], {
    shape,
    unitBytes,
    numbers,
    leastUnits: 32,
  });
}

/** `matrix` with each row brought to its length in `lengths`. */
export function withRowLengths<L extends Leaf>(matrix: Expression<L>, lengths: Expression<L>): Expression<L> {
  const { shape } = matrix;
  const columns = elementCount(shape.slice(1));
  const unitBytes = 4 * columns;
  return applied("setRowLengths", [[widened(matrix), unitBytes], [widened(lengths), 4]], {
    shape,
    unitBytes,
    numbers: [columns],
    leastUnits: 16,
  });
}
