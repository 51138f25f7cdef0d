// Listing the files of one model: a file, an index with its shards, or a set.
import type { ByteSource } from "../engine/source.ts";
import { type Steps, wait } from "../engine/steps.ts";
import { Fault, TensorfileError } from "../format/errors.ts";
import type { Candidate } from "../format/header_reader.ts";
import type { Container } from "../formats/container.ts";
import { checkIsWhole, checkNameIsWhole } from "../formats/distributed/lone_part.ts";
import { extentOf } from "../formats/extent.ts";
import { LIMITS, overLimit } from "../formats/faults.ts";
import { missingFiles } from "../formats/file_set.ts";
import { joinContainers, type JoinedCheckpoint, type ListedContainer } from "../formats/join.ts";
import type { NamingRequest } from "../formats/naming.ts";
import { retryUntilFetched } from "../formats/preview.ts";
import type { PickleUsage } from "../formats/pytorch/pickle.ts";
import type { Format } from "../formats/table.ts";
import type { Place } from "../io/place.ts";
import { joinListings, type Listing, noHeader } from "../listing/listing.ts";
import type { Catalog } from "../model/catalog.ts";
import type { FileFacts } from "../model/files.ts";
import { CONFIG_NAME } from "../quantized/settings.ts";
import { openDataFiles } from "./data_files.ts";
import type { FileOpener, ListedModelFile } from "./file_opener.ts";
import { type LocateRequest, membersIn, type ModelLocation } from "./locate.ts";
import { type NameFilter, openEach, type OpenShards, openShards } from "./shards.ts";
import { type CheckpointSummary, plainSummary } from "./summary.ts";

/** How to find and open a model. */
export interface OpenRequest extends LocateRequest, NamingRequest {
  /** Of a sharded model, opens only the shards that hold these tensors. */
  readonly names?: NameFilter;
  /** Collects what the pickles use. */
  readonly usage?: PickleUsage;
}

/** What the files of one model have given. */
export interface ModelContent extends Pick<Catalog, "tensors" | "metadata"> {
  readonly listings: readonly Listing[];
  readonly facts: FileFacts;
  readonly summary: CheckpointSummary;
  readonly containers: readonly Container[];
  /** The path of one of the files. The configuration lies beside it. */
  readonly file: string;
  /** Whether the other files of its folder are meant for a model with these names. */
  readonly fitsFolder: boolean;
}

/** One opening. */
export interface OpenContext {
  readonly place: Place;
  readonly opener: FileOpener;
  readonly request: OpenRequest;
}

/** Lists a file or its shards. Throws a `Fault`. */
export function* readFiles(opening: OpenContext, located: ModelLocation): Steps<ModelContent> {
  const { place, opener, request } = opening;
  const { path } = located;
  if (!request.asStored && request.formats.some(({ kind }) => kind === "set")) checkNameIsWhole(place.nameOf(path));
  const list = opener.list.bind(opener);
  const { shards, weightMap } = located.shards
    ? yield* openWithoutIndex(place, located.shards, list)
    : yield* openShards(place, path, { list, names: request.names, holds: holdsTensor });
  const checkpoints = shards.flatMap((listing) => listing.container ? [{ listing, container: listing.container }] : []);
  if (checkpoints.length === 0) {
    const stamps = new Set(shards.flatMap(({ stamp }) => stamp ?? []));
    const provenance = place.isLocal ? { path: place.addressOf(path)!, stamps } : undefined;
    const facts = { weightMap, provenance };
    return {
      ...joinListings(shards),
      listings: shards,
      facts,
      summary: plainSummary(),
      containers: [],
      file: path,
      fitsFolder: true,
    };
  }
  if (checkpoints.length < shards.length) {
    throw new Fault("invalid-index", "some of its shards are safetensors, and some are not. Download them again.");
  }
  const otherFiles: Listing[] = [];
  for (const { container } of checkpoints) {
    otherFiles.push(...yield* openDataFiles(place, container, { owner: path, opener }));
  }
  const joined = yield* retryUntilFetched(() =>
    joinContainers(checkpoints, { ...request, isListingOnly: place.isListingOnly, otherFiles })
  );
  if (!request.asStored) yield* checkIsWhole(joined, request, () => namesBeside(place, path));
  const fitsFolder = !shards[0].format.hasOwnNames;
  return contentOf(joined, checkpoints, { listings: [...shards, ...otherFiles], file: path, fitsFolder });
}

