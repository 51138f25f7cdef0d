// An adapter may bring the head for a task, such as a classifier. The merged model is then of that head's class.

import type { Architecture } from "../../architectures/architecture.ts";
import { classForTask, classNamed, type ModelClass, statedClass } from "../../architectures/classes.ts";
import type { Config } from "../../architectures/lookup.ts";
import { Fault } from "../../format/errors.ts";
import { membersOf } from "../../format/json.ts";
import { counted, quoteSome } from "../../format/text.ts";
import type { ComputedTensor } from "../derive.ts";
import type { BaseLayers } from "./layer_finder.ts";
import type { MergeStep } from "./merge_step.ts";

/** The class that an adapter was trained with. */
export interface TaskHead {
  readonly modelClass: ModelClass;
  /** Whether a tensor lies in a module that this class has and the base lacks. */
  isNew(name: string): boolean;
}

/** The class that the `settings` of a PEFT adapter name, by their task or outright, if the base's type has it. */
export function taskHeadOf(settings: Config, { tensors, architecture }: BaseLayers): TaskHead | undefined {
  if (!architecture) return undefined;
  const modelClass = classForTask(architecture, settings.get("task_type")) ??
    classNamed(architecture, membersOf(settings.get("auto_mapping")).get("base_model_class"));
  if (!modelClass) return undefined;
  const missing = modelClass.modulesMissingFrom([...tensors.keys()].flatMap((name) => architecture.rename(name).names));
  return { modelClass, isNew: (name) => missing.some((module) => modelClass.isIn(module, name)) };
}

/** The class whose head the adapters bring, if any. Throws a `Fault` if they bring several. */
export function headClassOf(steps: readonly MergeStep[]): ModelClass | undefined {
  const heads = steps.filter(({ change }) => change.isOfHead);
  const name = heads[0]?.change.trainedAs?.name;
  const rival = heads.find(({ change }) => change.trainedAs!.name !== name);
  if (!rival) return heads[0]?.change.trainedAs;
  throw new Fault(
    "unsupported-job",
    `${heads[0].adapter.label} has the head of a ${name}, and ${rival.adapter.label} that of a ` +
      `${rival.change.trainedAs!.name}. A model has only one.`,
  );
}

/** A warning for adapters that bring no head, if one was trained with a head that the model does not have. */
export function headlessNotes(steps: readonly MergeStep[], baseConfig: Config): string[] {
  const step = steps.find(({ change }) =>
    change.trainedAs?.isForTask && change.trainedAs.name !== statedClass(baseConfig)
  );
  if (!step) return [];
  return [
    `${step.adapter.label} was trained as a ${
      step.change.trainedAs!.name
    } but did not save that head, so the model keeps its class.`,
  ];
}

/** What `giveHead` needs to know. */
export interface HeadChange {
  readonly modelClass: ModelClass;
  readonly architecture: Architecture;
  readonly baseConfig: Config;
  /** The `config.json` beside the adapter that brings the head, which may name the labels. */
  readonly adapterConfig: Config;
  /** The names of the tensors that the adapters have replaced or added. */
  readonly replaced: readonly string[];
  /** The names that the base had. */
  readonly baseNames: ReadonlySet<string>;
}

/**
 * Turns the merged `values` into a model of the head's class, in place. Gives what to set in its configuration, and
 * notes. Throws a `Fault`.
 */
