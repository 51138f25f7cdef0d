// From the files of a model to its catalog, for any format on any place.
import { type Steps, wait } from "../engine/steps.ts";
import { explain, UsageError } from "../format/errors.ts";
import { isIndexPath } from "../format/shard_index.ts";
import { quote } from "../format/text.ts";
import type { Place } from "../io/place.ts";
import { catalogOf, type HomeFolder } from "../model/catalog.ts";
import { ownFiles } from "../model/files.ts";
import { pipelineOf } from "../model/pipeline.ts";
import { groupingOf } from "../model/weights.ts";
import { fetchMarkers } from "../quantized/markers.ts";
import { FileOpener } from "./file_opener.ts";
import type { ModelLocation } from "./locate.ts";
import { type ModelContent, type OpenContext, type OpenRequest, readFiles, readSet } from "./read_files.ts";
import { settingsReaderOf } from "./settings.ts";
import { type OpenedModel, summaryOfPipeline, withNotes } from "./summary.ts";

/** Opens the files that were located. After a failure nothing stays open. */
export function* openLocated(place: Place, located: ModelLocation, request: OpenRequest): Steps<OpenedModel> {
  const opener = new FileOpener(place, request);
  try {
    const open = located.components ? openPipeline : openSingle;
    return withNotes(yield* open({ place, opener, request }, located), located.notes);
  } catch (error) {
    opener.abandon();
    throw error;
  }
}

function* openPipeline(opening: OpenContext, located: ModelLocation): Steps<OpenedModel> {
  const { place, request } = opening;
  if (request.select !== undefined) throw new UsageError("To select from a pipeline, name one of its folders.");
  const all = new Map<string, OpenedModel>();
  for (const [name, component] of located.components!) all.set(name, yield* openSingle(opening, component));
  const catalogs = new Map(Array.from(all, ([name, { catalog }]) => [name, catalog]));
  const paths = [...all.values()].flatMap((opened) => opened.paths);
  const fitsFolder = all.values().every((opened) => opened.fitsFolder);
  const catalog = pipelineOf(
    place.nameOf(located.path),
    catalogs,
    fitsFolder ? homeFolderOf(place, located, paths) : undefined,
  );
  if (!place.isLocal) yield* wait(fetchMarkers(catalog.files, groupingOf(catalog).weights.values(), place.signal));
  const summary = summaryOfPipeline(new Map(Array.from(all, ([name, { summary }]) => [name, summary])));
  return { catalog, summary, containers: [], paths, fitsFolder };
}

function* openSingle(opening: OpenContext, located: ModelLocation): Steps<OpenedModel> {
  const { place, opener, request } = opening;
  const path = place.nameOf(located.path);
  const earlierFiles = opener.paths.length;
  let read: ModelContent;
  try {
    read = yield* located.set ? readSet(opening, located) : readFiles(opening, located);
  } catch (error) {
    throw explain("open", error, path);
  }
  const { tensors, metadata, summary, containers, fitsFolder } = read;
  const paths = opener.paths.slice(earlierFiles);
  if (isIndexPath(located.path)) paths.push(located.path);
  const files = ownFiles(read.listings, { ...read.facts, webOptions: place.webOptions });
  const home = fitsFolder && !request.names ? homeFolderOf(place, located, paths) : undefined;
  const readSettings = yield* settingsReaderOf(place, read.file, { tensors, files });
  const catalog = catalogOf({ label: quote(path), path, tensors, metadata, files, home, readSettings });
  return { catalog, summary, containers, paths, fitsFolder };
}

function homeFolderOf(place: Place, { folder }: ModelLocation, paths: readonly string[]): HomeFolder | undefined {
  const address = folder === undefined ? undefined : place.addressOf(folder);
  if (address === undefined) return undefined;
  return { address, ownNames: paths.map((path) => place.relative(folder!, path)), amendments: [] };
}
