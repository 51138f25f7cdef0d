import { UsageError, UsageRangeError } from "../format/errors.ts";
import { formatShape, nearNames, quote } from "../format/text.ts";
import type { ModelSource } from "../model/model_source.ts";
import { expand, type SlotTree, type TensorSlot } from "./expand.ts";
import { checkSyntax, dimensionsIn, factorsOf } from "./syntax.ts";
import type { Dimension, Schema, SchemaOptions, SchemaProblem } from "./types.ts";

/** The most pairs of a missing and an unexpected name that are compared to suggest a near name. */
const MAX_HINT_WORK = 100_000;

/** How a model fits a schema. */
export interface SchemaMatch {
  readonly tree: SlotTree;
  readonly slots: readonly TensorSlot[];
  readonly dimensions: ReadonlyMap<string, number>;
  readonly problems: readonly SchemaProblem[];
}

/** Compares a model's headers with a schema. Throws a `Fault`. */
export function match(model: ModelSource, schema: Schema, options: SchemaOptions): SchemaMatch {
  checkSyntax(schema);
  const dimensions = new Map(
    Object.entries(options.dimensions ?? {}).filter((pair): pair is [string, number] => pair[1] !== undefined),
  );
  const known = dimensionsIn(schema);
  for (const name of Object.keys(options.dimensions ?? {})) {
    if (known.has(name)) continue;
    throw new UsageError(`The schema has no dimension ${quote(name)}. It has: ${[...known].join(", ") || "none"}.`);
  }
  for (const [name, value] of dimensions) {
    if (!Number.isSafeInteger(value) || value < 0) {
      throw new UsageRangeError(`The dimension ${name} must be a whole number, not ${value}.`);
    }
  }
  const { tree, slots } = expand(schema, model, dimensions);
  const { allowUnexpected = false } = options;
  const filled = slots.filter(({ filledBy }) => filledBy !== undefined);
  const open = solve(usesIn(filled, model), dimensions);
  const used = new Set(filled.map(({ filledBy }) => filledBy));
  const missing = slots.filter(({ filledBy }) => filledBy === undefined);
  const others = [...model.keys().filter((name) => !used.has(name))];
  const hintFor = (name: string): string => {
    const [near] = missing.length * others.length <= MAX_HINT_WORK ? nearNames(name, others) : [];
    return near === undefined ? "" : ` Is it ${quote(near)}?`;
  };
  const problems = [
    ...missing.map(({ name }): SchemaProblem => ({
      kind: "missing",
      name,
      detail: `${quote(name)} is missing.${hintFor(name)}`,
    })),
    ...filled.flatMap((slot) => misfitOf(slot, model, dimensions)),
    ...others.filter((name) => typeof allowUnexpected === "function" ? !allowUnexpected(name) : !allowUnexpected)
      .map((name): SchemaProblem => ({ kind: "unexpected", name, detail: `${quote(name)} is not in the schema.` })),
  ];
  if (problems.length === 0 && open.length > 0) {
    throw new UsageError(
      `The shapes do not settle the dimensions ${open.join(", ")}. Give enough of them in dimensions.`,
    );
  }
  return { tree, slots, dimensions, problems };
}

/** For each dimension of the schema, such as `3*width`: the lengths found there, and how many tensors have each. */
type LengthCounts = Map<string, Map<number, number>>;

function usesIn(slots: readonly TensorSlot[], model: ModelSource): LengthCounts {
  const uses: LengthCounts = new Map();
  for (const { schema, filledBy } of slots) {
    const { shape } = model.info(filledBy!);
    if (shape.length !== schema.shape.length) continue;
    for (const [axis, dimension] of schema.shape.entries()) {
      if (typeof dimension !== "string") continue;
      const counts = uses.get(dimension) ?? new Map<number, number>();
      uses.set(dimension, counts.set(shape[axis], (counts.get(shape[axis]) ?? 0) + 1));
    }
  }
  return uses;
}

/**
 * Sets each named dimension to the value that most tensors agree on, so that the tensor which differs is the one reported.
 * Returns the names that remain unknown.
 */
function solve(uses: LengthCounts, dimensions: Map<string, number>): string[] {
  for (;;) {
    const votes = new Map<string, Map<number, number>>();
    const open = new Set<string>();
    for (const [dimension, counts] of uses) {
      const { known, unknown } = evaluate(dimension, dimensions);
      const [name] = unknown;
      unknown.forEach((one) => open.add(one));
      if (new Set(unknown).size !== 1) continue;
      for (const [length, count] of counts) {
        const value = Math.round((length / known) ** (1 / unknown.length));
        const tally = votes.get(name) ?? new Map<number, number>();
        if (known * value ** unknown.length === length) {
          votes.set(name, tally.set(value, (tally.get(value) ?? 0) + count));
        }
      }
    }
    if (votes.size === 0) return [...open];
    for (const [name, tally] of votes) {
      dimensions.set(
        name,
        [...tally].reduce((best, other) => other[1] > best[1] ? other : best)[0],
      );
    }
  }
}

function evaluate(
  dimension: number | string,
  dimensions: ReadonlyMap<string, number>,
): { known: number; unknown: string[] } {
  const { constant, names } = factorsOf(dimension);
  return {
    known: names.reduce((product, name) => product * (dimensions.get(name) ?? 1), constant),
    unknown: names.filter((name) => !dimensions.has(name)),
  };
}

function misfitOf(
  { name, schema, filledBy }: TensorSlot,
  model: ModelSource,
  dimensions: ReadonlyMap<string, number>,
): SchemaProblem[] {
  const { dtype, shape } = model.info(filledBy!);
  const dtypes = [schema.dtype ?? dtype].flat();
  const fits = (dimension: Dimension, axis: number): boolean => {
    if (dimension === null) return true;
    const { known, unknown } = evaluate(dimension, dimensions);
    // If just one name is still unknown here, no whole value of it fitted any length, so this is a mismatch.
    return unknown.length === 0 || known === 0
      ? shape[axis] === known
      : new Set(unknown).size > 1 && shape[axis] % known === 0;
  };
  if (dtypes.includes(dtype) && shape.length === schema.shape.length && schema.shape.every(fits)) return [];
  const wanted = schema.shape.map((dimension) => {
    if (typeof dimension !== "string") return dimension ?? "any";
    const { known, unknown } = evaluate(dimension, dimensions);
    return unknown.length > 0 ? dimension : `${dimension} = ${known}`;
  });
  const subject = filledBy === name ? quote(name) : `${quote(name)}, tied to ${quote(filledBy!)},`;
  const detail = `${subject} is ${dtype} ${formatShape(shape)}, not ${dtypes.join(" or ")} [${wanted.join(", ")}].`;
  return [{ kind: "misshapen", name, detail }];
}
