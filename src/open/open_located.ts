// Opening a model of any format, on any place.

import { wrappersOf } from "../architectures/wrappers.ts";
import type { ByteSource } from "../engine/source.ts";
import { type Awaitable, type Steps, wait } from "../engine/steps.ts";
import { explain, type Fault, UsageError } from "../format/errors.ts";
import { foreignFormatOf } from "../format/foreign.ts";
import type { Candidate } from "../format/header_reader.ts";
import { SNIFF_BYTES } from "../format/wrong_file.ts";
import { type Container, readContainer } from "../formats/container.ts";
import { extentOf, headOf } from "../formats/extent.ts";
import { LIMITS, overLimit, unsupported } from "../formats/faults.ts";
import { lacking } from "../formats/file_set.ts";
import { checkNotSplit } from "../formats/gguf/split.ts";
import { patiently } from "../formats/preview.ts";
import type { Usage } from "../formats/pytorch/pickle.ts";
import type { LeftOut } from "../formats/pytorch/walk.ts";
import type { Place } from "../io/place.ts";
import { type Listing, noHeader, type Reader } from "../listing/listing.ts";
import { type Catalog, closeCatalog } from "../model/catalog.ts";
import { ModelSource } from "../model/model_source.ts";
import { pipelineOf } from "../model/pipeline.ts";
import { catalogOfShards } from "./catalog.ts";
import { checkIsNoRankShard, checkIsWhole, checkNameIsWhole } from "./distributed.ts";
import { type Choosing, configIn, type Located } from "./locate.ts";
import { type NamingOptions, wrapperNamingOf } from "./naming.ts";
import { openEach, openFiles } from "./shards.ts";
import { type Opened, plainlyOpened, withNotes } from "./summary.ts";

/** How to open the files of a model. */
export interface LocatedOptions extends NamingOptions, Choosing {
  /** Drops what wrappers have added to the names, and refuses a file that is only a part of a model. */
  readonly isWhole?: boolean;
  /** Collects what the pickles use. */
  readonly usage?: Usage;
}

/** What opening needs of the place where a model is. */
export interface Whereabouts {
  readonly place: Place;
  /** Whether its checkpoints are only listed. Their tensors then cannot be read. */
  readonly isListingOnly?: boolean;
  openSafetensors(path: string): Awaitable<Catalog>;
  /** Adds what the configuration beside the file at `path` says to the catalog of a checkpoint. */
  surround?(catalog: Catalog, path: string): Awaitable<Catalog>;
  /** The names in the folder of that file, if they are known. */
  namesBeside?(path: string): string[];
}

/** What the reader of checkpoints adds to a listing. */
interface Shard {
  readonly container: Container;
  /** The paths of its tensors, once an index has asked. */
  paths?: ReadonlySet<string>;
}

/** Opens the files that were located. After a failure nothing stays open. */
export function* openLocated(located: Located, where: Whereabouts, options: LocatedOptions): Steps<Opened> {
  const { path, set, components, notes } = located;
  const opened = yield* components
    ? openPipeline(located, where, options)
    : set
    ? openSet(located, where, options)
    : openFile(path, where, options);
  return withNotes(opened, notes);
}

function* openPipeline({ path, components }: Located, where: Whereabouts, options: LocatedOptions): Steps<Opened> {
  const all = new Map<string, Opened>();
  try {
    if (options.select !== undefined) throw new UsageError("To select from a pipeline, name one of its folders.");
    for (const [name, located] of components!) {
      all.set(name, yield* openLocated({ ...located, notes: [] }, where, options));
    }
  } catch (error) {
    for (const { catalog } of all.values()) closeCatalog(catalog);
    throw error;
  }
  const leftOut = (list: "skipped" | "others"): LeftOut[] =>
    [...all].flatMap(([name, { summary }]) => summary[list].map((row) => ({ ...row, path: `${name}/${row.path}` })));
  const summaries = Array.from(all.values(), ({ summary }) => summary);
  const format = summaries.find(({ format }) => format !== "safetensors")?.format ?? "safetensors";
  const opened = plainlyOpened(
    pipelineOf(where.place.nameOf(path), new Map(Array.from(all, ([name, { catalog }]) => [name, catalog]))),
  );
  const notes = summaries.flatMap(({ notes }) => notes);
  return {
    ...opened,
    summary: { ...opened.summary, format, skipped: leftOut("skipped"), others: leftOut("others"), notes },
  };
}

