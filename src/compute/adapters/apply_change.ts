// Applies one change to the pieces of its layer.

import { isWideFloat } from "../../format/dtype.ts";
import type { Fault } from "../../format/errors.ts";
import { elementCount } from "../../format/shape.ts";
import { formatShape, quote, quoteSome } from "../../format/text.ts";
import type { Unresolved } from "../../listing/part.ts";
import { widened } from "../../tensor/apply.ts";
import { concatOf, sliceOf } from "../../tensor/expression.ts";
import { regionOfSpecs } from "../../tensor/region.ts";
import { elementwiseProduct, weightedSum, withRowLengths } from "../../tensor/sums.ts";
import { reshaped, transposed } from "../../tensor/view.ts";
import { type AdapterChange, adapterFault, type DeltaChange, type LayerPiece, type Magnitude } from "./change.ts";
import type { ColumnNorms } from "./column_norms.ts";
import type { Band, TensorDraft } from "./draft.ts";
import { bandOf, bandOfTerm, fitsLayer, tensorsOfDelta, type Term, termOf, withTerms } from "./terms.ts";

/** What a change is applied to. */
export interface MergeState {
  /** The draft of a tensor of the base, if it has that. */
  draftOf(target: string): TensorDraft | undefined;
  readonly columnNorms: ColumnNorms;
}

/** A piece, as a band of a stored matrix. Its outputs lie along `axis`. */
interface LocatedPiece extends Band {
  readonly target: string;
  readonly draft: TensorDraft;
  /** Which outputs of the layer these are. */
  readonly share: Band["range"];
}

/** The layer that a change was trained on. */
interface JoinedLayer {
  readonly pieces: readonly LocatedPiece[];
  /** With the outputs first. */
  readonly shape: readonly number[];
}

/** Applies `change`, scaled by `strength`. Throws a `Fault` if the shapes or the dtypes do not fit. */
export function applyChange(state: MergeState, change: AdapterChange, strength: number): void {
  const layer = layerOf(change, state);
  const { pieces, shape } = layer;
  if ("delta" in change) return applyDelta(layer, change, { strength, columnNorms: state.columnNorms });
  if ("rows" in change) {
    const { rows, indices } = change;
    const isInside = indices.every((index) => Number.isInteger(index) && index >= 0 && index < shape[0]);
    const hasRowForEach = new Set(indices).size === indices.length &&
      String(rows.shape) === String([indices.length, ...shape.slice(1)]);
    checkFits(isInside && hasRowForEach, change, layer, [rows]);
    const before = concatOf(pieces.map((piece) => widened(oriented(valuesOf(piece), piece))), 0);
    return replace(layer, blended(before, withRows(before, widened(rows), indices), strength));
  }
  const { mayResize, replacement } = change;
  const isWhole = change.pieces.length === 1 && isWholeTensor(change.pieces[0]);
  const isSame = String(replacement.shape) === String(shape);
  const isResized = isWhole && mayResize === true && replacement.shape.length === shape.length &&
    String(replacement.shape.slice(1)) === String(shape.slice(1));
  // A tensor that is not a float, such as a batch norm's count, can be replaced by its like.
  const isAlike = isWhole && isSame && replacement.dtype === pieces[0].draft.form.dtype;
  if (!isAlike) checkFits(isSame || isResized, change, layer, [replacement]);
  replace(layer, replacement);
}

/** Whether `piece` is all of its tensor. */
export function isWholeTensor({ expert, outputs }: LayerPiece): boolean {
  return expert === undefined && outputs === undefined;
}

function layerOf({ from, pieces }: AdapterChange, { draftOf }: MergeState): JoinedLayer {
  const located: LocatedPiece[] = [];
  let shape: readonly number[] = [];
  for (const { target, expert, isTransposed, outputs } of pieces) {
    const tensor = draftOf(target);
    if (!tensor) throw adapterFault(from, `finds no place in the base, which has no ${quote(target)}`);
    const misfit = (what: string): Fault =>
      adapterFault(from, `needs ${what}, and ${quote(target)} is ${formatShape(tensor.form.shape)}`);
    const isInStack = expert === undefined || (tensor.form.shape.length > 1 && expert < tensor.form.shape[0]);
    if (!isInStack) throw misfit(`a stack with the expert ${expert}`);
    const draft = expert === undefined ? tensor : tensor.expert(expert);
    if (isTransposed && draft.form.shape.length !== 2) throw misfit("a transposed matrix");
    const [count, ...inner] = isTransposed ? draft.form.shape.toReversed() : draft.form.shape;
    const range = outputs ?? [0, count ?? 1];
    const [start, end] = range;
    if (outputs && !(outputs.every(Number.isInteger) && start >= 0 && start < end && end <= count)) {
      throw misfit(`the outputs from ${start} to ${end}`);
    }
    if (located.length > 0 && String(inner) !== String(shape.slice(1))) {
      throw misfit(`the same inputs as those of ${quote(pieces[0].target)}`);
    }
    const first = shape[0] ?? 0;
    located.push({ target, draft, axis: isTransposed ? 1 : 0, range, share: [first, first + end - start] });
    shape = count === undefined ? [] : [first + end - start, ...inner];
  }
  return { pieces: located, shape };
}

