// From a schema to the names that one model must have.
import { Fault } from "../format/errors.ts";
import type { ModelSource } from "../model/model_source.ts";
import { isRepeat, isTensor, partsOf, stepsOf } from "./syntax.ts";
import type { RepeatSchema, Schema, TensorSchema } from "./types.ts";

/** Bounds the list of what is missing, which a few names with large numbers could make endless. */
const MAX_MISSING = 1_000_000;
const MAX_PREFIX_LENGTH = 1024;

/** One tensor of a schema, with its name. */
export class TensorSlot {
  readonly name: string;
  readonly schema: TensorSchema;
  /** The tensor of the model that fills it: its own, or the one that it is tied to. */
  filledBy: string | undefined;

  constructor(name: string, schema: TensorSchema) {
    this.name = name;
    this.schema = schema;
  }
}

/** A schema with its repeats spelled out, and without the optional parts that the model lacks. */
export type SlotTree = TensorSlot | undefined | SlotTree[] | Map<string, SlotTree>;

/** Spells `schema` out for `model`. The counts of repeats go into `dimensions`. Throws a `Fault`. */
export function expand(
  schema: Schema,
  model: ModelSource,
  dimensions: Map<string, number>,
): { tree: SlotTree; slots: TensorSlot[] } {
  const slots: TensorSlot[] = [];
  let numbers: Map<string, Set<number>> | undefined;
  let visits = 0;

  function countOf({ $repeat: count }: RepeatSchema, steps: readonly string[], isOptional: boolean): number {
    if (typeof count === "number") return count;
    numbers ??= numbersByPrefix(model);
    const found = numbers.get(steps.map((step) => `${step}.`).join(""));
    if (!found) return dimensions.get(count) ?? (isOptional ? 0 : 1);
    // A small gap in the numbers means missing layers. A number far past the others is reported as unexpected instead.
    const last = found.values().filter((number) => number <= 2 * found.size + 8).reduce((a, b) => Math.max(a, b), 0);
    if (!dimensions.has(count)) dimensions.set(count, last + 1);
    return dimensions.get(count)!;
  }

  function visit(node: Schema, key: string | undefined, outer: readonly string[]): SlotTree {
    if (++visits > 10 * model.size + MAX_MISSING) {
      throw new Fault("schema-mismatch", `it lacks over ${MAX_MISSING} of the parts that the schema describes.`);
    }
    const steps = [...outer, ...stepsOf(key, node)];
    const first = slots.length;
    let tree: SlotTree;
    if (isTensor(node)) {
      const slot = new TensorSlot(steps.join("."), node);
      slot.filledBy = [slot.name, node.tiedTo].find((name) => name !== undefined && model.has(name));
      slots.push(slot);
      tree = slot;
    } else if (isRepeat(node)) {
      tree = [];
      const count = countOf(node, steps, node.$optional === true);
      for (let i = 0; i < count; i++) {
        tree.push(visit(node.$each, undefined, [...steps, String(i)]));
      }
    } else {
      tree = new Map(partsOf(node).map(([key, part]) => [key, visit(part, key, steps)]));
    }
    if (!node.$optional || slots.slice(first).some(({ filledBy }) => filledBy !== undefined)) return tree;
    slots.length = first;
  }

  const tree = visit(schema, undefined, []);
  const twins = new Map(
    slots.filter(({ name, schema }) => schema.tiedTo && model.has(name)).map((slot) => [slot.schema.tiedTo, slot.name]),
  );
  for (const slot of slots) {
    slot.filledBy ??= twins.get(slot.name) ?? (slot.schema.tiedTo && twins.get(slot.schema.tiedTo));
  }
  return { tree, slots };
}

/** For each start of a name, up to and with a dot, the numbers that follow it as a whole step. */
function numbersByPrefix(model: ModelSource): Map<string, Set<number>> {
  const numbers = new Map<string, Set<number>>();
  for (const name of model.keys()) {
    for (const { 0: digits, index } of name.matchAll(/(?<=^|\.)(?:0|[1-9]\d{0,8})(?=\.|$)/g)) {
      if (index > MAX_PREFIX_LENGTH) break;
      const prefix = name.slice(0, index);
      numbers.set(prefix, (numbers.get(prefix) ?? new Set<number>()).add(Number(digits)));
    }
  }
  return numbers;
}
