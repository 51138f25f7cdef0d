import { JOB_OPTIONS, jobOf, type JobOptions } from "../engine/job_options.ts";
import { explain, Fault } from "../format/errors.ts";
import { checkOptions, type Known, mustBe } from "../format/options.ts";
import { quote } from "../format/text.ts";
import { modelOver } from "../model/in_memory.ts";
import { contentsOf, type ModelSource } from "../model/model_source.ts";
import { currentBytes, Tensor } from "../tensor/tensor.ts";
import { keyPaths } from "../write/nested.ts";
import { type SlotTree, TensorSlot } from "./expand.ts";
import { match, type SchemaMatch } from "./match.ts";
import { checkSyntax, isRepeat, stepsOf } from "./syntax.ts";
import type { Bound, GroupSchema, Schema, SchemaOptions, SchemaProblem } from "./types.ts";

/** A message of more lines than this helps nobody. `checkSchema` gives them all. */
const MAX_LISTED = 1000;

/** A model, a selection, or the result of `read`. */
export type Bindable = ModelSource | ReadonlyMap<string, Tensor>;

/** The names of the options of a match. */
export const SCHEMA_OPTIONS: Known<SchemaOptions> = { dimensions: true, allowUnexpected: true };

/** Checks a schema, and returns it with the exact type from which `bind` works out the type of its result. */
export function defineSchema<const S extends Schema>(schema: S): S {
  checkSyntax(schema);
  return schema;
}

/** Every way in which a model differs from a schema, from its headers alone. Empty if it fits. */
export function checkSchema(source: Bindable, schema: Schema, options: SchemaOptions = {}): readonly SchemaProblem[] {
  checkOptions("checkSchema()", options, SCHEMA_OPTIONS);
  const model = modelOf(source);
  return explaining(model, () => match(model, schema, options).problems);
}

/**
 * Gives the tensors of a model, a selection or a `read`, without copying them, in the structure of a schema and with its
 * types. If the model does not fit, it throws `schema-mismatch` with every missing, unexpected and misshapen tensor,
 * before any is read.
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
export function bind<const S extends Schema>(source: Bindable, schema: S, options: SchemaOptions = {}): Bound<S> {
  checkOptions("bind()", options, SCHEMA_OPTIONS);
  const model = modelOf(source);
  return boundOf(schema, requireMatch(model, schema, options), (name) => model.get(name));
}

/**
 * Like {@linkcode bind}, with copies that are read on all cores. It takes a remote model too.
 *
 * That suits swapping a model under a running service. A request keeps the weights that it began with, so both models are
 * in memory for a while. `bind` would swap at once and copy nothing, but the first requests would wait for the disk, and
 * the files must then be replaced only by `save` or a rename, never rewritten in place as `cp` does.
 *
 * ```ts
 * import { defineSchema, open } from "@tensorfile/tensorfile";
 *
 * const schema = defineSchema({ table: { $name: "wte.weight", dtype: "F32", shape: ["vocabulary", "width"] } });
 *
 * async function load(path: string, width?: number) {
 *   using model = open(path);
 *   return await bindCopies(model, schema, { allowUnexpected: true, dimensions: { width } });
 * }
 *
 * let current = await load("step-1000");
 * let queue = Promise.resolve();
 *
 * // Swaps take turns, so that a slow one cannot undo a later one. If one fails, the old weights stay.
 * function swap(path: string): Promise<void> {
 *   queue = queue.catch(() => {}).then(async () => {
 *     current = await load(path, current.dimensions.width);
 *   });
 *   return queue;
 * }
 *
 * async function handle(request: Request): Promise<Response> {
 *   const { weights } = current; // once for each request
 *   return new Response(weights.table.take(await request.json()).bytes);
 * }
 *
 * const answer = handle(new Request("http://localhost/", { method: "POST", body: "[0, 5]" }));
 * await swap("step-2000");
 * console.log((await answer).status);
 * ```
 */
export async function bindCopies<const S extends Schema>(
  source: Bindable,
  schema: S,
  options: SchemaOptions & JobOptions = {},
): Promise<Bound<S>> {
  checkOptions("bindCopies()", options, { ...SCHEMA_OPTIONS, ...JOB_OPTIONS });
  const model = modelOf(source);
  const matched = requireMatch(model, schema, options);
  const tensors = await model.read({ names: matched.slots.map(({ filledBy }) => filledBy!), ...jobOf(options) });
  return boundOf(schema, matched, (name) => tensors.get(name)!);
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

function modelOf(source: Bindable): ModelSource {
  if (!(source instanceof Map)) return source as ModelSource;
  const entries = Array.from(source, ([name, tensor]) => {
    if (!(tensor instanceof Tensor)) throw mustBe(`The value of ${quote(String(name))}`, "a Tensor", tensor);
    return {
      name,
      dtype: tensor.dtype,
      shape: tensor.shape,
      byteOffset: 0,
      byteLength: currentBytes(tensor).length,
      tensor,
    };
  });
  return modelOver("the tensors", new Uint8Array(), entries);
}

function explaining<T>(model: ModelSource, run: () => T): T {
  const { catalog } = contentsOf(model);
  try {
    return run();
  } catch (error) {
    throw explain("use", error, catalog);
  }
}

function requireMatch(model: ModelSource, schema: Schema, options: SchemaOptions): SchemaMatch {
  return explaining(model, () => {
    const matched = match(model, schema, options);
    if (matched.problems.length > 0) throw mismatchOf(matched.problems);
    return matched;
  });
}

function boundOf<S extends Schema>(
  schema: S,
  { tree, dimensions }: SchemaMatch,
  tensorOf: (name: string) => Tensor,
): Bound<S> {
  /** Also records the name of each part, for `save`. `lead` is the steps that go before those names. */
  function build(node: SlotTree, own: Schema, lead: readonly string[] = []): unknown {
    if (node === undefined || node instanceof TensorSlot) return node && tensorOf(node.filledBy!);
    const spelling = new Map<string, string[]>();
    const pairs = Array.from<[string | number, SlotTree], [string | number, unknown]>(node.entries(), ([key, part]) => {
      const inner = isRepeat(own) ? own.$each : (own as GroupSchema)[key] as Schema;
      const steps = typeof key === "number" ? [String(key), ...stepsOf(undefined, inner)] : stepsOf(key, inner);
      spelling.set(String(key), [...lead, ...steps]);
      return [key, build(part, inner)];
    });
    const group = node instanceof Map ? Object.fromEntries(pairs) : pairs.map(([, part]) => part);
    keyPaths.set(group, spelling);
    return group;
  }
  const steps = stepsOf(undefined, schema);
  const bound = { weights: build(tree, schema, steps), dimensions: Object.fromEntries(dimensions) };
  keyPaths.set(bound, new Map([["weights", tree instanceof TensorSlot ? steps : []], ["dimensions", null]]));
  return bound as Bound<S>;
}