/** Throws unless the shapes `fit`, and the layer and the adapter's `tensors` are floats of 16 bits or more. */
function checkFits(fit: boolean, { from }: AdapterChange, layer: JoinedLayer, tensors: readonly Unresolved[]): void {
  const own = layer.pieces.map(({ draft }) => draft.form.dtype);
  if (fit && own.every(isWideFloat) && tensors.every(({ dtype }) => isWideFloat(dtype))) return;
  const given = tensors.map(({ dtype, shape }) => `${dtype} ${formatShape(shape)}`).join(" by ");
  const targets = quoteSome([...new Set(layer.pieces.map(({ target }) => target))]);
  const isAsStored = String(layer.shape) === String(layer.pieces[0].draft.form.shape);
  const form = `${isAsStored ? "" : "where its layer is "}${own[0]} ${formatShape(layer.shape)}`;
  throw adapterFault(from, `gives ${given}, which does not fit ${targets}, ${form}`);
}

function valuesOf({ draft, axis, range }: LocatedPiece): Unresolved {
  return bandOf(draft.values(), axis, range);
}

/** Turns a piece's values from how they are stored to having their outputs first, or back. */
function oriented(values: Unresolved, { axis }: Band): Unresolved {
  return axis === 0 ? values : transposed(values);
}

function replace({ pieces }: JoinedLayer, values: Unresolved): void {
  for (const piece of pieces) {
    piece.draft.edit(piece, () => oriented(pieces.length > 1 ? bandOf(values, 0, piece.share) : values, piece));
  }
}

function applyDelta(
  layer: JoinedLayer,
  change: DeltaChange,
  { strength, columnNorms }: { strength: number; columnNorms: ColumnNorms },
): void {
  const { pieces, shape } = layer;
  const { delta, scale, magnitude } = change;
  const termFor = ({ axis, share }: LocatedPiece, factor: number): Term =>
    bandOfTerm(termOf(delta, factor, axis === 1), axis, share);
  checkFits(fitsLayer(delta, shape), change, layer, tensorsOfDelta(delta));
  if (magnitude) {
    const count = shape[magnitude.axis === "outputs" ? 0 : 1];
    const own = magnitude.values.shape;
    const fits = shape.length >= 2 && elementCount(own) === count && (count === 1 || own.includes(count));
    checkFits(fits, change, layer, [magnitude.values]);
  }
  // Zero times an infinity in the adapter would be NaN.
  if (strength === 0 || elementCount(shape) === 0) return;
  if (!magnitude) {
    for (const piece of pieces) piece.draft.add(piece, termFor(piece, scale * strength));
    return;
  }
  const sums = pieces.map((piece) => withTerms(valuesOf(piece), [termFor(piece, scale)]));
  const results = withMagnitude(sums, pieces, { magnitude, columnNorms });
  for (const [i, piece] of pieces.entries()) piece.draft.edit(piece, (before) => blended(before, results[i], strength));
}

/** `sums`, which are as `pieces` are stored, rescaled to DoRA's norms. */
function withMagnitude(
  sums: readonly Unresolved[],
  pieces: readonly LocatedPiece[],
  { magnitude, columnNorms }: { magnitude: Magnitude; columnNorms: ColumnNorms },
): Unresolved[] {
  const norms = reshaped(magnitude.values, [elementCount(magnitude.values.shape)]);
  const isAlongOutputs = magnitude.axis === "outputs";
  if (!isAlongOutputs && pieces.length > 1) {
    // Each input has weights in every piece.
    const matrices = sums.map((sum, i) => oriented(sum, pieces[i]));
    const factors = columnNorms.factorsOf(matrices, norms, pieces.map(({ target }) => target));
    return matrices.map((matrix, i) => oriented(elementwiseProduct(matrix, factors), pieces[i]));
  }
  return pieces.map(({ target, axis, share }, i) => {
    const own = isAlongOutputs ? bandOf(norms, 0, share) : norms;
    if (isAlongOutputs === (axis === 0)) return withRowLengths(sums[i], own);
    return elementwiseProduct(sums[i], columnNorms.factorsOf([sums[i]], own, [target]));
  });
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
