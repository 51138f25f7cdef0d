// Which tensors and which metadata go in which file.
import { type Metadata, toMetadata } from "../format/header_scanner.ts";
import { checkWritable, type Declared, type Layout, planLayout } from "../format/header_writer.ts";
import { groupIntoShards, parseSize } from "../format/shard_index.ts";
import { type Inputs, type Item, type Named, pairsOf } from "./inputs.ts";
import { isPlain } from "./plan.ts";
import type { Store } from "./source.ts";

/** How to lay a model out. */
export interface LayoutOptions {
  /** Text to store in the header. For a model, it replaces the model's own. */
  readonly metadata?: Named<string>;
  /**
   * The most tensor bytes in one file: a number, or a size such as `"5GB"` or `"512MiB"`. A larger tensor gets a file
   * of its own. The result replaces the whole of an earlier model of that name, sharded or not.
   */
  readonly maxShardSize?: number | string;
  /** Instead of that: tensors stay in the shards that they came from, and each shard keeps the metadata only it has. */
  readonly keepShards?: boolean;
}

/** The metadata of a source that a save leaves out. */
export interface Omissions {
  /** Keys that held a hash of data that has changed. */
  readonly staleKeys: readonly string[];
  /** Keys that the source's shards did not agree on. */
  readonly unsharedKeys: readonly string[];
}

/** Hashes of a file's data, as ModelSpec and kohya's scripts store them. */
export const DATA_HASH_KEYS: readonly string[] = ["modelspec.hash_sha256", "sshs_model_hash", "sshs_legacy_hash"];

/** Lays out tensors that come from nowhere else. Throws a `Fault`. */
export function arrangeDeclared(tensors: readonly Declared[], options: LayoutOptions): Layout[] {
  const metadata = toMetadata(pairsOf(options.metadata ?? {}));
  checkWritable(tensors, metadata);
  return bySize(tensors, options).map((shard) => planLayout(shard, metadata));
}

/** Lays out `inputs`, with the metadata that still holds. Throws a `Fault`. */
export function arrange(
  { items, catalogs, metadata: own }: Inputs,
  options: LayoutOptions,
): Omissions & { layouts: Layout<Item>[] } {
  const metadata = options.metadata === undefined ? own : toMetadata(pairsOf(options.metadata));
  checkWritable(items, metadata);
  const stores = catalogs.flatMap((catalog) => catalog.stores);
  const unshared = new Map(
    catalogs.flatMap((catalog) =>
      catalog.stores.map((store) => [
        store,
        Object.entries(store.header.metadata).filter(([key]) => !(key in catalog.metadata)),
      ])
    ),
  );
  const keepShards = options.keepShards && options.maxShardSize === undefined && items.length > 0;
  const shards = keepShards ? [...Map.groupBy(items, (item) => item.store).values()] : bySize(items, options);

  const staleKeys = new Set<string>();
  const layouts = shards.map((shard) => {
    const home = keepShards ? shard[0].store : undefined;
    const pairs = [...home ? unshared.get(home)! : [], ...Object.entries(metadata)], all = toMetadata(pairs);
    if (home) unshared.delete(home);
    const layout = planLayout(shard, all);
    const stale = DATA_HASH_KEYS.filter((key) => isStale(key, all, stores, layout));
    for (const key of stale) staleKeys.add(key);
    return stale.length === 0 ? layout : planLayout(shard, toMetadata(pairs.filter(([key]) => !stale.includes(key))));
  });
  const unsharedKeys = new Set([...unshared.values()].flat().map(([key]) => key).filter((key) => !(key in metadata)));
  return { layouts, staleKeys: [...staleKeys], unsharedKeys: [...unsharedKeys] };
}

function bySize<T extends Declared>(tensors: readonly T[], { maxShardSize }: LayoutOptions): (readonly T[])[] {
  return maxShardSize === undefined ? [tensors] : groupIntoShards(tensors, parseSize(maxShardSize));
}

/** A hash that no source has is the caller's own, and is trusted. */
function isStale(key: string, metadata: Metadata, stores: readonly Store[], layout: Layout<Item>): boolean {
  const carriers = key in metadata ? stores.filter((store) => store.header.metadata[key] === metadata[key]) : [];
  return carriers.length > 0 && !carriers.some((store) => keepsData(store, layout));
}

/** Whether `layout` has the very data of `store`. A tensor that was handed out may have been edited. */
function keepsData({ source, header }: Store, { tensors }: Layout<Item>): boolean {
  let position = header.dataOffset;
  for (const { content, byteLength } of tensors) {
    if (byteLength === 0) continue;
    if ("load" in content || !isPlain(content) || content.source !== source || content.byteOffset !== position) {
      return false;
    }
    position += byteLength;
  }
  return position === source.byteLength;
}