export function giveHead(
  values: Map<string, ComputedTensor>,
  head: HeadChange,
): { config: Record<string, unknown>; notes: string[] } {
  const { modelClass, architecture, baseConfig } = head;
  const config: Record<string, unknown> = {};
  const notes: string[] = [];
  const isOtherClass = statedClass(baseConfig) !== modelClass.name;
  const count = labelCountOf(values, head);
  if (isOtherClass) {
    const dropped = dropOtherHeads(values, head);
    checkComplete([...values.keys()].flatMap((name) => architecture.rename(name).names), modelClass);
    movePrefix(values, head);
    config.architectures = [modelClass.name];
    notes.push(`The model is now a ${modelClass.name}.`);
    if (dropped.length > 0) notes.push(`Dropped ${quoteSome(dropped, 3)}, which that class does not have.`);
  }
  if (count === undefined) return { config, notes };

  const given = labelsIn(head.adapterConfig);
  const isGiven = given.length === count;
  if (!isGiven && !isOtherClass && labelsIn(baseConfig).length === count) return { config, notes };
  const labels = isGiven ? given : Array.from({ length: count }, (_, index) => `LABEL_${index}`);
  config.id2label = { ...labels };
  config.label2id = Object.fromEntries(labels.map((label, index) => [label, index]));
  for (const key of ["num_labels", "_num_labels"].filter((key) => baseConfig.has(key))) config[key] = count;
  // transformers infers the kind of loss from the labels, unless this is left from the old head.
  if (baseConfig.has("problem_type")) config.problem_type = head.adapterConfig.get("problem_type") ?? null;
  const naming = isGiven
    ? "named as in the configuration beside the adapter"
    : "to be named in id2label of config.json";
  notes.push(`The head has ${counted(count, "label")}, ${naming}.`);
  return { config, notes };
}

function labelsIn(config: Config): string[] {
  return Array.from(membersOf(config.get("id2label")).values(), String);
}

function labelCountOf(values: ReadonlyMap<string, ComputedTensor>, head: HeadChange): number | undefined {
  const counts = new Map<number, string>();
  for (const [name, { expression }] of values) {
    const extra = head.modelClass.extraLabelsOf(head.architecture.rename(name).names[0]);
    const isKept = head.replaced.includes(name) || statedClass(head.baseConfig) === head.modelClass.name;
    if (extra !== undefined && isKept) counts.set(expression.shape[0] - extra, name);
  }
  if (counts.size <= 1) return counts.keys().next().value;
  throw new Fault("unsupported-job", `${quoteSome([...counts.values()])} would have different numbers of labels.`);
}

/** Drops what the new class lacks, and what is left of the old class's output layer. */
function dropOtherHeads(values: Map<string, ComputedTensor>, head: HeadChange): string[] {
  const { modelClass, architecture, replaced } = head;
  const oldClass = classNamed(architecture, statedClass(head.baseConfig));
  const dropped = [...values.keys()].filter((name) => {
    const [loaded] = architecture.rename(name).names;
    return !replaced.includes(name) && (modelClass.lacks(loaded) || oldClass?.extraLabelsOf(loaded) !== undefined);
  });
  for (const name of dropped) values.delete(name);
  return dropped;
}

function checkComplete(names: readonly string[], modelClass: ModelClass): void {
  // Whether a head has a bias is a setting.
  const missing = modelClass.modulesMissingFrom(names).filter((module) => !module.endsWith(".bias"));
  if (missing.length === 0) return;
  throw new Fault(
    "unsupported-job",
    `a ${modelClass.name} needs ${quoteSome(missing)}, which neither the base nor the adapter has. Training gave ` +
      "it random weights, and those are lost unless it is among the modules_to_save.",
  );
}

/** Gives the names of the bare model the prefix of the new class, since older loaders cannot mix both forms. */
function movePrefix(values: Map<string, ComputedTensor>, { modelClass, architecture, baseNames }: HeadChange): void {
  const starts = [...baseNames].map((name) => modelClass.startOf(architecture.rename(name).renamed));
  const oldStart = starts.find(Boolean) ?? "";
  if (oldStart === modelClass.start) return;
  const entries = [...values];
  values.clear();
  for (const [name, value] of entries) {
    const isOfBareModel = baseNames.has(name) && name.startsWith(oldStart) &&
      modelClass.extraLabelsOf(name) === undefined;
    values.set(isOfBareModel ? modelClass.start + name.slice(oldStart.length) : name, value);
  }
}
