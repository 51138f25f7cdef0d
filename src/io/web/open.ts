import { explain, Fault } from "../../format/errors.ts";
import { checkOptions, type Known } from "../../format/options.ts";
import { isIndexPath, MAX_INDEX_BYTES, parseIndex } from "../../format/shard_index.ts";
import { quote, quoteSome } from "../../format/text.ts";
import { ModelSource } from "../../model/model_source.ts";
import { mayAccompany } from "../../model/weights/names.ts";
import { CONFIG_NAME } from "../../model/weights/settings.ts";
import { catalogOf, checkIndex } from "../../model/shards.ts";
import type { Catalog, Store } from "../../model/source.ts";
import { RemoteError } from "./failures.ts";
import { openFolder } from "./folder.ts";
import { namesFile, type Place, placeOf, type PlaceOptions } from "./place.ts";
import { RemoteFile } from "./remote_file.ts";
import { readSmallFile } from "./small_file.ts";
import { DistantStore, fetchHeader, FIRST_READ_BYTES, REMOTE_HOST } from "./store.ts";
import { withSurroundings } from "./surroundings.ts";

/** Options of {@linkcode openRemote}. */
export interface RemoteOptions extends PlaceOptions {
  /** Stops the opening. Each job takes a signal of its own. */
  readonly signal?: AbortSignal;
  /** The tensors to keep. Only the headers of the shards that hold them are fetched. */
  readonly names?: Iterable<string> | ((name: string) => boolean);
}

const REMOTE_OPTIONS: Known<RemoteOptions> = {
  headers: true,
  fetch: true,
  retries: true,
  stallMs: true,
  shardUrl: true,
  signal: true,
  names: true,
};

type Wanted = readonly string[] | ((name: string) => boolean) | undefined;

const PARALLEL_HEADERS = 32;
/** What an entry takes beside its name, and room for metadata. */
const ENTRY_BYTES = 96, SLACK_BYTES = 2 ** 14, MAX_FIRST_READ_BYTES = 2 ** 20;

/**
 * Opens a file or an index by its URL, or `hf://owner/repo[@revision][/path]`. Only headers are fetched, and jobs on the
 * result fetch only the bytes that they need.
 *
 * ```ts
 * const model = await openRemote("hf://openai-community/gpt2");
 * const rows = await model.read({ names: ["wte.weight"], slices: { "wte.weight": [[0, 10]] } });
 * ```
 */
export async function openRemote(url: string | URL, options: RemoteOptions = {}): Promise<ModelSource> {
  checkOptions("openRemote()", options, REMOTE_OPTIONS);
  const place = placeOf(url, options), { signal } = options;
  const names = typeof options.names === "object" ? [...options.names] : options.names;
  const open = async (path: string): Promise<Catalog> =>
    withSurroundings(await openCatalog(place, path, { names, signal }), {
      place,
      configPath: pathOfShard(path, CONFIG_NAME),
      signal,
    });
  const catalog = namesFile(place) ? await open(place.path) : await openFolder(place, open, signal);
  const model = new ModelSource(catalog, catalog.tensors);
  return names ? model.select({ names }) : model;
}

async function openCatalog(
  place: Place,
  file: string,
  options: { names: Wanted; signal?: AbortSignal },
): Promise<Catalog> {
  const path = place.nameOf(file), label = quote(path), { names, signal } = options;
  try {
    if (!isIndexPath(file)) return catalogOf({ label, path }, [await openStore(place, file, { signal })], REMOTE_HOST);
    const weightMap = await readIndex(place, file, signal), shards = shardsFor(weightMap, names);
    const stores = await openShards(place, file, { shards, signal });
    const catalog = catalogOf({ label, path, weightMap }, [...new Set(stores.values())], REMOTE_HOST);
    checkIndex(weightMap.entries().filter(([, shard]) => shards.has(shard)), (shard) => stores.get(shard));
    return catalog;
  } catch (error) {
    throw explain(`open ${label}`, error);
  }
}

