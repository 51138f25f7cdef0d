// How adapters affect a model's output layer, the head: whether it stays tied to the embeddings, and the vocabulary
// size.

import { EMBEDDINGS_NAME, HEAD_NAME } from "../../architectures/conventions.ts";
import type { HeadTie } from "../../architectures/ties.ts";
import { Fault } from "../../format/errors.ts";
import { quote } from "../../format/text.ts";
import type { Catalog } from "../../model/catalog.ts";
import type { ModelSource } from "../../model/model_source.ts";
import type { ComputedTensor } from "../derive.ts";
import type { AdapterChange } from "./change.ts";

/** One change of one adapter. */
export interface MergeStep {
  readonly change: AdapterChange;
  readonly strength: number;
  readonly adapter: Catalog;
  /** Whether that adapter has PEFT's `ensure_weight_tying`. */
  readonly isTying: boolean;
}

/**
 * Adjusts `steps` for a model whose head is tied to its embeddings. A change that PEFT applies to both is repeated for
 * each tied tensor. Any other change to one of them unties the two. Throws a `Fault`.
 */
export function followTie(
  steps: readonly MergeStep[],
  { embeddings, head, copies }: HeadTie,
): { steps: MergeStep[]; isUntied: boolean } {
  const targetsOf = (adapter: Catalog, names: readonly string[]): AdapterChange[] =>
    steps.filter((step) => step.adapter === adapter && names.includes(step.change.pieces[0].target)).map(({ change }) =>
      change
    );
  const hasOneSetOfTokens = (adapter: Catalog): boolean => {
    const lists = targetsOf(adapter, [embeddings, ...copies]).flatMap((change) =>
      "rows" in change ? [change.indices] : []
    );
    return lists.every((indices) => String(indices) === String(lists[0]));
  };
  // PEFT keeps the tie only with `ensure_weight_tying`, when it trains the same tokens in both layers, or when it
  // replaces the tensor that they share.
  const isJoint = ({ change, isTying, adapter }: MergeStep): boolean =>
    isTying || change.from.includes(".base_layer.") || ("rows" in change && hasOneSetOfTokens(adapter));
  const kindOf = ({ change }: MergeStep): string => Object.keys(change).join();
  const jointSteps = steps.filter((step) => step.change.pieces[0].target === embeddings && isJoint(step));
  const repeatsJointStep = (step: MergeStep): boolean =>
    copies.includes(step.change.pieces[0].target) && isJoint(step) &&
    jointSteps.some((joint) => joint.adapter === step.adapter && kindOf(joint) === kindOf(step));
  const own = steps.filter((step) => !repeatsJointStep(step));
  const isUntied = own.some((step) =>
    [embeddings, ...copies].includes(step.change.pieces[0].target) && !jointSteps.includes(step)
  );
  if (isUntied && head === undefined) {
    const detail = `they change ${quote(embeddings)} apart from the layers that are tied to it.`;
    throw new Fault(
      "unsupported-job",
      `${detail} Untying this model is not implemented, so merge with PEFT.`,
      embeddings,
    );
  }
  const copiesOf = (step: MergeStep): MergeStep[] =>
    copies.map((target) => ({ ...step, change: { ...step.change, pieces: [{ ...step.change.pieces[0], target }] } }));
  return { steps: own.flatMap((step) => jointSteps.includes(step) ? [step, ...copiesOf(step)] : step), isUntied };
}

/**
 * The new vocabulary size, if the adapters have resized the embeddings or the head. Throws a `Fault` if those disagree.
 */
export function vocabularyOf(values: ReadonlyMap<string, ComputedTensor>, base: ModelSource): number | undefined {
  const tables = [...values].filter(([name]) =>
    EMBEDDINGS_NAME.test(name) || HEAD_NAME.test(name.replace(/bias$/, "weight"))
  );
  const [grown, value] =
    tables.find(([name, { expression }]) => base.has(name) && base.info(name).shape[0] !== expression.shape[0]) ?? [];
  const rows = value?.expression.shape[0];
  const [odd] = tables.find(([, { expression }]) => expression.shape[0] !== rows) ?? [];
  if (grown === undefined || odd === undefined) return rows;
  throw new Fault("unsupported-job", `${quote(grown)} would have ${rows} rows, and ${quote(odd)} would not.`, odd);
}
