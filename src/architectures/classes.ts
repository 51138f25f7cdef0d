// The classes of a model type, which have one bare model in common and differ in their heads.

import type { Architecture } from "./architecture.ts";
import type { Config } from "./lookup.ts";
import { type ClassRow, templateOf } from "./row.ts";

/** The endings of the classes for which PEFT trains and saves a head, by its `task_type`. */
const TASK_CLASSES: ReadonlyMap<unknown, string> = new Map([
  ["SEQ_CLS", "ForSequenceClassification"],
  ["TOKEN_CLS", "ForTokenClassification"],
  ["QUESTION_ANS", "ForQuestionAnswering"],
]);

/** One class of transformers, such as `BertForTokenClassification`. Its methods take names after loading. */
export class ModelClass {
  readonly name: string;
  /** What the names of the bare model start with in this class: a step and a dot, or nothing. */
  readonly start: string;
  readonly #row: ClassRow;
  readonly #lacking: readonly string[];
  readonly #starts: readonly string[];

  constructor(name: string, row: ClassRow, all: readonly ClassRow[]) {
    this.name = name;
    this.start = row.prefix && `${row.prefix}.`;
    this.#row = row;
    this.#lacking = all.flatMap(({ modules }) => modules).filter((module) => !row.modules.includes(module));
    this.#starts = all.flatMap(({ prefix }) => prefix ? `${prefix}.` : []);
  }

  /** Whether it is the class for one of the tasks that PEFT saves a head for. */
  get isForTask(): boolean {
    return TASK_CLASSES.values().some((ending) => this.name.includes(ending));
  }

  /** Whether a tensor belongs only to other classes of the type. */
  lacks(name: string): boolean {
    return this.#lacking.some((module) => this.isIn(module, name));
  }

  /** Of the modules that another class lacks, such as a head: those that this one has, and none of `names` is in. */
  modulesMissingFrom(names: readonly string[]): string[] {
    return this.#row.modules.filter((module) => !names.some((name) => this.isIn(module, name)));
  }

  /** For the weight or the bias of a layer that has an output for each label: the number of its further outputs. */
  extraLabelsOf(name: string): number | undefined {
    const layer = this.#bare(name).replace(/\.bias$/, "");
    return new Map(Object.entries(this.#row.labels ?? {})).get(layer);
  }

  /** Whether a tensor lies in one of the modules of the table. */
  isIn(module: string, name: string): boolean {
    return `${this.#bare(name)}.`.startsWith(`${module}.`);
  }

  /** The start that `name` has from any class of the type. */
  startOf(name: string): string {
    return this.#starts.find((start) => name.startsWith(start)) ?? "";
  }

  #bare(name: string): string {
    return templateOf(name.slice(this.startOf(name).length));
  }
}

function classesOf({ row: { classStem, classes } }: Architecture): ModelClass[] {
  return Object.entries(classes).map(([rest, row]) => new ModelClass(classStem + rest, row, Object.values(classes)));
}

/** The class of this name, if the type has it. */
export function classNamed(architecture: Architecture, name: unknown): ModelClass | undefined {
  return classesOf(architecture).find((each) => each.name === name);
}

/** The class that PEFT trains for a `task_type` that has a head of its own. */
export function classForTask(architecture: Architecture, task: unknown): ModelClass | undefined {
  const ending = TASK_CLASSES.get(task);
  return ending === undefined ? undefined : classesOf(architecture).find(({ name }) => name.includes(ending));
}

/** The name of the class that a configuration gives. */
export function statedClass(config: Config): string | undefined {
  const classes = config.get("architectures");
  return Array.isArray(classes) && classes.length > 0 ? String(classes[0]) : undefined;
}
