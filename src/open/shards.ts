// Opening the files of one model: a single file, or an index and the shards that it names.
import { runAsync, type Steps, wait } from "../engine/steps.ts";
import { Fault, TensorfileError } from "../format/errors.ts";
import { isIndexPath } from "../format/shard_index.ts";
import { quote, quoteSome } from "../format/text.ts";
import type { Place } from "../io/place.ts";
import type { Listing } from "../listing/listing.ts";
import { mayAccompany } from "../quantized/names.ts";

/** Tensors by name, or by a test of the name. */
export type NameFilter = readonly string[] | ((name: string) => boolean);

/** How to open the files of a model. */
export interface ShardOpener<Shard extends Listing> {
  /** Lists one file, whose header may take about `headerBytes`. */
  list(path: string, headerBytes?: number): Steps<Shard>;
  /** If given, only the shards that these need are opened. */
  readonly names?: NameFilter;
  /** Whether a shard holds a tensor that the index puts in it. */
  holds(shard: Shard, name: string): boolean;
}

/** The open files of a model, in the order of their paths. */
export interface OpenShards<Shard> {
  readonly shards: Shard[];
  readonly weightMap?: ReadonlyMap<string, string>;
}

/** What an entry of a header takes beside its name, and room for metadata. */
const ENTRY_BYTES = 96;
const SLACK_BYTES = 2 ** 14;

/** Opens the file or the index at `path`. Throws a `Fault`. */
export function* openShards<Shard extends Listing>(
  place: Place,
  path: string,
  opener: ShardOpener<Shard>,
): Steps<OpenShards<Shard>> {
  if (!isIndexPath(path)) return { shards: [yield* opener.list(path)] };
  const index = yield* wait(place.openIndex(path));
  const { weightMap } = index;
  try {
    const shards = yield* openIndexed(place, place.folderOf(path), { ...opener, weightMap });
    // A save swaps the index before it touches a shard, so under an unchanged index the shards are one set.
    if (index.isCurrent?.() !== false) return { shards, weightMap };
  } catch (error) {
    if (index.isCurrent?.() !== false) throw error;
  } finally {
    index.close?.();
  }
  throw replacedMeanwhile();
}

/** The fault for a model that a writer has replaced while it was being opened. */
export function replacedMeanwhile(): Fault {
  return new Fault("file-changed", "it was replaced meanwhile. Open it again.");
}

function* openIndexed<Shard extends Listing>(
  place: Place,
  folder: string,
  { weightMap, list, names, holds }: ShardOpener<Shard> & { weightMap: ReadonlyMap<string, string> },
): Steps<Shard[]> {
  const sizes = shardsFor(weightMap, names);
  const paths = new Map(Array.from(sizes.keys(), (shard) => [shard, place.within(folder, shard)]));
  // Two spellings may lead to one file.
  const spellings = new Map(Array.from(paths, ([shard, path]) => [path, shard]));
  const { found, missing } = yield* openEach(
    place,
    [...spellings.keys()],
    (path) => list(path, sizes.get(spellings.get(path)!)),
  );
  if (missing.length > 0) {
    const lacking = missing.map((path) => spellings.get(path)!).sort();
    const detail = `its folder lacks ${missing.length} of ${spellings.size} shards: ${quoteSome(lacking)}.`;
    throw new Fault("missing-shard", `${detail} Download what is missing.`);
  }
  for (const [name, shard] of weightMap) {
    const listing = found.get(paths.get(shard)!);
    if (!listing || holds(listing, name)) continue;
    const detail = `it puts the tensor ${quote(name)} in ${quote(shard)}, which does not hold it.`;
    throw new Fault("invalid-index", `${detail} Download the index and its shards again.`, name);
  }
  return [...found.keys()].sort().map((path) => found.get(path)!);
}

/** Opens `paths`, as many at a time as `place` allows, and tells which of them are not there. */
export function* openEach<T>(
  place: Place,
  paths: readonly string[],
  open: (path: string) => Steps<T>,
): Steps<{ found: Map<string, T>; missing: string[] }> {
  const queue = paths.toSorted().reverse();
  const found = new Map<string, T>();
  const missing: string[] = [];
  function* lane(): Steps<void> {
    while (queue.length > 0) {
      const path = queue.pop()!;
      try {
        found.set(path, yield* open(path));
      } catch (error) {
        if (error instanceof TensorfileError && error.code === "file-not-found") missing.push(path);
        else {
          queue.length = 0;
          throw error;
        }
      }
    }
  }
  yield* place.width > 1 ? wait(Promise.all(Array.from({ length: place.width }, () => runAsync(lane())))) : lane();
  return { found, missing };
}

/** The shards that `names` need, each with a guess at the size of its header. */
function shardsFor(weightMap: ReadonlyMap<string, string>, names: NameFilter | undefined): Map<string, number> {
  const sizes = new Map<string, number>();
  weightMap.forEach((shard, name) => sizes.set(shard, (sizes.get(shard) ?? SLACK_BYTES) + name.length + ENTRY_BYTES));
  const wanted = typeof names === "function" ? [...weightMap.keys()].filter((name) => names(name)) : names;
  // A tensor that the index omits may be in any shard.
  if (!wanted?.every((name) => weightMap.has(name))) return sizes;
  // Without its companions in sight, a quantized weight could be cast to wrong numbers.
  const needed = new Set(
    [...wanted, ...weightMap.keys().filter(mayAccompany(wanted))].map((name) => weightMap.get(name)),
  );
  return new Map(sizes.entries().filter(([shard]) => needed.has(shard)));
}
