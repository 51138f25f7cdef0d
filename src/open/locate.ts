// Which files are the model that a path stands for. The rule works on names, so it serves a disk, a server and blobs alike.
import { type Steps, wait } from "../engine/steps.ts";
import { isWeightsName, lastStepOf } from "../format/file_kinds.ts";
import { modelOfIndex } from "../format/shard_index.ts";
import { quoteSome } from "../format/text.ts";
import type { FileSet } from "../formats/file_set.ts";
import type { ModelFormat } from "../formats/format.ts";
import type { Place } from "../io/place.ts";
import { MAX_CONFIG_BYTES } from "../quantized/settings.ts";
import { candidatesIn, chooseInTier, hasUsualStem, notesOnChoice, preferredOf } from "./candidates.ts";
import { noVariant, ofVariant } from "./folder.ts";
import { explainNoModel } from "./no_model.ts";
import { parseConfig, UnreadableConfigError } from "./parse_config.ts";

/** A file that names a folder holds no more than this. */
const MAX_POINTER_BYTES = 256;

/** What to look for. */
export interface LocateRequest {
  readonly formats: readonly ModelFormat[];
  /** In a folder, takes the weights of this variant. */
  readonly variant?: string;
}

/** One model's files. */
export interface ModelLocation {
  /** A file or an index. For a set or a pipeline, its folder. */
  readonly path: string;
  /** The folder that stood for it, if a folder was named. It may be above `path`. */
  readonly folder?: string;
  /** A format of several files, with their names in the folder at `path`. */
  readonly set?: { readonly format: FileSet; readonly names: readonly string[] };
  /** The paths of its shards, if they were found with no index. */
  readonly shards?: readonly string[];
  /** The models of a pipeline, by their folders. */
  readonly components?: ReadonlyMap<string, ModelLocation>;
  /** What a user should know of the choice. */
  readonly notes: readonly string[];
}

/** The model that `path` stands for. Throws if it is a folder with none, or with several and no usual one. */
export function* locate(place: Place, path: string, search: LocateRequest): Steps<ModelLocation> {
  if (!(yield* wait(place.isFolder(path)))) return locateFile(place, path, search);
  return { ...yield* locateInFolder(place, path, search), folder: path };
}

/** One part of a split model stands for all. */
function locateFile(place: Place, path: string, { formats }: LocateRequest): ModelLocation {
  for (const format of formats) {
    if (format.kind !== "file" || !format.split) continue;
    const names = format.split.filesAmong([lastStepOf(path)]);
    if (names.length > 0) return { path: place.folderOf(path), set: { format: format.split, names }, notes: [] };
  }
  return { path, notes: [] };
}

function* locateInFolder(place: Place, folder: string, search: LocateRequest): Steps<ModelLocation> {
  const found = (yield* locatePipeline(place, folder, search)) ?? (yield* locateHere(place, folder, search)) ??
    (yield* locateBelow(place, folder, search));
  if (found) return found;
  throw yield* explainNoModel(place, folder, search);
}

/** A model among the files of `folder` itself. */
function* locateHere(place: Place, folder: string, search: LocateRequest): Steps<ModelLocation | undefined> {
  const { files } = yield* wait(place.list(folder));
  const tiers = yield* candidatesIn(place, folder, search);
  // The files of a distributed checkpoint look like single checkpoints, so only a model of a usual name comes before them.
  if (!tiers.some(hasUsualStem)) {
    for (const format of search.formats.filter((format) => format.kind === "set")) {
      const names = format.filesAmong(files);
      if (names.length > 0) return { path: folder, set: { format, names }, notes: [] };
    }
  }
  const tier = preferredOf(tiers);
  if (!tier) return undefined;
  const name = chooseInTier(place.nameOf(folder), tier);
  const located = locateFile(place, place.within(folder, name), search);
  return { ...located, notes: yield* notesOnChoice(place, folder, { name, tier, tiers }) };
}

/** A model in a folder in which a trainer or an exporter puts it. */
function* locateBelow(place: Place, folder: string, search: LocateRequest): Steps<ModelLocation | undefined> {
  const { files, folders } = yield* wait(place.list(folder));
  for (const format of search.formats) {
    if (format.kind !== "file" && format.kind !== "set") continue;
    const names = [...format.usualFolders ?? []];
    if (format.kind === "set" && format.pointerName && files.includes(format.pointerName)) {
      const pointer = yield* wait(place.readSmall(place.within(folder, format.pointerName), MAX_POINTER_BYTES));
      names.push(new TextDecoder().decode(pointer).trim());
    }
    for (const name of names.filter((name) => folders.includes(name))) {
      const found = yield* locateHere(place, place.within(folder, name), search);
      if (found) return found;
    }
  }
}

/** Each folder that a pipeline's index names and that holds weights. As in diffusers, one may lack the variant. */
function* locatePipeline(place: Place, folder: string, search: LocateRequest): Steps<ModelLocation | undefined> {
  const indexName = search.formats.find((format) => format.kind === "pipeline")?.indexName;
  const listed = yield* wait(place.list(folder));
  if (indexName === undefined || !listed.files.includes(indexName)) return undefined;
  const index = yield* membersIn(place, place.within(folder, indexName));
  const components = new Map<string, ModelLocation>();
  const plain: string[] = [];
  for (const name of listed.folders.filter((name) => index.has(name))) {
    const inner = place.within(folder, name);
    const weights = (yield* wait(place.list(inner))).files.filter((file) => isWeightsName(file) || modelOfIndex(file));
    if (weights.length === 0) continue;
    const hasVariant = ofVariant(weights, search.variant).length > 0;
    if (!hasVariant) plain.push(name);
    components.set(name, yield* locateInFolder(place, inner, hasVariant ? search : { formats: search.formats }));
  }
  if (components.size === 0) return undefined;
  if (plain.length === components.size) throw noVariant(place.nameOf(folder), search.variant!, plain);
  const notes = [...components.values()].flatMap((component) => component.notes);
  if (plain.length > 0) notes.push(`Took the plain weights of ${quoteSome(plain)}, which lack that variant.`);
  return { path: folder, components, notes };
}

/** The members of a JSON file. */
export function* membersIn(place: Place, path: string): Steps<Map<string, unknown>> {
  const bytes = yield* wait(place.readSmall(path, MAX_CONFIG_BYTES));
  if (!bytes) throw new UnreadableConfigError(place.nameOf(path), `it has more than ${MAX_CONFIG_BYTES} bytes`);
  return parseConfig(new TextDecoder().decode(bytes), place.nameOf(path));
}
