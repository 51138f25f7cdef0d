// Which tensors and which metadata go in which file.
import { type Metadata, toMetadata } from "../format/header_scanner.ts";
import { checkWritable, type Declared, inFileOrder, type Layout, planLayout } from "../format/header_writer.ts";
import { groupIntoShards, parseSize } from "../format/shard_index.ts";
import { isGrowing, planGrowing } from "./growing.ts";
import type { Inputs, OutputTensor } from "./inputs.ts";
import { type Named, pairsOf } from "./nested.ts";
import { type Draft, isSealed, isSealKey, keepsSeal, staleHashes } from "./stale.ts";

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
  /** Keys that held a hash or a signature of something that has changed. */
  readonly staleKeys: readonly string[];
  /** Keys that the source's shards did not agree on. */
  readonly unsharedKeys: readonly string[];
}

/** Gives the metadata of a file that is about to be sealed, with room for the seal. */
export type Reserve = (draft: Draft, index: number, count: number) => Metadata;

/** Lays out tensors that come from nowhere else. Throws a `Fault`. */
export function arrangeDeclared(tensors: readonly Declared[], options: LayoutOptions): Layout[] {
  const metadata = without(toMetadata(pairsOf(options.metadata ?? {})), isSealKey);
  checkWritable(tensors, metadata);
  return bySize(tensors, options).map((shard) =>
    shard.some(isGrowing) ? planGrowing(shard, metadata) : planLayout(inFileOrder(shard), metadata)
  );
}

/** Lays out `inputs`, with the metadata that still holds. Throws a `Fault`. */
export function arrange(
  { items, catalogs, metadata: own, needed = {} }: Inputs,
  options: LayoutOptions & { readonly reserve?: Reserve },
): Omissions & { layouts: Layout<OutputTensor>[] } {
  const given = options.metadata === undefined ? own : toMetadata(pairsOf(options.metadata));
  // Loaders refuse metadata that lacks `format`.
  const first = Object.keys(given).length === 0 ? { format: "pt" } : undefined;
  const metadata = Object.keys(needed).every((key) => key in given)
    ? given
    : toMetadata(Object.entries({ ...first, ...needed, ...given }));
  checkWritable(items, metadata, { areDistinct: catalogs.length > 0 });
  const listings = catalogs.flatMap((catalog) => catalog.files.listings);
  const unshared = new Map(
    catalogs.flatMap((catalog) =>
      catalog.files.listings.map((listing) => [
        listing,
        Object.entries(listing.metadata).filter(([key, value]) =>
          !(key in catalog.metadata) && catalog.files.listings.some(({ metadata }) => metadata[key] !== value)
        ),
      ])
    ),
  );
  const keepShards = options.keepShards && options.maxShardSize === undefined && items.length > 0;
  const shards = keepShards ? [...Map.groupBy(items, (item) => item.listing).values()] : bySize(items, options);

  const drafts = shards.map((shard) => {
    const home = keepShards ? shard[0].listing : undefined;
    const pairs = [...home ? unshared.get(home)! : [], ...Object.entries(metadata)];
    if (home) unshared.delete(home);
    return { tensors: inFileOrder(shard), metadata: toMetadata(pairs) };
  });

  const { reserve } = options;
  const leftOut = new Set([...unshared.values()].flat().map(([key]) => key));
  const dropsSeal = drafts.some((draft) => isSealed(draft.metadata)) &&
    (reserve !== undefined || !keepsSeal(drafts, listings));
  const staleKeys = new Set([...leftOut].filter(isSealKey));
  const layouts = drafts.map((draft, index) => {
    const stale = [...staleHashes(draft, listings), ...dropsSeal ? Object.keys(draft.metadata).filter(isSealKey) : []];
    for (const key of stale) staleKeys.add(key);
    const kept = stale.length === 0 ? draft.metadata : without(draft.metadata, (key) => stale.includes(key));
    return planLayout(draft.tensors, reserve?.({ ...draft, metadata: kept }, index, drafts.length) ?? kept);
  });
  const unsharedKeys = [...leftOut].filter((key) => !(key in metadata) && !isSealKey(key));
  return { layouts, staleKeys: [...staleKeys], unsharedKeys };
}

function without(metadata: Metadata, isUnwanted: (key: string) => boolean): Metadata {
  return toMetadata(Object.entries(metadata).filter(([key]) => !isUnwanted(key)));
}

function bySize<T extends Declared>(tensors: readonly T[], { maxShardSize }: LayoutOptions): (readonly T[])[] {
  return maxShardSize === undefined ? [tensors] : groupIntoShards(tensors, parseSize(maxShardSize));
}
