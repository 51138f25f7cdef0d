import { lstatSync } from "node:fs";
import { dirname, normalize } from "node:path";
import { explain, TensorfileError } from "../../format/errors.ts";
import { checkOptions } from "../../format/options.ts";
import { isIndexPath } from "../../format/shard_index.ts";
import { quote, quoteSome } from "../../format/text.ts";
import { Model } from "../../model/model.ts";
import { catalogOf, checkIndex } from "../../model/shards.ts";
import type { Catalog } from "../../model/source.ts";
import { settingsBeside } from "./config_file.ts";
import { FileStore, type StoreOptions } from "./file_store.ts";
import { chooseModel, isFolder } from "./folder.ts";
import { FILE_HOST } from "./host.ts";
import { openIndex } from "./index_file.ts";
import { anchored, toPath, within } from "./paths.ts";
import { codeOf, exists } from "./system_error.ts";

/** Only a writer that replaces the model without a pause, faster than it can be opened, uses these up. */
const MAX_TRIES = 100;

/** Options of {@linkcode open}. */
export interface OpenOptions {
  /** With `false`, `get` reads each tensor instead of mapping the file: for NFS, FUSE, or files that may shrink. */
  readonly mmap?: boolean;
}

/**
 * Opens a safetensors file, a shard index, or a folder that holds one model. Only headers are read.
 *
 * ```ts
 * using model = open("gpt2");
 * const embeddings = model.get("wte.weight", "F32").data;
 * ```
 */
export function open(path: string | URL, options: OpenOptions = {}): Model {
  checkOptions("open()", options, { mmap: true });
  return openWith(toPath(path), { mmap: options.mmap ?? true });
}

/** `open` with more control. An index may name the `excused` tensors although no shard has them. */
export function openWith(path: string, options: StoreOptions & { excused?: ReadonlySet<string> }): Model {
  for (let tries = 1;; tries++) {
    try {
      return openOnce(path, options);
    } catch (error) {
      // A writer was replacing the model. Each of its steps leaves a whole one, so there is nothing to wait for.
      if (codeOf(error) !== "file-changed" || tries === MAX_TRIES) throw error;
    }
  }
}

function openOnce(path: string, options: Parameters<typeof openWith>[1]): Model {
  try {
    return openFile(path, options);
  } catch (error) {
    if (!isFolder(path)) throw error;
  }
  const chosen = chooseModel(path);
  try {
    return openFile(chosen, options);
  } catch (error) {
    throw codeOf(error) === "file-not-found" && !isDanglingLink(chosen) ? replacedMeanwhile(path) : error;
  }
}

function isDanglingLink(path: string): boolean {
  return lstatSync(path, { throwIfNoEntry: false })?.isSymbolicLink() === true && !exists(path);
}

function replacedMeanwhile(path: string): TensorfileError {
  return new TensorfileError("file-changed", `Cannot open ${quote(path)}: it was replaced meanwhile. Open it again.`);
}

function catalogAt(path: string, stores: readonly FileStore[]): Catalog {
  const origin = { path: anchored(path), stamps: new Set(stores.map(({ source }) => source.stamp)) };
  return catalogOf({ label: quote(path), path, origin, readSettings: settingsBeside(path) }, stores, FILE_HOST);
}

function openFile(path: string, options: Parameters<typeof openWith>[1]): Model {
  if (!isIndexPath(path)) return new Model(catalogAt(path, [new FileStore(path, options)]));

  const index = openIndex(path), stores = new Map<string, FileStore>();
  try {
    const shardPaths = shardPathsOf(path, index.weightMap);
    for (const shard of [...new Set(shardPaths.values())].sort()) stores.set(shard, new FileStore(shard, options));
    const catalog = { ...catalogAt(path, [...stores.values()]), weightMap: index.weightMap }, { excused } = options;
    checkIndex(
      excused ? index.weightMap.entries().filter(([name]) => !excused.has(name)) : index.weightMap,
      (shard) => stores.get(shardPaths.get(shard)!),
    );
    // A save swaps the index before it touches a shard, so under an unchanged index the shards are one set.
    if (!index.isCurrent()) throw replacedMeanwhile(path);
    return new Model(catalog);
  } catch (error) {
    for (const store of stores.values()) store.close();
    if (!index.isCurrent()) throw replacedMeanwhile(path);
    // Looking for all that are missing is left until one is, since it takes a fifth of the time of opening.
    if (codeOf(error) === "file-not-found") pathsOfShards(path, index.weightMap);
    throw explain(`open ${quote(path)}`, error);
  } finally {
    index.close();
  }
}

/** Links are followed, since the Hub's cache is made of them. */
function shardPathsOf(indexPath: string, weightMap: ReadonlyMap<string, string>): Map<string, string> {
  const folder = dirname(indexPath);
  return new Map([...new Set(weightMap.values())].map((shard) => [shard, within(folder, normalize(shard))]));
}

/** The path of each shard by its spelling in the index. Throws `missing-shard` with all that are absent. */
export function pathsOfShards(indexPath: string, weightMap: ReadonlyMap<string, string>): Map<string, string> {
  const paths = shardPathsOf(indexPath, weightMap);
  const missing = [...paths].filter(([, path]) => !exists(path)).map(([shard]) => shard).sort();
  if (missing.length === 0) return paths;
  throw new TensorfileError(
    "missing-shard",
    `Cannot open ${quote(indexPath)}: its folder lacks ${missing.length} of ${paths.size} shards: ` +
      `${quoteSome(missing)}. Download what is missing.`,
  );
}
