// Which models a folder holds, as transformers, diffusers and PEFT lay them out.
import { type Steps, wait } from "../engine/steps.ts";
import { explain, Fault, type TensorfileError } from "../format/errors.ts";
import { EXTENSION, indexOfModel, modelOfIndex, modelOfShard } from "../format/shard_index.ts";
import { quote, quoteSome } from "../format/text.ts";
import type { Place } from "../io/place.ts";

/** What tells `model.fp16.safetensors` from `model.safetensors`. */
const VARIANT = /\.[^.]+(?=\.[^.]+$)/;
const NUMBER = /-(\d{5,})-of-(\d{5,})(?=[^/]*$)/;

/** The indexes of a folder, and its safetensors files that belong to none of them. */
export function* modelsIn(place: Place, folder: string): Steps<string[]> {
  const { files: names } = yield* wait(place.list(folder));
  const indexes = names.filter(modelOfIndex);
  const indexed = indexes.map(modelOfIndex);
  const shards = new Set<string>();
  const files = names.filter((name) => name.endsWith(EXTENSION) && !indexed.includes(modelOfShard(name) ?? ""));
  if (files.length === 0) return indexes.sort();
  for (const index of indexes) {
    for (const shard of yield* wait(place.shardsNamedBy(place.within(folder, index)))) shards.add(shard);
  }
  return [...indexes, ...files.filter((name) => !shards.has(name))].sort();
}

/**
 * The model that the folder at `path` stands for, among the `names` of its files and indexes: the only one with a
 * `usual` name, or else the only one. Gives `undefined` if there is none.
 */
export function chooseAmong(path: string, names: readonly string[], usual: readonly string[]): string | undefined {
  const modelOf = (name: string): string =>
    modelOfIndex(name) ?? name.replace(/(\.[^.]+)\.index(\.[^.]+)?\.json$/, "$2$1");
  // As in transformers, a single file hides an index of the same name. A numbered shard is never a whole model.
  const models = Array.from(
    Map.groupBy(names.filter((name) => !modelOfShard(name)), modelOf),
    ([model, some]) => [model, indexOfModel(model)].find((name) => some.includes(name)) ?? some[0],
  );
  const likely = models.filter((name) => usual.includes(modelOf(name)));
  if (likely.length === 0) likely.push(...models.filter((name) => usual.includes(modelOf(name).replace(VARIANT, ""))));
  if (likely.length !== 1 && models.length > 1) throw ambiguous(path, models);
  return likely[0] ?? models[0];
}

/** Those of `names` that are files or indexes of `variant`. Without a variant, all. */
export function ofVariant(names: readonly string[], variant: string | undefined): string[] {
  return names.filter((name) => variant === undefined || name.split(".").slice(1, -1).includes(variant));
}

/** The error for a folder that has only the `models` of other variants. */
export function noVariant(path: string, variant: string, models: readonly string[]): TensorfileError {
  return explain(
    "open",
    new Fault("file-not-found", `it has no variant ${quote(variant)}, only ${quoteSome(models)}.`),
    path,
  );
}

/** The error for numbered shards that no index names. */
export function missingIndex(path: string, shards: readonly string[]): TensorfileError {
  const detail = `it has the shards ${
    quoteSome(shards, 3)
  } but no index of them. Download that too, or name one shard to open it alone.`;
  return explain("open", new Fault("invalid-index", detail), path);
}

/** Throws a `Fault` if some of `paths` are numbered shards, unless together they are one whole set. */
export function checkNumbering(paths: readonly string[]): void {
  const first = paths.find((path) => NUMBER.test(path));
  if (first === undefined) return;
  const [, digits, total] = NUMBER.exec(first)!;
  const given = new Set(paths);
  const missing: string[] = [];
  const nameOf = (number: number): string =>
    first.replace(NUMBER, `-${String(number).padStart(digits.length, "0")}-of-${total}`);
  const strays = paths.filter((path) => nameOf(Number(NUMBER.exec(path)?.[1])) !== path);
  if (strays.length > 0) {
    const detail = `${quoteSome([first, strays[0]])} are not shards of one model. Choose the files of one.`;
    throw new Fault("ambiguous-folder", detail);
  }
  // Some writers count from 0.
  const start = given.has(nameOf(0)) ? 0 : 1;
  for (let i = start; i < start + +total && missing.length < 8; i++) if (!given.has(nameOf(i))) missing.push(nameOf(i));
  if (missing.length > 0) throw new Fault("missing-shard", `they lack ${quoteSome(missing)}. Add what is missing.`);
}

/** The error for a folder with several `models`. */
export function ambiguous(path: string, models: readonly string[]): TensorfileError {
  return explain("open", new Fault("ambiguous-folder", `choose one of its models: ${quoteSome(models, 40)}.`), path);
}
