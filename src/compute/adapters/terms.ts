// A delta as something that can be added to a matrix: the factors of one product, or else all of its values.

import { isWideFloat } from "../../format/dtype.ts";
import { elementCount } from "../../format/shape.ts";
import type { Unresolved } from "../../listing/part.ts";
import { widened } from "../../tensor/apply.ts";
import { concatOf, sliceOf } from "../../tensor/expression.ts";
import { regionOfSpecs } from "../../tensor/region.ts";
import { elementwiseProduct, kroneckerProduct, matrixProduct, weightedSum } from "../../tensor/sums.ts";
import { reshaped, strided, transposed } from "../../tensor/view.ts";
import type { Delta, LowRankDelta } from "./change.ts";

/** The most that the joined `down` of several products may take. Each thread holds it whole. */
const MAX_JOINED_BYTES = 2 ** 24;

/** `scale * up * down`, of two matrices. */
interface ProductTerm {
  readonly up: Unresolved;
  readonly down: Unresolved;
  readonly scale: number;
}

/** An addend for a matrix. */
export type Term = ProductTerm | { readonly values: Unresolved; readonly scale: number };

/** The adapter's tensors that make up `delta`. */
export function tensorsOfDelta(delta: Delta): Unresolved[] {
  if (delta.kind === "dense") return [delta.values];
  if (delta.kind === "lowRank") return delta.mid ? [delta.up, delta.mid, delta.down] : [delta.up, delta.down];
  return delta.factors.flatMap(tensorsOfDelta);
}

/** Whether `delta` can be added to a layer of `shape`, whose outputs come first. */
export function fitsLayer(delta: Delta, shape: readonly number[]): boolean {
  if (!tensorsOfDelta(delta).every(({ dtype }) => isWideFloat(dtype))) return false;
  if (delta.kind === "hadamard") return delta.factors.every((factor) => fitsLayer(factor, shape));
  if (delta.kind === "dense") {
    const own = delta.values.shape;
    return own[0] === shape[0] && (longAxesOf(own) === longAxesOf(shape) || isFlattened(own, shape));
  }
  if (shape.length < 2 || elementCount(shape) === 0) return false;
  const [outputs, inputs, ...kernel] = shape;
  if (delta.kind === "kronecker") {
    const [left, right] = delta.factors;
    const [blocksDown, blocksAcross] = matrixShapeOf(left);
    const block = [outputs / blocksDown, inputs / blocksAcross, ...kernel];
    return block.every(Number.isInteger) && fitsLayer(left, [blocksDown, blocksAcross]) && fitsLayer(right, block);
  }
  const { up, down, mid } = delta;
  const fits = (values: Unresolved, expected: readonly number[]): boolean =>
    elementCount(expected) > 0 && fitsLayer({ kind: "dense", values }, expected);
  const [rank] = down.shape;
  if (!mid) return fits(up, [outputs, rank]) && fits(down, [rank, inputs, ...kernel]);
  const [upRank] = mid.shape;
  return fits(up, [outputs, upRank]) && fits(mid, [upRank, rank, ...kernel]) && fits(down, [rank, inputs]);
}

/** Axes of length 1 are left out, since a linear layer and a 1x1 convolution can take each other's factors. */
function longAxesOf(shape: readonly number[]): string {
  return String(shape.filter((length) => length !== 1));
}

function isFlattened(own: readonly number[], shape: readonly number[]): boolean {
  return own.length === 2 && shape.length > 2 && own[1] === elementCount(shape.slice(1));
}

function matrixShapeOf(delta: Delta): [rows: number, columns: number] {
  const tensors = tensorsOfDelta(delta);
  return [tensors[0].shape[0], elementCount(tensors.at(-1)!.shape.slice(1))];
}

/** `tensor` with all its later axes as one. */
export function asMatrix(tensor: Unresolved): Unresolved {
  const [rows = 1, ...inner] = tensor.shape;
  return inner.length === 1 ? tensor : reshaped(tensor, [rows, elementCount(inner)]);
}

/** `scale * delta`, which must fit its layer, as outputs by inputs or else transposed. */
export function termOf(delta: Delta, scale: number, isTransposed: boolean): Term {
  if (delta.kind === "lowRank") {
    const up = asMatrix(delta.up);
    const down = downOf(delta);
    return isTransposed ? { up: transposed(down), down: transposed(up), scale } : { up, down, scale };
  }
  if (delta.kind === "dense") {
    const values = asMatrix(delta.values);
    return { values: isTransposed ? transposed(values) : values, scale };
  }
  const [left, right] = delta.factors.map((factor) => {
    const term = termOf(factor, 1, isTransposed);
    return "values" in term ? term.values : matrixProduct(term);
  });
  return { values: delta.kind === "hadamard" ? elementwiseProduct(left, right) : kroneckerProduct(left, right), scale };
}

/** The matrix that `up` multiplies: `down`, or for a Tucker decomposition its product with `mid`. */
function downOf({ down, mid }: LowRankDelta): Unresolved {
  if (!mid) return asMatrix(down);
  const [rank, inputs] = asMatrix(down).shape;
  const [upRank] = mid.shape;
  const taps = elementCount(mid.shape) / upRank / rank;
  const byTap = reshaped(strided(mid, [upRank, taps, rank], [rank * taps, 1, taps]), [upRank * taps, rank]);
  const product = matrixProduct({ up: byTap, down: asMatrix(down), scale: 1 });
  return asMatrix(transposed(reshaped(product, [upRank, taps, inputs])));
}

/** The indices from `start` to `end` along one axis of `tensor`. */
export function bandOf(tensor: Unresolved, axis: 0 | 1, [start, end]: readonly [number, number]): Unresolved {
  if (end - start === (tensor.shape[axis] ?? 1)) return tensor;
  return sliceOf(tensor, regionOfSpecs(tensor.shape, axis === 0 ? [[start, end]] : [null, [start, end]]));
}

/** The same for a term. Of a product, only a factor is sliced. */
export function bandOfTerm(term: Term, axis: 0 | 1, range: readonly [number, number]): Term {
  if ("values" in term) return { ...term, values: bandOf(term.values, axis, range) };
  return axis === 0 ? { ...term, up: bandOf(term.up, 0, range) } : { ...term, down: bandOf(term.down, 1, range) };
}

/** `base` plus `terms`. Products are joined along their ranks, so that they take one pass over `base`. */
export function withTerms(base: Unresolved, terms: readonly Term[]): Unresolved {
  const groups: ProductTerm[][] = [];
  const addends: [Unresolved, number][] = [];
  let room = 0;
  for (const term of terms) {
    if ("values" in term) {
      addends.push([reshaped(term.values, base.shape), term.scale]);
      continue;
    }
    const byteLength = 4 * elementCount(term.down.shape);
    if (byteLength > room) {
      groups.push([]);
      room = MAX_JOINED_BYTES;
    }
    groups.at(-1)!.push(term);
    room -= byteLength;
  }
  const sum = groups.reduce((sum, group) => matrixProduct(joined(group), sum), base);
  return addends.length > 0 ? weightedSum([[sum, 1], ...addends]) : sum;
}

function joined(products: readonly ProductTerm[]): ProductTerm {
  if (products.length === 1) return products[0];
  const up = concatOf(products.map(({ up }) => widened(up)), 1);
  const down = concatOf(products.map(({ down, scale }) => weightedSum([[down, scale]])), 0);
  return { up, down, scale: 1 };
}
