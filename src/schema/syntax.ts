import { isDtype } from "../format/dtype.ts";
import { UsageError } from "../format/errors.ts";
import { quote } from "../format/text.ts";
import type { Dimension, GroupSchema, RepeatSchema, Schema, TensorSchema } from "./types.ts";

const MAX_DEPTH = 100;
const NAME = /^[A-Za-z_]\w*$/;
const COUNT = /^[1-9]\d{0,14}$/;
const OPTIONS = ["$name", "$optional"];

/** A group may have a part that is called `shape`, but a part is never an array. */
export function isTensor(node: Schema): node is TensorSchema {
  return Array.isArray((node as TensorSchema).shape);
}

export function isRepeat(node: Schema): node is RepeatSchema {
  return "$repeat" in node;
}

/** The parts of a group, each with its key. */
export function partsOf(group: GroupSchema): [string, Schema][] {
  return Object.entries(group).filter(([key]) => !OPTIONS.includes(key)) as [string, Schema][];
}

/** The steps that a part adds to a name. */
export function stepsOf(key: string | undefined, { $name }: Schema): string[] {
  const step = $name === undefined ? key?.replace(/^\$\$/, "$") : $name;
  return typeof step === "string" ? [step] : [];
}

/** A dimension as a number and the names that multiply it. */
export function factorsOf(dimension: number | string): { constant: number; names: string[] } {
  if (typeof dimension === "number") return { constant: dimension, names: [] };
  const factors = dimension.split("*");
  return {
    constant: factors.filter((factor) => COUNT.test(factor)).reduce((product, factor) => product * +factor, 1),
    names: factors.filter((factor) => !COUNT.test(factor)),
  };
}

/** The names of all dimensions in a schema, those of its optional parts included. */
export function dimensionsIn(node: Schema, found: Set<string> = new Set()): Set<string> {
  const addNames = (dimension: Dimension): void => {
    if (dimension !== null) factorsOf(dimension).names.forEach((name) => found.add(name));
  };
  if (isTensor(node)) {
    node.shape.forEach(addNames);
  } else if (isRepeat(node)) {
    addNames(node.$repeat);
    dimensionsIn(node.$each, found);
  } else {
    for (const [, part] of partsOf(node)) dimensionsIn(part, found);
  }
  return found;
}

function isDimension(value: unknown): value is Dimension {
  if (typeof value === "string") return factorsOf(value).names.every((name) => NAME.test(name));
  return value === null || (Number.isSafeInteger(value) && value as number >= 0);
}

/** Throws a `TypeError` unless `value` is a schema. A misspelt option is refused, since it would weaken the check. */
export function checkSyntax(value: unknown, path: readonly string[] = []): asserts value is Schema {
  const need = (isMet: boolean, rule: string): void => {
    if (!isMet) throw new UsageError(`The schema${path.length > 0 ? ` at ${quote(path.join("."))}` : ""} ${rule}.`);
  };
  need(
    typeof value === "object" && value !== null && !Array.isArray(value),
    "must be a group, a repeat, or a tensor with a shape",
  );
  need(path.length <= MAX_DEPTH, `nests deeper than ${MAX_DEPTH} levels`);
  const node = value as Schema;
  const keys = Object.keys(node).filter((key) => !OPTIONS.includes(key));
  const allow = (isKnown: (key: string) => boolean): void => {
    const unknown = keys.find((key) => !isKnown(key));
    need(unknown === undefined, `has the unknown option ${quote(unknown ?? "")}`);
  };
  need(typeof (node.$name ?? "") === "string", "needs a string or null as its $name");
  need(typeof (node.$optional ?? false) === "boolean", "needs true or false as its $optional");
  if (isTensor(node)) {
    const dtypes = [node.dtype ?? "U8"].flat();
    allow((key) => ["dtype", "shape", "tiedTo"].includes(key));
    need(node.shape.every(isDimension), 'needs a shape of numbers, names, null, or products such as "3*width"');
    need(dtypes.length > 0 && dtypes.every(isDtype), "needs a dtype such as F32, or a list of them");
    need(typeof (node.tiedTo ?? "") === "string", "needs a tensor's name as its tiedTo");
  } else if (isRepeat(node)) {
    const count = node.$repeat;
    allow((key) => key === "$repeat" || key === "$each");
    need(
      typeof count === "string" ? NAME.test(count) : count !== null && isDimension(count),
      "needs a number or a name as its $repeat",
    );
    checkSyntax(node.$each, [...path, "$each"]);
  } else {
    allow((key) => !/^\$(?!\$)/.test(key));
    for (const [key, part] of partsOf(node)) checkSyntax(part, [...path, key]);
  }
}
