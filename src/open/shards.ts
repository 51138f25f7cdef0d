// Opening the files of one model: a single file, or an index and the shards that it names.
import { type Awaitable, runAsync, type Steps, wait } from "../engine/steps.ts";
import { explain, Fault, TensorfileError } from "../format/errors.ts";
import { isIndexPath } from "../format/shard_index.ts";
import { quote, quoteSome } from "../format/text.ts";
import type { Index, Place } from "../io/place.ts";
import type { Listing, Reader } from "../listing/listing.ts";
import { mayAccompany } from "../quantized/names.ts";

/** Tensors by name, or by a test of the name. */
export type Wanted = readonly string[] | ((name: string) => boolean);

/** How to open the files of a model. */
export interface Opening<More> {
  readonly reader: Reader<More>;
  /** If given, only the shards that these need are opened. */
  readonly names?: Wanted;
  /** Whether a shard makes good what the index says of it. By default, it must list the tensor. */
  holds?(listing: Listing & More, name: string): boolean;
}

/** The open files of a model, in the order of their paths. */
export interface OpenFiles<More> {
  readonly listings: (Listing & More)[];
  readonly weightMap?: ReadonlyMap<string, string>;
}

/** What an entry of a header takes beside its name, and room for metadata. */
const ENTRY_BYTES = 96;
const SLACK_BYTES = 2 ** 14;

/** Opens the file or the index at `path`, and passes the result to `finish`. After a failure nothing stays open. */
export function* openFiles<More, T>(
  place: Place,
  path: string,
  { finish, ...opening }: Opening<More> & { finish(opened: OpenFiles<More>): T },
): Steps<T> {
  const listings = new Map<string, Listing & More>();
  let index: Index | undefined;
  try {
    if (isIndexPath(path)) {
      index = yield* wait(place.openIndex(path));
      yield* openShards(place, { ...opening, path, weightMap: index.weightMap }, listings);
    } else listings.set(path, yield* wait(place.open(path, opening.reader)));
    // A save swaps the index before it touches a shard, so under an unchanged index the shards are one set.
    if (index?.isCurrent?.() === false) throw replacedMeanwhile();
    return finish({
      listings: [...listings.keys()].sort().map((path) => listings.get(path)!),
      weightMap: index?.weightMap,
    });
  } catch (error) {
    for (const listing of listings.values()) listing.close?.();
    throw explain("open", index?.isCurrent?.() === false ? replacedMeanwhile() : error, place.nameOf(path));
  } finally {
    index?.close?.();
  }
}

/** The fault for a model that a writer has replaced while it was being opened. */
export function replacedMeanwhile(): Fault {
  return new Fault("file-changed", "it was replaced meanwhile. Open it again.");
}

function* openShards<More>(
  place: Place,
  { path, weightMap, reader, names, holds }: Opening<More> & { path: string; weightMap: ReadonlyMap<string, string> },
  listings: Map<string, Listing & More>,
): Steps<void> {
  const sizes = shardsFor(weightMap, names);
  const folder = place.folderOf(path);
  const paths = new Map(Array.from(sizes.keys(), (shard) => [shard, place.within(folder, shard)]));
  // Two spellings may lead to one file.
  const shards = new Map(Array.from(paths, ([shard, path]) => [path, shard]));
  const count = shards.size;
  const open = (path: string): Awaitable<Listing & More> => place.open(path, reader, sizes.get(shards.get(path)!));
  const missing = (yield* openEach([...shards.keys()], { place, open }, listings)).map((path) => shards.get(path)!);
  if (missing.length > 0) {
    const detail = `its folder lacks ${missing.length} of ${count} shards: ${quoteSome(missing.sort())}.`;
    throw new Fault("missing-shard", `${detail} Download what is missing.`);
  }
  for (const [name, shard] of weightMap) {
    const listing = listings.get(paths.get(shard)!);
    if (!listing || (holds ? holds(listing, name) : listing.entries.has(name))) continue;
    const detail = `it puts the tensor ${quote(name)} in ${quote(shard)}, which does not hold it.`;
    throw new Fault("invalid-index", `${detail} Download the index and its shards again.`, name);
  }
}

/** Opens `paths` into `listings`, as many at a time as `place` allows. Returns those that are not there. */
export function* openEach<T>(
  paths: readonly string[],
  { place, open }: { place: Place; open(path: string): Awaitable<T> },
  listings: Map<string, T>,
): Steps<string[]> {
  const queue = paths.toSorted().reverse();
  const missing: string[] = [];
  function* lane(): Steps<void> {
    for (let path; (path = queue.pop()) !== undefined;) {
      try {
        listings.set(path, yield* wait(open(path)));
      } catch (error) {
        if (error instanceof TensorfileError && error.code === "file-not-found") missing.push(path);
        else throw (queue.length = 0, error);
      }
    }
  }
  yield* place.width > 1 ? wait(Promise.all(Array.from({ length: place.width }, () => runAsync(lane())))) : lane();
  return missing;
}

/** The shards that `names` need, each with a guess at the size of its header. */
function shardsFor(weightMap: ReadonlyMap<string, string>, names: Wanted | undefined): Map<string, number> {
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