/** Fetches and checks an index. Throws a `Fault`. */
export async function readIndex(place: Place, path: string, signal?: AbortSignal): Promise<Map<string, string>> {
  const bytes = await readSmallFile(place, path, { maxBytes: MAX_INDEX_BYTES, signal });
  if (!bytes) throw new Fault("invalid-index", `it has more than the ${MAX_INDEX_BYTES} bytes that an index may have.`);
  return parseIndex(bytes);
}

/** The path of a shard of the index at `indexPath`. */
export function pathOfShard(indexPath: string, shard: string): string {
  return [...indexPath.split("/").slice(0, -1), ...shard.split("/").filter((step) => step !== ".")].join("/");
}

/** The shards that `names` need, each with a guess at the size of its header. */
function shardsFor(weightMap: ReadonlyMap<string, string>, names: Wanted): Map<string, number> {
  const sizes = new Map<string, number>();
  for (const [name, shard] of weightMap) {
    sizes.set(shard, (sizes.get(shard) ?? SLACK_BYTES) + name.length + ENTRY_BYTES);
  }
  const wanted = typeof names === "function" ? [...weightMap.keys()].filter((name) => names(name)) : names;
  // A tensor that the index omits may be in any shard.
  if (!Array.isArray(wanted) || !wanted.every((name) => weightMap.has(name))) return sizes;
  // Without its companions in sight, a quantized weight could be cast to wrong numbers.
  const needed = new Set(
    [...wanted, ...weightMap.keys().filter(mayAccompany(wanted))].map((name) => weightMap.get(name)),
  );
  return new Map(sizes.entries().filter(([shard]) => needed.has(shard)));
}

/** The store of each shard by its spelling in the index, in the order of their paths. */
async function openShards(
  place: Place,
  indexPath: string,
  options: { shards: ReadonlyMap<string, number>; signal?: AbortSignal },
): Promise<Map<string, Store>> {
  const { shards } = options,
    stop = new AbortController(),
    signal = AbortSignal.any([stop.signal, options.signal ?? stop.signal]);
  const byPath = Map.groupBy(shards.keys(), (shard) => pathOfShard(indexPath, shard)),
    paths = [...byPath.keys()].sort();
  const stores = new Map<string, Store>(), missing: string[] = [], queue = paths.toReversed();
  await Promise.all(Array.from({ length: PARALLEL_HEADERS }, async () => {
    for (let path; !signal.aborted && (path = queue.pop()) !== undefined;) {
      try {
        const firstBytes = Math.min(MAX_FIRST_READ_BYTES, shards.get(byPath.get(path)![0])!);
        stores.set(path, await openStore(place, path, { firstBytes, signal }));
      } catch (error) {
        if (error instanceof RemoteError && error.isAbsent) missing.push(path);
        else stop.abort(error);
      }
    }
  }));
  signal.throwIfAborted();
  if (missing.length > 0) {
    throw new Fault(
      "missing-shard",
      `the server lacks ${missing.length} of ${paths.length} shards: ${quoteSome(missing.sort())}.`,
    );
  }
  return new Map(paths.flatMap((path) => byPath.get(path)!.map((shard) => [shard, stores.get(path)!] as const)));
}

async function openStore(
  place: Place,
  path: string,
  { firstBytes = FIRST_READ_BYTES, signal }: { firstBytes?: number; signal?: AbortSignal },
): Promise<Store> {
  const file = new RemoteFile(place, path, signal), store = new DistantStore(file.name, file);
  try {
    const header = store.header = await fetchHeader<Store>(file, store, firstBytes);
    file.byteLength = header.fileByteLength;
    file.finishOpening(header.dataOffset);
    return store;
  } catch (error) {
    file.finishOpening();
    throw explain(`open ${quote(file.name)}`, error);
  }
}
