// Opening a model of any format, on any place.

import type { ByteSource } from "../engine/source.ts";
import { explain, UsageError } from "../format/errors.ts";
import { foreignFormatOf } from "../format/foreign.ts";
import { type Candidate, readHeader } from "../format/header_reader.ts";
import { SNIFF_BYTES } from "../format/wrong_file.ts";
import { settingsBeside } from "../io/files/config_file.ts";
import { isFolder } from "../io/files/folder.ts";
import { openCatalog, type OpenOptions } from "../io/files/open.ts";
import { anchored } from "../io/files/paths.ts";
import { diskPlace } from "../io/files/place.ts";
import { codeOf } from "../io/files/system_error.ts";
import { resolveCached } from "../io/hub/cache.ts";
import { type Catalog, closeCatalog, type Listing, noHeader, type Reader } from "../model/listing.ts";
import { ModelSource } from "../model/model_source.ts";
import { pipelineOf } from "../model/pipeline.ts";
import { type Awaitable, type Place, runSync, type Steps, wait } from "../model/place.ts";
import { openEach, openFiles } from "../model/shards.ts";
import { type Container, readContainer } from "../readers/checkpoint/container.ts";
import { extentOf, headOf } from "../readers/checkpoint/extent.ts";
import { LIMITS, overLimit, unsupported } from "../readers/checkpoint/faults.ts";
import type { Usage } from "../readers/checkpoint/pickle.ts";
import type { LeftOut } from "../readers/checkpoint/walk.ts";
import { lacking } from "../readers/file_set.ts";
import { checkNotSplit } from "../readers/gguf/split.ts";
import { catalogOfShards } from "./catalog.ts";
import { checkIsNoRankShard, checkIsWhole, checkNameIsWhole } from "./distributed.ts";
import { type Choosing, locate, type Located, locateFile } from "./locate.ts";
import { type NamingOptions, wrapperPrefixOf } from "./naming.ts";
import { type Opened, plainlyOpened } from "./summary.ts";

/** How to open a model of any format. */
export interface AnyOptions extends OpenOptions, NamingOptions, Choosing {
  /** Drops a wrapper's prefix from the names, and refuses a file that is only a part of a model. */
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
  settingsBeside?(path: string): Catalog["readSettings"];
}

/** What the reader of checkpoints adds to a listing. */
interface Shard {
  readonly container: Container;
  /** The paths of its tensors, once an index has asked. */
  paths?: ReadonlySet<string>;
}

/** Opens a file, an index or a folder on a disk. */
export function openOnDisk(given: string, options: AnyOptions): Opened {
  const path = resolveCached(given), place = diskPlace(options);
  if (!isFolder(path)) return openLocatedOnDisk(locateFile(place, path), options);
  return inFolder(openLocatedOnDisk(runSync(locate(place, path, options)), options), { folder: anchored(path) });
}

/** Opens files that were located on a disk. */
export function openLocatedOnDisk(located: Located, options: AnyOptions): Opened {
  const openSafetensors = (file: string): Catalog => openCatalog(file, { mmap: options.mmap }, { reader: readHeader });
  return runSync(openLocated(located, { place: diskPlace(options), openSafetensors, settingsBeside }, options));
}

/** Notes the folder that a model was opened by. A GGUF model's names would not fit a configuration beside it. */
export function inFolder(opened: Opened, home: Pick<Catalog, "folder" | "ownNames">): Opened {
  return opened.summary.format === "gguf" ? opened : { ...opened, catalog: { ...opened.catalog, ...home } };
}

/** Opens the files that were located. After a failure nothing stays open. */
export function* openLocated(located: Located, where: Whereabouts, options: AnyOptions): Steps<Opened> {
  const { path, set, components, notes } = located;
  const opened = yield* components
    ? openPipeline(located, where, options)
    : set
    ? openSet(located, where, options)
    : openFile(path, where, options);
  return { ...opened, summary: { ...opened.summary, notes: [...notes, ...opened.summary.notes] } };
}

function* openPipeline({ path, components }: Located, where: Whereabouts, options: AnyOptions): Steps<Opened> {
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
function* openFile(path: string, where: Whereabouts, options: AnyOptions): Steps<Opened> {
  const { place } = where, name = place.nameOf(path);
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
    if (options.isStrict || codeOf(error) !== "not-safetensors") throw explain("open", error, name);
  }
  const reader: Reader<Shard> = (file, listing) => {
    const extent = extentOf(file as Candidate & ByteSource),
      foreign = foreignFormatOf(listing.path!, headOf(extent, SNIFF_BYTES));
    if (foreign) throw unsupported(`it is ${foreign}, which we do not read`);
    return { ...noHeader(), container: readContainer(extent, options.usage) };
  };
  return yield* openFiles(place, path, {
    reader,
    holds: (shard, name) => (shard.paths ??= new Set(shard.container.tensors.map(({ path }) => path))).has(name),
    finish({ listings }) {
      const shards = listings.map((listing) => ({ listing, container: listing.container }));
      for (const { container } of shards) checkNotSplit(container);
      const opened = catalogOfShards(shards, { path: name, readSettings: where.settingsBeside?.(path) }, {
        ...options,
        isListingOnly: where.isListingOnly,
      });
      if (options.isWhole) checkIsWhole(name, opened, options);
      return opened;
    },
  });
}

/** A safetensors model without the prefix of a training wrapper, if it has one. */
function unwrapped(catalog: Catalog): Opened {
  const wrapperPrefix = wrapperPrefixOf([...catalog.tensors.keys()]),
    rename = (name: string): string => name.slice(wrapperPrefix.length);
  if (wrapperPrefix === "") return plainlyOpened(catalog);
  const { metadata } = new ModelSource(catalog, catalog.tensors).select({ rename });
  const tensors = new Map(
    Array.from(catalog.tensors, ([name, stored]) => [rename(name), { ...stored, name: rename(name) }]),
  );
  const opened = plainlyOpened({ ...catalog, metadata, tensors });
  return { ...opened, summary: { ...opened.summary, wrapperPrefix } };
}

function* openSet({ path, set }: Located, where: Whereabouts, options: AnyOptions): Steps<Opened> {
  const { place, isListingOnly } = where, { format, names: all } = set!, label = place.nameOf(path);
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
    const container = format.join(new Map(Array.from(names, ([file, name]) => [name, listings.get(file)!.parsed])));
    const heldBytes = listings.values().reduce((sum, { source }) => sum + source.byteLength, 0);
    const listing = { ...noHeader(), path: label, source: new Uint8Array(), close };
    const about = { path: label, readSettings: where.settingsBeside?.(place.within(path, all[0])) };
    return catalogOfShards([{ listing, container }], about, { ...options, isListingOnly, heldBytes });
  } catch (error) {
    close();
    throw explain("open", error, label);
  }
}
