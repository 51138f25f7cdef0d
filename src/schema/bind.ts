import { JOB_OPTIONS, jobOf, type JobOptions } from "../engine/job_options.ts";
import { explain, Fault, UsageError } from "../format/errors.ts";
import { checkOptions, type Known } from "../format/options.ts";
import type { Model } from "../model/model.ts";
import { contentsOf, type ModelSource } from "../model/model_source.ts";
import type { Tensor } from "../tensor/tensor.ts";
import { Slot, type Tree } from "./expand.ts";
import { type Match, match } from "./match.ts";
import { checkSyntax } from "./syntax.ts";
import type { Bound, Schema, SchemaOptions, SchemaProblem } from "./types.ts";

/** A message of more lines than this helps nobody. `checkSchema` gives them all. */
const MAX_LISTED = 1000;

/** The names of the options of a match. */
export const SCHEMA_OPTIONS: Known<SchemaOptions> = { dimensions: true, allowUnexpected: true };

/** Checks a schema, and returns it with the exact type from which `bind` works out the type of its result. */
export function defineSchema<const S extends Schema>(schema: S): S {
  checkSyntax(schema);
  return schema;
}

/** Every way in which a model differs from a schema, from its headers alone. Empty if it fits. */
export function checkSchema(model: ModelSource, schema: Schema, options: SchemaOptions = {}): readonly SchemaProblem[] {
  checkOptions("checkSchema()", options, SCHEMA_OPTIONS);
  return explaining(model, () => match(model, schema, options).problems);
}

/**
 * Gives a model's tensors as views, in the structure of a schema and with its types. If the model does not fit, it throws
 * `schema-mismatch` with every missing, unexpected and misshapen tensor, before any is read.
 *
 * ```ts
 * import assert from "node:assert/strict";
 * import { deserialize, serialize, Tensor } from "@tensorfile/tensorfile/core";
 *
 * const model = deserialize(serialize({ "h.0.bias": new Tensor("F32", [2], new Float32Array([1, 2])) }));
 * const { weights, dimensions } = bind(model, {
 *   h: { $repeat: "layers", $each: { bias: { dtype: "F32", shape: ["width"] } } },
 * });
 * assert.deepEqual([weights.h[0].bias.data[1], dimensions.layers, dimensions.width], [2, 1, 2]);
 * ```
 */
export function bind<const S extends Schema>(model: Model, schema: S, options: SchemaOptions = {}): Bound<S> {
  if (typeof model?.get !== "function") {
    throw new UsageError("bind() takes a Model. For a selection or a URL, use bindCopies().");
  }
  checkOptions("bind()", options, SCHEMA_OPTIONS);
  return boundOf(insist(model, schema, options), (name) => model.get(name));
}

/** Like {@linkcode bind}, with copies that are read on all cores. It takes a selection or a remote model too. */
export async function bindCopies<const S extends Schema>(
  model: ModelSource,
  schema: S,
  options: SchemaOptions & JobOptions = {},
): Promise<Bound<S>> {
  checkOptions("bindCopies()", options, { ...SCHEMA_OPTIONS, ...JOB_OPTIONS });
  const matched = insist(model, schema, options);
  const tensors = await model.read({ names: matched.slots.map(({ filledBy }) => filledBy!), ...jobOf(options) });
  return boundOf(matched, (name) => tensors.get(name)!);
}

/** The fault for a model with `problems`, each on a line of its own. */
export function mismatchOf(problems: readonly SchemaProblem[]): Fault {
  const counts = Array.from(Map.groupBy(problems, ({ kind }) => kind), ([kind, some]) => `${some.length} ${kind}`);
  const lines = problems.slice(0, MAX_LISTED).map(({ detail }) => detail);
  if (problems.length > MAX_LISTED) lines.push(`And ${problems.length - MAX_LISTED} more.`);
  return new Fault(
    "schema-mismatch",
    [`its tensors do not fit the schema (${counts.join(", ")}):`, ...lines].join("\n  "),
  );
}

function explaining<T>(model: ModelSource, run: () => T): T {
  const { catalog } = contentsOf(model);
  try {
    return run();
  } catch (error) {
    throw explain("use", error, catalog);
  }
}

function insist(model: ModelSource, schema: Schema, options: SchemaOptions): Match {
  return explaining(model, () => {
    const matched = match(model, schema, options);
    if (matched.problems.length > 0) throw mismatchOf(matched.problems);
    return matched;
  });
}

function boundOf<S>({ tree, dimensions }: Match, tensorOf: (name: string) => Tensor): Bound<S> {
  const build = (node: Tree): unknown => {
    if (node instanceof Slot) return tensorOf(node.filledBy!);
    return node instanceof Map
      ? Object.fromEntries(Array.from(node, ([key, part]) => [key, build(part)]))
      : node?.map(build);
  };
  return { weights: build(tree), dimensions: Object.fromEntries(dimensions) } as Bound<S>;
}
