// An adapter that was trained with new tokens has the embeddings and the head whole, with more rows.

import type { Architecture } from "../../architectures/architecture.ts";
import { EMBEDDINGS_NAME, HEAD_NAME, LOGITS_BIAS } from "../../architectures/conventions.ts";
import { layerOf } from "../../architectures/row.ts";
import { Fault } from "../../format/errors.ts";
import { quote } from "../../format/text.ts";
import { widened } from "../../tensor/apply.ts";
import { concatOf, sliceOf } from "../../tensor/expression.ts";
import { regionOfSpecs } from "../../tensor/region.ts";
import { literalOf, reshaped } from "../../tensor/view.ts";
import type { ComputedTensor } from "../derive.ts";
import type { BaseLayers } from "./layer_finder.ts";
import type { MergeStep } from "./merge_step.ts";

/** Whether a tensor has a row for each token. */
export function isPerToken(name: string, architecture: Architecture | undefined): boolean {
  const weight = name.replace(/bias$/, "weight");
  if (EMBEDDINGS_NAME.test(name) || HEAD_NAME.test(weight)) return true;
  if (!architecture) return false;
  const tied = Object.entries(architecture.row.ties).flat().map(layerOf);
  return [name, weight].some((each) => tied.includes(architecture.find(each).layers[0]));
}

/** Whether a step gives the embeddings or the head another number of tokens. */
export function resizesVocabulary({ change }: MergeStep, { tensors, architecture }: BaseLayers): boolean {
  const [{ target }] = change.pieces;
  const rows = tensors.get(target)?.shape[0];
  return "replacement" in change && rows !== undefined && rows !== change.replacement.shape[0] &&
    isPerToken(target, architecture);
}

/**
 * The new size of the vocabulary, if the adapters have changed it. It also resizes the bias of the logits in `values`,
 * which PEFT does not save. Throws a `Fault` if the tensors disagree.
 */
export function fitVocabulary(
  values: Map<string, ComputedTensor>,
  { tensors, architecture }: BaseLayers,
): number | undefined {
  const rowsOf = (name: string): number => values.get(name)!.expression.shape[0];
  const oldRowsOf = (name: string): number | undefined => tensors.get(name)?.shape[0];
  const isResized = (name: string): boolean => tensors.has(name) && oldRowsOf(name) !== rowsOf(name);
  const resized = values.keys().find((name) => isResized(name) && isPerToken(name, architecture));
  if (resized === undefined) return undefined;
  const size = rowsOf(resized);
  const odd =
    values.keys().find((name) =>
      oldRowsOf(name) === oldRowsOf(resized) && rowsOf(name) !== size && isPerToken(name, architecture)
    ) ?? values.keys().find((name) => HEAD_NAME.test(name) && rowsOf(name) !== size);
  if (odd !== undefined) {
    throw new Fault("unsupported-job", `${quote(resized)} would have ${size} rows, and ${quote(odd)} would not.`, odd);
  }
  const bias = values.get(LOGITS_BIAS);
  if (bias?.expression.shape.length === 2) {
    // As in transformers, new tokens get a bias of 0.
    const kept = sliceOf(widened(bias.expression), regionOfSpecs(bias.expression.shape, [0, [0, size]]));
    const zeros = literalOf<never>("F32", new Float32Array(size - kept.shape[0]));
    const row = zeros.byteLength > 0 ? concatOf([kept, zeros], 0) : kept;
    values.set(LOGITS_BIAS, { ...bias, expression: reshaped(row, [1, size]) });
  }
  return size;
}
