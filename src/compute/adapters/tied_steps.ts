// What adapters do to layers that share a tensor, such as a head and the embeddings that it is tied to.

import type { TiedGroup } from "../../architectures/ties.ts";
import { areIdentical } from "../../engine/scan.ts";
import { Fault } from "../../format/errors.ts";
import { quote } from "../../format/text.ts";
import { resolve, type Unresolved } from "../../listing/part.ts";
import { type ComputedTensor, rounded } from "../derive.ts";
import type { AdapterChange, ReplacementChange } from "./change.ts";
import type { MergeStep } from "./merge_step.ts";

/** The steps of a merge once they follow the base's ties. */
export interface TiedSteps {
  readonly steps: readonly MergeStep[];
  /** Whether some layers that were tied now differ. */
  readonly isUntied: boolean;
}

/**
 * Repeats each change to a shared tensor for all layers of its group. Any other change to one of them unties the
 * model. `values` has the base's tensors, and one for each layer that is not stored. Throws a `Fault`.
 */
export async function followTies(
  given: readonly MergeStep[],
  groups: readonly TiedGroup[],
  { values, signal }: { values: ReadonlyMap<string, ComputedTensor>; signal?: AbortSignal },
): Promise<TiedSteps> {
  let steps = given;
  let isUntied = false;
  for (const group of groups) {
    const all = [...group.stored, ...group.unstored];
    if (!steps.some((step) => all.includes(targetOf(step)))) continue;
    // transformers does not tie tensors that a checkpoint stores with different values.
    const stored = await equalToFirst(group.stored, (name) => values.get(name)!.expression, signal);
    const members = [...stored, ...group.unstored];
    const isMember = (step: MergeStep): boolean => members.includes(targetOf(step));
    const replacements = new Map<MergeStep, MergeStep[]>();
    for (const own of Map.groupBy(steps.filter(isMember), ({ adapter }) => adapter).values()) {
      for (const alike of Map.groupBy(own, kindOf).values()) {
        const shared = await sharedAmong(alike, group, signal);
        const apart = alike.filter((step) => !shared.includes(step));
        const targets = members.filter((name) => !apart.some((step) => targetOf(step) === name));
        for (const step of shared) replacements.set(step, step === shared[0] ? repeated(step, targets) : []);
        if (apart.length > 0 && group.isIncomplete) throw cannotUntie(targetOf(apart[0]));
        isUntied ||= apart.length > 0 && members.length > 1;
      }
    }
    steps = steps.flatMap((step) => replacements.get(step) ?? step);
  }
  return { steps, isUntied };
}

/**
 * Whether a layer among `added` has other values than those that its new class ties it to. If so, `values` gets the
 * tensors that an untied model must store.
 */
export async function untieAdded(
  values: Map<string, ComputedTensor>,
  groups: readonly TiedGroup[],
  { added, signal }: { added: readonly string[]; signal?: AbortSignal },
): Promise<boolean> {
  let isUntied = false;
  for (const { stored } of groups.filter(({ stored }) => stored.some((name) => added.includes(name)))) {
    const equal = await equalToFirst(stored, (name) => values.get(name)!.expression, signal);
    isUntied ||= equal.length < stored.length;
  }
  for (const { stored: [source], unstored } of isUntied ? groups : []) {
    for (const name of unstored) values.set(name, values.get(source)!);
  }
  return isUntied;
}

function targetOf({ change }: MergeStep): string {
  return change.pieces[0].target;
}

function kindOf({ change }: MergeStep): string {
  return ["replacement", "rows", "delta"].find((kind) => kind in change)!;
}

function repeated(step: MergeStep, targets: readonly string[]): MergeStep[] {
  return targets.map((target) => ({
    ...step,
    change: { ...step.change, pieces: [{ ...step.change.pieces[0], target }] },
  }));
}

/** Of one adapter's steps of one kind: those that are one change to the shared tensor. The one to repeat comes first. */
async function sharedAmong(steps: readonly MergeStep[], group: TiedGroup, signal?: AbortSignal): Promise<MergeStep[]> {
  const isOfEmbeddings = (step: MergeStep): boolean => group.embeddings.includes(targetOf(step));
  const shared = steps.filter(({ change }) => change.isShared)
    .sort((a, b) => Number(isOfEmbeddings(b)) - Number(isOfEmbeddings(a)));
  if (shared.length === 0) return [];
  const { change: first } = shared[0];
  if ("replacement" in first) {
    return await equalToFirst(shared, ({ change }) => (change as ReplacementChange).replacement, signal);
  }
  if (!isOfEmbeddings(shared[0])) return [];
  // PEFT keeps trainable tokens apart if a head has other ones than its embeddings.
  const tokensOf = (change: AdapterChange): string => "indices" in change ? String(change.indices) : "";
  return shared.every(({ change }) => tokensOf(change) === tokensOf(first)) ? shared : [];
}

/** The first of `items`, and those whose tensor has the same values as its. */
export async function equalToFirst<T>(
  items: readonly T[],
  tensorOf: (item: T) => Unresolved,
  signal: AbortSignal | undefined,
): Promise<T[]> {
  const first = tensorOf(items[0]);
  const rest = items.slice(1).filter((item) => String(tensorOf(item).shape) === String(first.shape));
  const inDtype = (tensor: Unresolved): Unresolved =>
    tensor.dtype === first.dtype ? tensor : rounded(tensor, first.dtype, "");
  const others = rest.map((item) => resolve(inDtype(tensorOf(item))));
  const areSame = await areIdentical(others.map(() => resolve(first)), others, { signal });
  return [items[0], ...rest.filter((_, i) => areSame[i])];
}

function cannotUntie(name: string): Fault {
  return new Fault(
    "unsupported-job",
    `they change ${quote(name)} apart from the layers that are tied to it, whose names are not known for this ` +
      "model_type. Merge with PEFT.",
    name,
  );
}
