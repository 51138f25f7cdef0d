// Sums and products of tensors, computed in F32 or F64 and left unrounded.

import { elementCount } from "../format/shape.ts";
import { SUM_KERNELS } from "../generated/sum_kernels.ts";
import { applied, type KernelInput, TILE_BYTES, widened } from "./apply.ts";
import { castOf, type Expression, type Leaf } from "./expression.ts";
import { strided } from "./view.ts";
import type { KernelLibrary } from "./workspace.ts";

/** The kernels of kernels/combine.ts are a module of their own, so that a program which only reads does not carry them. */
const LIBRARY: KernelLibrary = { hex: SUM_KERNELS };

const summing: typeof applied = (kernel, inputs, settings) =>
  applied(kernel, inputs, { ...settings, library: LIBRARY });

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
  return summing("weightedSum", [[left, 16], [right, 16]], {
    dtype,
    shape: right.shape,
    unitBytes: 16,
    numbers,
  });
}

/** `addLowRank` packs a panel of `down`, of this size or of eight columns, and a tile's rows of `up`. */
const PANEL_BYTES = 24576;
/** The rows that share the cost of packing a panel. */
const LEAST_ROWS = 32;

/** The factors of `scale * up * down`. Each is a matrix with all its later axes as one. */
export interface Product<L extends Leaf> {
  readonly up: Expression<L>;
  readonly down: Expression<L>;
  readonly scale: number;
}

/** `scale * up * down`, added to `base` if there is one. */
export function matrixProduct<L extends Leaf>({ up, down, scale }: Product<L>, base?: Expression<L>): Expression<L> {
  const [rank, ...inner] = down.shape;
  const columns = elementCount(inner);
  const unitBytes = 4 * columns;
  const factors: KernelInput<L>[] = [[widened(up), 4 * rank], [widened(down)]];
  return summing(base ? "addLowRank" : "lowRank", base ? [[widened(base), unitBytes], ...factors] : factors, {
    shape: base?.shape ?? [up.shape[0], ...inner],
    unitBytes,
    numbers: [columns, rank, scale],
    spareBytes: PANEL_BYTES + TILE_BYTES + 4 * rank * (8 + LEAST_ROWS + 3),
    leastUnits: LEAST_ROWS,
  });
}

/** `left * right`, element by element. `right` has the shape of `left`, or is one row that multiplies each of its rows. */
export function elementwiseProduct<L extends Leaf>(left: Expression<L>, right: Expression<L>): Expression<L> {
  const { shape } = left;
  const isRow = right.shape[0] !== shape[0];
  const unitBytes = isRow ? 4 * elementCount(right.shape) : 16;
  const inputs: KernelInput<L>[] = [[widened(left), unitBytes], [widened(right), isRow ? undefined : unitBytes]];
  return summing("multiplyRows", inputs, { shape, unitBytes, numbers: [unitBytes, isRow ? 0 : unitBytes] });
}

/** The Kronecker product of two matrices. */
export function kroneckerProduct<L extends Leaf>(left: Expression<L>, right: Expression<L>): Expression<L> {
  const [blocksDown, blocksAcross] = left.shape;
  const [height, width] = right.shape;
  // With each factor repeated, a row of the result is the outer product of one row of each.
  const lefts = strided(widened(left), [blocksDown, height, blocksAcross], [blocksAcross, 0, 1]);
  const rights = strided(widened(right), [blocksDown, height, width], [0, width, 1]);
  return summing("outerProducts", [[lefts, 4 * blocksAcross], [rights, 4 * width]], {
    shape: [blocksDown * height, blocksAcross * width],
    unitBytes: 4 * blocksAcross * width,
    numbers: [blocksAcross, width],
  });
}

/** How much of a matrix `columnSquares` loads at a time, unless a row is longer. */
const SUMMED_BYTES = 2 ** 21;

/** The sums of the squares in each column of `matrix`: one row of them for each of some groups of its rows. */
export function columnSquares<L extends Leaf>(matrix: Expression<L>): Expression<L> {
  const columns = elementCount(matrix.shape.slice(1));
  // A longer sum would lose precision in F32.
  const rows = Math.min(256, Math.ceil(SUMMED_BYTES / 4 / columns));
  return summing("columnSquares", [[widened(matrix), 4 * rows * columns]], {
    shape: [Math.ceil(matrix.shape[0] / rows), columns],
    unitBytes: 4 * columns,
    numbers: [rows, columns],
  });
}

/** `matrix` with each row brought to its length in `lengths`. */
export function withRowLengths<L extends Leaf>(matrix: Expression<L>, lengths: Expression<L>): Expression<L> {
  const { shape } = matrix;
  const columns = elementCount(shape.slice(1));
  const unitBytes = 4 * columns;
  return summing("setRowLengths", [[widened(matrix), unitBytes], [widened(lengths), 4]], {
    shape,
    unitBytes,
    numbers: [columns],
    leastUnits: 16,
  });
}
