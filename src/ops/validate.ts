import { JOB_OPTIONS, jobOf, type JobOptions } from "../engine/job_options.ts";
import { runSync } from "../engine/steps.ts";
import { FACTS } from "../format/dtype.ts";
import { explain, TensorfileError } from "../format/errors.ts";
import { checkOptions } from "../format/options.ts";
import { modelOfShard } from "../format/shard_index.ts";
import { quote } from "../format/text.ts";
import { SAFETENSORS_FORMATS } from "../formats/safetensors/format.ts";
import { isFolder, walkTree } from "../io/files/folder.ts";
import { toPath, within } from "../io/files/paths.ts";
import { diskPlace } from "../io/files/place.ts";
import { contentsOf, type ModelSource, tensorsOf } from "../model/model_source.ts";
import { missingIndex, modelsIn } from "../open/folder.ts";
import { labelOf, openInput } from "../open/input.ts";
import { checkSchema, mismatchOf, SCHEMA_OPTIONS } from "../schema/bind.ts";
import type { Schema, SchemaOptions, SchemaProblem } from "../schema/types.ts";
import { findFalseDeclaration, isConfiguredModel } from "./declared/check.ts";
import { statistics } from "./statistics.ts";

/** Options of {@linkcode validate}. */
export interface ValidateOptions extends JobOptions, SchemaOptions {
  /** Fails a model that does not fit this. */
  readonly schema?: Schema;
  /** Also reads every value, and fails a model that holds a NaN or an infinity. */
  readonly values?: boolean;
}

/** What was found of one model. */
export interface Verdict {
  /** Its file or index. */
  readonly path: string;
  /** The number of its tensors, if it opened. */
  readonly tensors?: number;
  /** Why it failed. Absent if it passed. */
  readonly error?: TensorfileError;
  /** How it differs from the schema, if it does. */
  readonly problems?: readonly SchemaProblem[];
  /** The tensors that hold a NaN or an infinity, if values were checked. */
  readonly nonFinite?: readonly { readonly name: string; readonly nans: number; readonly infinities: number }[];
}

/** Checks a file, an index, a URL, or every model in and below a folder. A bad model is a verdict, not an exception. */
export async function* validate(path: string, options: ValidateOptions = {}): AsyncGenerator<Verdict> {
  checkOptions("validate()", options, { ...JOB_OPTIONS, ...SCHEMA_OPTIONS, schema: true, values: true });
  path = toPath(path);
  if (!isFolder(path)) return yield await judge(labelOf(path), () => check(path, options));
  let found = false;
  for await (const verdict of walk(path, options)) {
    found = true;
    yield verdict;
  }
  if (!found) yield await judge(path, () => check(path, options));
}

async function* walk(root: string, options: ValidateOptions): AsyncGenerator<Verdict> {
  const listed = new Set<string>();
  async function* judgeFolder(folder: string): AsyncGenerator<Verdict> {
    let models: string[];
    try {
      models = runSync(modelsIn(diskPlace(), folder));
    } catch (error) {
      return yield await judge(folder, () => Promise.reject(error));
    }
    listed.add(folder);
    const orphans = models.filter(modelOfShard);
    if (orphans.length > 0) yield { path: folder, error: missingIndex(folder, orphans) };
    for (const path of models.map((name) => within(folder, name))) {
      yield await judge(path, () => check(path, options, isConfiguredModel(path)));
    }
  }
  yield* judgeFolder(root);
  if (!listed.has(root)) return;
  for (const { path, entry } of walkTree(root, ({ path }) => listed.has(path))) {
    if (entry.isDirectory() && !entry.name.startsWith(".")) yield* judgeFolder(path);
  }
}

async function judge(path: string, run: () => Promise<Verdict>): Promise<Verdict> {
  try {
    return await run();
  } catch (error) {
    if (error instanceof TensorfileError) return { path, error };
    throw error;
  }
}

/**
 * Validates one model. It is also checked against the `config.json` beside it if `isConfigured` is set, or if it was
 * opened by its folder.
 */
async function check(input: string, options: ValidateOptions, isConfigured = false): Promise<Verdict> {
  using model = await openInput(input, { signal: options.signal, formats: SAFETENSORS_FORMATS });
  const path = labelOf(input);
  const { schema, dimensions, allowUnexpected } = options;
  const problems = schema ? checkSchema(model, schema, { dimensions, allowUnexpected }) : [];
  if (problems.length > 0) {
    return {
      path,
      tensors: model.size,
      problems,
      error: explain("use", mismatchOf(problems), path),
    };
  }
  const isInFolder = isConfigured || contentsOf(model).catalog.home !== undefined;
  const error = isInFolder ? await findFalseDeclaration(model, options.signal) : undefined;
  if (error) return { path, tensors: model.size, error };
  if (!options.values) return { path, tensors: model.size };
  const nonFinite = await findNonFinite(model, options);
  if (nonFinite.length === 0) return { path, tensors: model.size, nonFinite };
  const shown = nonFinite.slice(0, 8).map(({ name, nans, infinities }) =>
    `${quote(name)} (${nans} NaN, ${infinities} infinite)`
  );
  const message = `${quote(path)} has values that are not finite in ${nonFinite.length} of ${model.size} tensors: ` +
    `${shown.join(", ")}${nonFinite.length > shown.length ? ", ..." : "."}`;
  return {
    path,
    tensors: model.size,
    nonFinite,
    error: new TensorfileError("non-finite", message, { path, tensor: nonFinite[0].name }),
  };
}

async function findNonFinite(model: ModelSource, options: JobOptions): Promise<NonNullable<Verdict["nonFinite"]>> {
  const floats = tensorsOf(model, { names: (_, { dtype }) => ["float", "complex"].includes(FACTS[dtype].kind) });
  return Array.from(
    await statistics(floats, jobOf(options)),
    ([name, { nans, infinities }]) => ({ name, nans, infinities }),
  )
    .filter(({ nans, infinities }) => nans + infinities > 0);
}
