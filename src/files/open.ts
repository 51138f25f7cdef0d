import { dirname, normalize } from "node:path";
import { explain, TensorfileError } from "../format/errors.ts";
import { isIndexPath } from "../format/shard_index.ts";
import { quote, quoteSome } from "../format/text.ts";
import { Model } from "../model/model.ts";
import { catalogOf, checkIndex } from "../model/shards.ts";
import { settingsBeside } from "./config_file.ts";
import { FileStore, type StoreOptions } from "./file_store.ts";
import { chooseModel, isFolder } from "./folder.ts";
import { FILE_HOST } from "./host.ts";
import { openIndex } from "./index_file.ts";
import { toPath, within } from "./paths.ts";
import { codeOf, exists } from "./system_error.ts";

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
export function open(path: string | URL, { mmap = true }: OpenOptions = {}): Model {
  return openWith(toPath(path), { mmap });
}

/** `open` with more control. An index may name the `excused` tensors although no shard has them. */
export function openWith(path: string, options: StoreOptions & { excused?: ReadonlySet<string> }): Model {
  try {
    return openFile(path, options);
  } catch (error) {
    if (!isFolder(path)) throw error;
  }
  return openFile(chooseModel(path), options);
}

function openFile(path: string, options: Parameters<typeof openWith>[1]): Model {
  const label = quote(path), about = { label, path, readSettings: settingsBeside(path) };
  if (!isIndexPath(path)) return new Model(catalogOf(about, [new FileStore(path, options)], FILE_HOST));

  const index = openIndex(path), stores = new Map<string, FileStore>();
  try {
    const shardPaths = shardPathsOf(path, index.weightMap);
    for (const shard of [...new Set(shardPaths.values())].sort()) stores.set(shard, new FileStore(shard, options));
    const catalog = catalogOf(about, [...stores.values()], FILE_HOST), { excused } = options;
    checkIndex(
      excused ? index.weightMap.entries().filter(([name]) => !excused.has(name)) : index.weightMap,
      (shard) => stores.get(shardPaths.get(shard)!),
    );
    // A save swaps the index before it touches a shard, so under an unchanged index the shards are one set.
    if (!index.isCurrent()) {
      throw new TensorfileError("file-changed", `Cannot open ${label}: it was replaced meanwhile. Open it again.`);
    }
    return new Model(catalog);
  } catch (error) {
    for (const store of stores.values()) store.close();
    // Looking for all that are missing is left until one is, since it takes a fifth of the time of opening.
    if (codeOf(error) === "file-not-found") pathsOfShards(path, index.weightMap);
    throw explain(`open ${label}`, error);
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
