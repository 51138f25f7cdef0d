// Several adapters may each bring the same tensor whole, and a model can have only one of them.

import { quoteSome } from "../../format/text.ts";
import type { Unresolved } from "../../listing/part.ts";
import type { ComputedTensor } from "../derive.ts";
import { isWholeTensor } from "./apply_change.ts";
import type { ReplacementChange } from "./change.ts";
import type { MergeStep } from "./merge_step.ts";
import { equalToFirst } from "./tied_steps.ts";

type ReplacingStep = MergeStep & { readonly change: ReplacementChange };

/**
 * `steps` without those that would put the base's own tensor back over another adapter's. PEFT saves the frozen
 * embeddings and head of an adapter that has factors for either.
 */
export async function withoutFrozenCopies(
  steps: readonly MergeStep[],
  base: ReadonlyMap<string, ComputedTensor>,
  signal: AbortSignal | undefined,
): Promise<readonly MergeStep[]> {
  const replacing = replacingAmong(steps);
  if (new Set(replacing.map(({ adapter }) => adapter)).size < 2) return steps;
  const frozen = new Set<MergeStep>();
  for (const step of replacing.filter(({ change }) => !change.isOfHead)) {
    const own = base.get(step.change.pieces[0].target)?.expression;
    if (own && await areEqual(own, step.change.replacement, signal)) frozen.add(step);
  }
  return steps.filter((step) => !frozen.has(step));
}

/** A note for each adapter that has tensors for which a later one has other values. */
export async function overriddenNotes(steps: readonly MergeStep[], signal: AbortSignal | undefined): Promise<string[]> {
  const lost: ReplacingStep[] = [];
  for (const rivals of Map.groupBy(replacingAmong(steps), ({ change }) => change.pieces[0].target).values()) {
    const last = rivals.at(-1)!;
    for (const step of rivals.filter(({ adapter }) => adapter !== last.adapter)) {
      if (!await areEqual(last.change.replacement, step.change.replacement, signal)) lost.push(step);
    }
  }
  return Array.from(Map.groupBy(lost, ({ adapter }) => adapter), ([{ label }, own]) => {
    const names = quoteSome(own.map(({ change }) => change.pieces[0].target), 3);
    return `What ${label} has trained in ${names} is lost, since a later adapter has other values for all of that.`;
  });
}

function replacingAmong(steps: readonly MergeStep[]): ReplacingStep[] {
  return steps.filter((step): step is ReplacingStep =>
    "replacement" in step.change && step.change.pieces.length === 1 && isWholeTensor(step.change.pieces[0])
  );
}

async function areEqual(first: Unresolved, second: Unresolved, signal: AbortSignal | undefined): Promise<boolean> {
  return (await equalToFirst([first, second], (tensor) => tensor, signal)).length === 2;
}
