// Sums of tensors, computed in F32 or F64 and left unrounded.

import { elementCount } from "../format/shape.ts";
import { applied, widened } from "./apply.ts";
import { castOf, type Expression, type Leaf } from "./expression.ts";

/** The sum of `terms`, each times its weight. They are summed as a balanced tree, which keeps the expression shallow. */
export function weightedSum<L extends Leaf>(
  terms: readonly (readonly [Expression<L>, number])[],
  dtype: "F32" | "F64" = "F32",
): Expression<L> {
  const sideOf = (some: typeof terms): readonly [Expression<L>, number] =>
    some.length > 1 ? [weightedSum(some, dtype), 1] : [castOf(some[0][0], dtype, { saturate: false }), some[0][1]];
  const half = terms.length >> 1;
  const [right, b] = sideOf(terms.slice(half));
  // The kernel takes two terms, so a single one is passed twice with half its weight.
  const [left, a] = half > 0 ? sideOf(terms.slice(0, half)) : [right, b / 2];
  const numbers = [dtype === "F64", a, half > 0 ? b : a];
  return applied("weightedSum", [[left, 16], [right, 16]], {
    dtype,
    shape: right.shape,
    unitBytes: 16,
    numbers,
  });
}

/** `addLowRank` packs a panel of `down`, of this size or of eight columns, and four rows of `up`. */
const PANEL_BYTES = 24576;

/** `base + scale * up * down`, where `base` and `down` are matrices with all their later axes as one. */
export function withProduct<L extends Leaf>(
  base: Expression<L>,
  { up, down, scale }: { up: Expression<L>; down: Expression<L>; scale: number },
): Expression<L> {
  const { shape } = base;
  const columns = elementCount(shape.slice(1));
  const [rank] = down.shape;
  const unitBytes = 4 * columns;
  const numbers = [columns, rank, scale];
  return applied("addLowRank", [[widened(base), unitBytes], [widened(up), 4 * rank], [widened(down)]], {
    shape,
    unitBytes,
    numbers,
    spareBytes: PANEL_BYTES + 4 * rank * (8 + 4),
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
