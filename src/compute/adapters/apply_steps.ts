// Applies the changes of adapters to the tensors of their base.

import type { JobOptions } from "../../engine/job_options.ts";
import { explain } from "../../format/errors.ts";
import type { Catalog } from "../../model/catalog.ts";
import { contentsOf } from "../../model/model_source.ts";
import type { DecodedInput } from "../derive.ts";
import { applyChange, isWholeTensor } from "./apply_change.ts";
import type { AdapterChange } from "./change.ts";
import { ColumnNorms } from "./column_norms.ts";
import { TensorDraft } from "./draft.ts";
import { preload } from "./preloading.ts";
import { tensorsOfDelta } from "./terms.ts";

/** One change of one adapter, and how much of it to apply. */
export interface WeightedChange {
  readonly change: AdapterChange;
  readonly strength: number;
  readonly adapter: Catalog;
}

/**
 * Applies `steps` to `values` in place, and returns the names of the tensors that were replaced whole. Replacements are
 * applied first, so that they do not overwrite the changes of another adapter. Other changes leave a tensor unrounded.
 * It reads only preloadable factors, and the layers whose columns DoRA must measure.
 */
export async function applySteps(
  { source, values, codeBitsOf }: DecodedInput,
  steps: readonly WeightedChange[],
  job: JobOptions = {},
): Promise<string[]> {
  const { replacing = [], others = [] } = Object.groupBy(
    steps,
    ({ change }) => "replacement" in change ? "replacing" : "others",
  );
  const { files } = contentsOf(source).catalog;
  // A new tensor goes with the base's last file.
  const listing = [...values.values()].at(-1)?.listing ?? files.listings[0];
  const drafts = new Map<string, TensorDraft>();
  function draftOf(target: string): TensorDraft | undefined {
    const value = values.get(target);
    if (value && !drafts.has(target)) drafts.set(target, new TensorDraft(value.expression));
    return drafts.get(target);
  }

  const replaced = new Set<string>();
  for (const { change } of replacing) {
    for (const { target } of change.pieces.filter(isWholeTensor)) replaced.add(target);
    const [{ target }] = change.pieces;
    if ("replacement" in change && change.mayResize && !values.has(target)) {
      values.set(target, { expression: change.replacement, listing });
    }
  }
  const state = { draftOf, columnNorms: new ColumnNorms(listing) };
  for (const { change, strength, adapter } of [...replacing, ...others]) {
    try {
      applyChange(state, change, strength);
    } catch (error) {
      throw explain("merge", error, adapter);
    }
  }
  for (const [target, draft] of drafts) {
    const changedCodeBits = replaced.has(target) ? undefined : codeBitsOf(target);
    values.set(target, { ...values.get(target)!, expression: draft.values(), changedCodeBits });
  }
  const factors = steps.flatMap(({ change }) => "delta" in change ? tensorsOfDelta(change.delta) : []);
  await preload(factors, { listing, files, job });
  await state.columnNorms.measure(files, job);
  return [...replaced];
}
