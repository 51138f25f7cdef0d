// Which models a folder holds, as transformers, diffusers and PEFT lay them out.
import { readdirSync, statSync } from "node:fs";
import { dirname, join } from "node:path";
import { TensorfileError } from "../../format/errors.ts";
import { chooseAmong, EXTENSION, modelOfIndex, modelOfShard } from "../../format/shard_index.ts";
import { quote, quoteSome } from "../../format/text.ts";
import { shardsNamedBy } from "./index_file.ts";
import { within } from "./paths.ts";
import { systemError } from "./system_error.ts";

/** Whether `path` leads to a folder. */
export function isFolder(path: string): boolean {
  try {
    return statSync(path).isDirectory();
  } catch {
    return false;
  }
}

/** Where the detached signature of a folder or a file is, unless one is told otherwise. */
export function bundlePathOf(path: string): string {
  return within(isFolder(path) ? path : dirname(path), "model.sig");
}

/** The names in a folder, in order, without the hidden ones. */
export function visibleNames(folder: string): string[] {
  try {
    return readdirSync(folder).filter((name) => !name.startsWith(".")).sort();
  } catch (error) {
    throw systemError("list", folder, error);
  }
}

/** The indexes of a folder, and its safetensors files that belong to none of them. */
export function modelsIn(folder: string): string[] {
  const names = visibleNames(folder), indexes = names.filter(modelOfIndex);
  const indexed = indexes.map(modelOfIndex);
  const files = names.filter((name) => name.endsWith(EXTENSION) && !indexed.includes(modelOfShard(name) ?? ""));
  const shards = new Set(files.length > 0 ? indexes.flatMap((index) => shardsNamedBy(within(folder, index))) : []);
  return [...indexes, ...files.filter((name) => !shards.has(name))].sort();
}

/** The path of the one model that `folder` stands for. */
export function chooseModel(folder: string): string {
  const all = modelsIn(folder);
  const { models, chosen } = chooseAmong(all);
  if (chosen !== undefined) return within(folder, chosen);

  const action = `Cannot open ${quote(folder)}`;
  if (models.length === 0 && all.length > 0) throw missingIndex(folder, all);
  const choices = models.length > 0 ? models : visibleNames(folder)
    .filter((name) => isFolder(within(folder, name)))
    .flatMap((name) => modelsIn(within(folder, name)).map((model) => join(name, model)));
  if (choices.length === 0) {
    throw new TensorfileError("file-not-found", `${action}: the folder holds no safetensors file.`);
  }
  throw new TensorfileError("ambiguous-folder", `${action}: choose one of its models: ${quoteSome(choices, 40)}.`);
}

/** The error for numbered shards that no index names. */
export function missingIndex(folder: string, shards: readonly string[]): TensorfileError {
  return new TensorfileError(
    "invalid-index",
    `Cannot open ${quote(folder)}: it has the shards ${quoteSome(shards, 3)} but no index of them. Download that too.`,
  );
}
