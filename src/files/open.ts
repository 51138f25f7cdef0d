import { existsSync } from "node:fs";
import { basename, dirname, normalize } from "node:path";
import { TensorfileError } from "../format/errors.ts";
import { type Metadata, toMetadata } from "../format/header_scanner.ts";
import { quote, quoteSome } from "../format/text.ts";
import { Model } from "../model/model.ts";
import type { Stored } from "../model/source.ts";
import { FileStore, type StoreOptions } from "./file_store.ts";
import { chooseModel, isFolder } from "./folder.ts";
import { FILE_HOST } from "./host.ts";
import { openIndex } from "./index_file.ts";
import { toPath, within } from "./paths.ts";

/** Options of {@linkcode open}. */
export interface OpenOptions {
  /** With `false`, `get` reads each tensor instead of mapping the file: for NFS, FUSE, or files that may shrink. */
  readonly mmap?: boolean;
}

/**
 * Opens a safetensors file, a shard index, or a folder that holds one model. Only headers are read.
 *
 * ```ts ignore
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

/** Whether `path` is taken for a shard index. */
export function isIndexPath(path: string): boolean {
  return path.endsWith(".json") && basename(path).includes("index");
}

function openFile(path: string, options: Parameters<typeof openWith>[1]): Model {
  const label = quote(path);
  if (!isIndexPath(path)) {
    const store = new FileStore(path, options), { entries, metadata } = store.header;
    return new Model({ label, metadata, tensors: entries, stores: [store], host: FILE_HOST, closed: false });
  }

  const index = openIndex(path), stores = new Map<string, FileStore>();
  try {
    const shardPaths = pathsOfShards(path, index.weightMap);
    for (const shard of [...new Set(shardPaths.values())].sort()) stores.set(shard, new FileStore(shard, options));
    const tensors = joinShards(label, stores.values());
    for (const [name, shard] of index.weightMap) {
      if (tensors.get(name)?.store === stores.get(shardPaths.get(shard)!) || options.excused?.has(name)) continue;
      throw new TensorfileError(
        "invalid-index",
        `Cannot open ${label}: it puts the tensor ${quote(name)} in ${quote(shard)}, which does not hold it. ` +
          "Download the index and its shards again.",
      );
    }
    // A save swaps the index before it touches a shard, so under an unchanged index the shards are one set.
    if (!index.isCurrent()) {
      throw new TensorfileError("file-changed", `Cannot open ${label}: it was replaced meanwhile. Open it again.`);
    }
    const all = [...stores.values()], metadata = agreedMetadata(all.map((store) => store.header.metadata));
    return new Model({ label, metadata, tensors, stores: all, host: FILE_HOST, closed: false });
  } catch (error) {
    for (const store of stores.values()) store.close();
    throw error;
  } finally {
    index.close();
  }
}

/** The path of each shard by its spelling in the index. Links are followed, since the Hub's cache is made of them. */
export function pathsOfShards(indexPath: string, weightMap: ReadonlyMap<string, string>): Map<string, string> {
  const paths = new Map(
    [...new Set(weightMap.values())].map((shard) => [shard, within(dirname(indexPath), normalize(shard))]),
  );
  const missing = [...paths].filter(([, path]) => !existsSync(path)).map(([shard]) => shard).sort();
  if (missing.length === 0) return paths;
  throw new TensorfileError(
    "missing-shard",
    `Cannot open ${quote(indexPath)}: its folder lacks ${missing.length} of ${paths.size} shards: ` +
      `${quoteSome(missing)}. Download what is missing.`,
  );
}

function joinShards(label: string, stores: Iterable<FileStore>): Map<string, Stored> {
  const tensors = new Map<string, Stored>();
  for (const store of stores) {
    for (const entry of store.header.entries.values()) {
      const twin = tensors.get(entry.name);
      if (twin) {
        throw new TensorfileError(
          "duplicate-name",
          `Cannot open ${label}: the tensor ${quote(entry.name)} is in both ${quote(twin.store.path!)} and ${
            quote(store.path)
          }.`,
        );
      }
      tensors.set(entry.name, entry);
    }
  }
  return tensors;
}

/** The keys that have the same value in all of `records`. */
function agreedMetadata([first = {}, ...rest]: readonly Metadata[]): Metadata {
  return toMetadata(Object.entries(first).filter(([key, value]) => rest.every((other) => other[key] === value)));
}