/** The paths of each container's tensors, once an index has asked. */
const tensorPaths = new WeakMap<Container, ReadonlySet<string>>();

function holdsTensor({ container, entries }: ListedModelFile, name: string): boolean {
  if (!container) return entries.has(name);
  if (!tensorPaths.has(container)) tensorPaths.set(container, new Set(container.tensors.map(({ path }) => path)));
  return tensorPaths.get(container)!.has(name);
}

function* openWithoutIndex(
  place: Place,
  paths: readonly string[],
  list: (path: string) => Steps<ListedModelFile>,
): Steps<OpenShards<ListedModelFile>> {
  const { found, missing } = yield* openEach(place, paths, list);
  if (missing.length > 0) throw missingFiles(missing);
  return { shards: paths.map((path) => found.get(path)!) };
}

/** The names in the folder of a file, or none if that cannot be listed. */
function* namesBeside(place: Place, path: string): Steps<readonly string[]> {
  try {
    return (yield* wait(place.list(place.folderOf(path)))).files;
  } catch (error) {
    if (error instanceof TensorfileError) return [];
    throw error;
  }
}

/** Lists the files of a set, and joins their parts. Throws a `Fault`. */
export function* readSet(
  { place, opener, request }: OpenContext,
  { path: folder, set }: ModelLocation,
): Steps<ModelContent> {
  const { format, names: all } = set!;
  const { isListingOnly } = place;
  if (all.length > LIMITS.files) throw overLimit("the files of one checkpoint", LIMITS.files);
  const needed = all.filter((name) => !(isListingOnly && format.isData?.(name)));
  const names = new Map(needed.map((name) => [place.within(folder, name), name]));
  const { found, missing } = yield* openEach(place, [...names.keys()], (path) =>
    opener.open(path, (file) => ({
      ...noHeader(),
      parsed: format.read(extentOf(file as Candidate & ByteSource), names.get(path)!),
    })));
  if (missing.length > 0) throw missingFiles(missing.map((path) => names.get(path)!).sort());

  const parsed = new Map(Array.from(names, ([path, name]) => [name, found.get(path)!.parsed]));
  const otherFiles = [...found.values()];
  const hasConfig = format.needsConfig && request.ranks === undefined &&
    (yield* wait(place.list(folder))).files.includes(CONFIG_NAME);
  const config = hasConfig ? yield* membersIn(place, place.within(folder, CONFIG_NAME)) : new Map();
  const close = (): void => otherFiles.forEach((file) => file.close?.());
  const fitsFolder = !request.formats.some((row) => row.kind === "file" && row.split === format && row.hasOwnNames);
  return yield* retryUntilFetched(() => {
    // A tensor may lie in several files, so one listing stands for them all.
    const listing = { ...noHeader(), path: place.nameOf(folder), source: new Uint8Array(), close };
    const shards = [{ listing, container: format.join(parsed, { ranks: request.ranks, config }) }];
    const joined = joinContainers(shards, { ...request, isListingOnly, otherFiles });
    return contentOf(joined, shards, { listings: [listing], file: place.within(folder, all[0]), fitsFolder });
  });
}

function contentOf(
  { tensors, metadata, summary, checkCrcs }: JoinedCheckpoint,
  shards: readonly ListedContainer[],
  rest: Pick<ModelContent, "listings" | "file" | "fitsFolder">,
): ModelContent {
  const containers = shards.map(({ container }) => container);
  const format = containers[0].format as Format;
  return { ...rest, tensors, metadata, containers, facts: { checkCrcs }, summary: { ...summary, format } };
}
