// Applies the changes of adapters to the tensors of their base.

import { isWideFloat } from "../../format/dtype.ts";
import { explain } from "../../format/errors.ts";
import { elementCount } from "../../format/shape.ts";
import { formatShape, quoteSome } from "../../format/text.ts";
import type { Unresolved } from "../../listing/part.ts";
import type { Catalog } from "../../model/catalog.ts";
import { widened } from "../../tensor/apply.ts";
import { concatOf, sliceOf } from "../../tensor/expression.ts";
import { regionOfSpecs } from "../../tensor/region.ts";
import { weightedSum, withProduct, withRowLengths } from "../../tensor/sums.ts";
import { reshaped, transposed } from "../../tensor/view.ts";
import type { DecodedInput } from "../derive.ts";
import { type AdapterChange, adapterFault, type DeltaChange, type LayerPiece } from "./change.ts";

/** One change of one adapter, and how much of it to apply. */
export interface WeightedChange {
  readonly change: AdapterChange;
  readonly strength: number;
  readonly adapter: Catalog;
}

/**
 * Applies `steps` to `values` in place, and returns the names of the tensors that were replaced. Replacements are
 * applied first, so that they do not overwrite the changes of another adapter. Other changes leave a tensor in F32.
 */
export function applySteps({ values, codeBitsOf }: DecodedInput, steps: readonly WeightedChange[]): string[] {
  const { whole = [], partial = [] } = Object.groupBy(
    steps,
    ({ change }) => "replacement" in change ? "whole" : "partial",
  );
  const replaced = new Set(whole.flatMap(({ change }) => change.pieces.map(({ target }) => target)));
  const stacks = new Map<string, Unresolved[]>();
  const { listing } = [...values.values()].at(-1)!;
  function read({ target, expert, isTransposed }: LayerPiece): Unresolved {
    let matrix = values.get(target)!.expression;
    if (expert !== undefined) {
      const slice = (_: unknown, i: number): Unresolved => sliceOf(matrix, regionOfSpecs(matrix.shape, [i]));
      if (!stacks.has(target)) stacks.set(target, Array.from({ length: matrix.shape[0] }, slice));
      matrix = stacks.get(target)![expert];
    }
    return isTransposed ? transposed(matrix) : matrix;
  }
  function write({ target, expert, isTransposed }: LayerPiece, matrix: Unresolved): void {
    let expression = isTransposed ? transposed(matrix) : matrix;
    if (expert !== undefined) {
      stacks.get(target)![expert] = expression;
      expression = concatOf(stacks.get(target)!.map((one) => reshaped(widened(one), [1, ...one.shape])), 0);
    }
    const changedCodeBits = replaced.has(target) ? undefined : codeBitsOf(target);
    values.set(target, { listing, ...values.get(target), expression, changedCodeBits });
  }
  for (const { change, strength, adapter } of [...whole, ...partial]) {
    try {
      const { pieces } = change;
      if ("replacement" in change && change.mayResize && !values.has(pieces[0].target)) {
        write(pieces[0], change.replacement);
        continue;
      }
      if (pieces.length === 1 && !pieces[0].outputs) {
        write(pieces[0], applyChange(read(pieces[0]), change, strength));
        continue;
      }
      const ranges = pieces.map((piece) => piece.outputs ?? [0, read(piece).shape[0]]);
      const layer = concatOf(pieces.map((piece, i) => rowsOf(read(piece), ranges[i][0], ranges[i][1])), 0);
      const result = applyChange(layer, change, strength);
      let row = 0;
      pieces.forEach((piece, i) => {
        const [start, end] = ranges[i];
        const old = read(piece);
        const parts = [rowsOf(old, 0, start), rowsOf(result, row, row + end - start), rowsOf(old, end, old.shape[0])];
        write(piece, concatOf(parts.filter(({ shape }) => shape[0] > 0), 0));
        row += end - start;
      });
    } catch (error) {
      throw explain("merge", error, adapter);
    }
  }
  return [...replaced];
}

function rowsOf(matrix: Unresolved, start: number, end: number): Unresolved {
  return widened(sliceOf(matrix, regionOfSpecs(matrix.shape, [[start, end]])));
}

function applyChange(base: Unresolved, change: AdapterChange, strength: number): Unresolved {
  if ("replacement" in change) {
    const { mayResize, replacement } = change;
    const isSame = String(replacement.shape) === String(base.shape);
    const isResized = mayResize === true && String(replacement.shape.slice(1)) === String(base.shape.slice(1));
    if (!isSame || replacement.dtype !== base.dtype) checkFits(isSame || isResized, change, [base, replacement]);
    return replacement;
  }
  if ("rows" in change) {
    const { rows, indices } = change;
    const isInside = indices.every((index) => Number.isInteger(index) && index >= 0 && index < base.shape[0]);
    const hasRowForEach = String(rows.shape) === String(base.shape.with(0, new Set(indices).size)) &&
      rows.shape[0] === indices.length;
    checkFits(isInside && hasRowForEach, change, [base, rows]);
    return blended(base, withRows(widened(base), widened(rows), indices), strength);
  }
  return applyDelta(base, change, strength);
}

function checkFits(fit: boolean, { from, pieces }: AdapterChange, tensors: readonly Unresolved[]): void {
  if (fit && tensors.every(({ dtype }) => isWideFloat(dtype))) return;
  const [own, ...theirs] = tensors.map(({ dtype, shape }) => `${dtype} ${formatShape(shape)}`);
  const targets = quoteSome(pieces.map(({ target }) => target));
  throw adapterFault(from, `gives ${theirs.join(" by ")}, which does not fit ${targets}, ${own}`);
}

function applyDelta(base: Unresolved, change: DeltaChange, strength: number): Unresolved {
  const { delta, scale, magnitude } = change;
  const { shape } = base;
  if (delta.kind === "dense" && !magnitude) {
    checkFits(String(delta.values.shape) === String(shape), change, [base, delta.values]);
    return weightedSum([[base, 1], [delta.values, scale * strength]]);
  }
  if (delta.kind !== "lowRank" || delta.mid || magnitude?.axis === "inputs") {
    throw adapterFault(change.from, "is of a kind that is not implemented");
  }
  const { up, down } = delta;
  const [rank] = down.shape;
  const inputAxesOf = (shape: readonly number[]): string => String(shape.slice(1).filter((length) => length > 1));
  const downFits = rank > 0 && inputAxesOf(down.shape) === inputAxesOf(shape);
  const upFits = up.shape[0] === shape[0] && up.shape[1] === rank && elementCount(up.shape) === shape[0] * rank;
  checkFits(shape.length >= 2 && base.byteLength > 0 && downFits && upFits, change, [base, up, down]);
  if (!magnitude) return withProduct(base, { up, down, scale: scale * strength });
  checkFits(elementCount(magnitude.values.shape) === shape[0], change, [base, magnitude.values]);
  return blended(base, withRowLengths(withProduct(base, { up, down, scale }), magnitude.values), strength);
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
