// Opening a model of any format with no disk: from blobs, or by ranges of a URL.
import { runAsync } from "../engine/steps.ts";
import { isWeightsName, lastStepOf } from "../format/file_kinds.ts";
import { checkOptions } from "../format/options.ts";
import { EXTENSION, isIndexPath, modelOfShard } from "../format/shard_index.ts";
import { quote, quoteSome } from "../format/text.ts";
import { DCP_SAFETENSORS } from "../formats/distributed/dcp_safetensors.ts";
import { siteOf } from "../io/web/address.ts";
import { BlobPlace, type Blobs } from "../io/web/blob_place.ts";
import type { DistantPlace } from "../io/web/distant_place.ts";
import { WebPlace } from "../io/web/place.ts";
import { SITE_OPTIONS } from "../io/web/site.ts";
import type { Catalog } from "../model/catalog.ts";
import { groupingOf } from "../model/weights.ts";
import { fetchMarkers } from "../quantized/markers.ts";
import { blobAt, catalogOfBlobs } from "./blob.ts";
import { filesOf, locate, type Located, locateFile } from "./locate.ts";
import { locateOnSite } from "./locate_on_site.ts";
import { NAMING_OPTIONS, type NamingOptions } from "./naming.ts";
import { openLocated } from "./open_located.ts";
import { openDistantCatalog, type RemoteOptions } from "./remote.ts";
import { AnyModel, checkSelectApplies, type Opened, plainlyOpened, withNotes } from "./summary.ts";
import { withSurroundings } from "./surroundings.ts";

/** Options of a page's {@linkcode openModel}. */
export interface PageModelOptions extends NamingOptions, Omit<RemoteOptions, "names"> {}

/**
 * Opens safetensors, GGUF or any checkpoint, from a blob, from the files of a folder, or by a URL. Among several files,
 * the model is chosen as in a folder on a disk. Only what lists the tensors is read.
 *
 * ```ts
 * import { readFileSync } from "node:fs";
 *
 * const model = await openModel(new Blob([readFileSync("last.ckpt")]), { select: "state_dict" });
 * console.log(model.summary.format, await model.read());
 * ```
 */
export async function openModel(input: Blobs | string | URL, options: PageModelOptions = {}): Promise<AnyModel> {
  checkOptions("openModel()", options, { ...NAMING_OPTIONS, ...SITE_OPTIONS, signal: true, variant: true });
  const given = await blobAt(input) ?? input;
  const opened =
    await (typeof given === "string" || given instanceof URL ? openAddress(given, options) : openBlobs(given, options));
  options.signal?.throwIfAborted();
  checkSelectApplies(options.select, [opened]);
  const { catalog } = opened;
  if (catalog.components) await fetchMarkers(catalog, groupingOf(catalog).weights.values(), options.signal);
  return new AnyModel(withNotes(opened, notesOnShards(catalog)));
}

function notesOnShards({ path = "", listings, metadata, components }: Catalog): string[] {
  const name = lastStepOf(path);
  const keys = components ? [] : listings.flatMap(({ metadata }) => Object.keys(metadata));
  const disputed = [...new Set(keys)].filter((key) => !(key in metadata));
  if (modelOfShard(name) && !/-of-0*1\b/.test(name)) return [`${quote(name)} is only one shard of a model.`];
  return disputed.length > 0 ? [`The metadata leaves out ${quoteSome(disputed)}, in which the shards differ.`] : [];
}

async function openAddress(address: string | URL, options: PageModelOptions): Promise<Opened> {
  const site = siteOf(address, options);
  using place = new WebPlace(site, options.signal, { isReadable: true });
  return await openAt(place, (await locateOnSite(site, place, options)).located, options);
}

async function openBlobs(blobs: Blobs, options: PageModelOptions): Promise<Opened> {
  using place = new BlobPlace(blobs, options.signal);
  const paths = [...place.blobs.keys()];
  if (paths.length === 1) return await openAt(place, locateFile(place, paths[0]), options);
  let folder = "";
  let names;
  while ((names = place.list(folder)).files.length === 0 && names.folders.length === 1) {
    folder = place.within(folder, names.folders[0]);
  }
  const weights = names.files.filter(isWeightsName);
  const pathOf = (name: string): string => place.within(folder, name);
  // People pick the shards and leave their index. The numbers in their names then show whether they are whole.
  const areShards = weights.length > 0 && options.variant === undefined &&
    weights.every((name) => name.endsWith(EXTENSION) && modelOfShard(name));
  if (areShards && !names.files.some(isIndexPath) && DCP_SAFETENSORS.filesAmong(weights).length === 0) {
    const shards = weights.map(pathOf).map((path) => [path, place.blobs.get(path)!] as const);
    return plainlyOpened(await withSurroundings(await catalogOfBlobs(shards), place, shards[0][0]));
  }
  const located = await runAsync(locate(place, folder, options));
  const opened = await openAt(place, located, options);
  const own = new Set(await runAsync(filesOf(place, located)));
  const others = weights.filter((name) => !own.has(pathOf(name)) && !located.notes.some((note) => note.includes(name)));
  return withNotes(
    opened,
    others.length > 0 ? [`Did not read ${quoteSome(others)}, which the model does not use.`] : [],
  );
}

function openAt(place: DistantPlace, located: Located, options: PageModelOptions): Promise<Opened> {
  return runAsync(openLocated(located, {
    place,
    openSafetensors: (file) => openDistantCatalog(place, file),
    surround: (catalog, file) => withSurroundings(catalog, place, file),
    namesBeside: (file) => place instanceof BlobPlace ? place.list(place.folderOf(file)).files : [],
  }, { ...options, isWhole: true }));
}