/** The format is told from the content. */
function* openFile(path: string, where: Whereabouts, options: LocatedOptions): Steps<Opened> {
  const { place } = where;
  const name = place.nameOf(path);
  try {
    if (options.isWhole && !options.isStrict) checkNameIsWhole(name);
    const catalog = yield* wait(where.openSafetensors(path));
    try {
      if (!(options.prefersCheckpoint && options.isWhole)) return plainlyOpened(catalog);
      checkIsNoRankShard(catalog);
      return unwrapped(catalog);
    } catch (error) {
      closeCatalog(catalog);
      throw error;
    }
  } catch (error) {
    if (options.isStrict || (error as Partial<Fault>).code !== "not-safetensors") throw explain("open", error, name);
  }
  const reader: Reader<Shard> = (file, listing) => {
    const extent = extentOf(file as Candidate & ByteSource);
    const foreign = foreignFormatOf(listing.path ?? "", headOf(extent, SNIFF_BYTES));
    if (foreign) throw unsupported(`it is ${foreign}, which we do not read`);
    return { ...noHeader(), container: readContainer(extent, options.usage) };
  };
  const bare = yield* openFiles(place, path, {
    reader,
    holds: (shard, name) => (shard.paths ??= new Set(shard.container.tensors.map(({ path }) => path))).has(name),
    finish({ listings }) {
      const shards = listings.map((listing) => ({ listing, container: listing.container }));
      for (const { container } of shards) checkNotSplit(container);
      const opened = catalogOfShards(shards, name, {
        ...options,
        isListingOnly: where.isListingOnly,
      });
      if (options.isWhole) checkIsWhole(opened, options, () => where.namesBeside?.(path) ?? []);
      return opened;
    },
  });
  return yield* surrounded(bare, where, path);
}

function* surrounded(opened: Opened, where: Whereabouts, path: string): Steps<Opened> {
  return { ...opened, catalog: yield* wait(where.surround?.(opened.catalog, path) ?? opened.catalog) };
}

/** A safetensors model without what training wrappers have added to its names. */
function unwrapped(catalog: Catalog): Opened {
  const wrappers = wrappersOf([...catalog.tensors.keys()]);
  const rename = wrappers.unwrap;
  if (wrappers.prefix === "" && wrappers.steps.length === 0) return plainlyOpened(catalog);
  const { metadata } = new ModelSource(catalog, catalog.tensors).select({ rename });
  const tensors = new Map(
    Array.from(catalog.tensors, ([name, stored]) => [rename(name), { ...stored, name: rename(name) }]),
  );
  const opened = plainlyOpened({ ...catalog, metadata, tensors });
  return { ...opened, summary: { ...opened.summary, ...wrapperNamingOf(wrappers) } };
}

function* openSet({ path, set }: Located, where: Whereabouts, options: LocatedOptions): Steps<Opened> {
  const { place, isListingOnly } = where;
  const { format, names: all } = set!;
  const label = place.nameOf(path);
  const names = new Map(
    all.filter((name) => !(isListingOnly && format.isData?.(name))).map((name) => [place.within(path, name), name]),
  );
  const listings = new Map<string, Listing & { parsed: unknown }>();
  const close = (): void => listings.forEach((listing) => listing.close?.());
  const open = (file: string): Awaitable<Listing & { parsed: unknown }> =>
    place.open(
      file,
      (start) => ({ ...noHeader(), parsed: format.read(extentOf(start as Candidate & ByteSource), names.get(file)!) }),
    );
  try {
    if (all.length > LIMITS.files) throw overLimit("the files of one checkpoint", LIMITS.files);
    const missing = yield* openEach([...names.keys()], { place, open }, listings);
    if (missing.length > 0) throw lacking(missing.map((file) => names.get(file)!).sort());
    const parsed = new Map(Array.from(names, ([file, name]) => [name, listings.get(file)!.parsed]));
    const heldBytes = listings.values().reduce((sum, { source }) => sum + source.byteLength, 0);
    const config = format.needsConfig ? yield* configIn(place, path) : new Map();
    const bare = yield* patiently(() => {
      const listing = { ...noHeader(), path: label, source: new Uint8Array(), close };
      const shards = [{ listing, container: format.join(parsed, { ranks: options.ranks, config }) }];
      return catalogOfShards(shards, label, { ...options, isListingOnly, heldBytes });
    });
    return yield* surrounded(bare, where, place.within(path, all[0]));
  } catch (error) {
    close();
    throw explain("open", error, label);
  }
}
