// Which files of a folder are its model, in any format. The rules work on names, so they serve a disk and the Hub alike.
import { type Steps, wait } from "../engine/steps.ts";
import { isTrainingState, isWeightsName, lastStepOf } from "../format/file_kinds.ts";
import { membersOf } from "../format/json.ts";
import { isIndexPath, modelOfIndex, modelOfShard, USUAL_NAMES } from "../format/shard_index.ts";
import { quote, quoteSome } from "../format/text.ts";
import { DCP } from "../formats/distributed/dcp.ts";
import { DCP_SAFETENSORS, RANK_SHARD_NAME } from "../formats/distributed/dcp_safetensors.ts";
import { DTENSOR } from "../formats/distributed/dtensor.ts";
import { ZERO } from "../formats/distributed/zero.ts";
import type { FileSet } from "../formats/file_set.ts";
import { GGUF_PARTS, ggufPartsOf } from "../formats/gguf/split.ts";
import type { Place } from "../io/place.ts";
import { noHeader } from "../listing/listing.ts";
import { CONFIG_NAME, MAX_CONFIG_BYTES } from "../quantized/settings.ts";
import { chooseAmong, chooseModel, modelsIn, noVariant, ofVariant } from "./folder.ts";

/** What transformers, diffusers and PEFT call their pickles. */
const USUAL_PICKLES = [
  "pytorch_model.bin",
  "diffusion_pytorch_model.bin",
  "adapter_model.bin",
  "pytorch_model_fsdp.bin",
];
const USUAL_STEM = /^(?:pytorch_|adapter_|diffusion_pytorch_)?model(?:_fsdp)?\./;
const CHECKPOINT_NAME = /\.(?:bin|pt|pth|ckpt|pkl|npy|npz|gguf)(?:\.index(?:\.[^.]+)?\.json)?$/;
const DISTRIBUTED: readonly FileSet[] = [DCP, DCP_SAFETENSORS, ZERO, DTENSOR];
/** Where the Trainer of transformers and verl put the model's part of a checkpoint. */
const MODEL_FOLDERS = ["pytorch_model_fsdp_0", "actor"];
/** The file that makes a folder a diffusers pipeline. */
export const PIPELINE_INDEX = "model_index.json";
const MAX_TAG_BYTES = 256;

/** How to choose among the models of a folder. */
export interface Choosing {
  readonly variant?: string;
  /** Takes a checkpoint in another format before safetensors. */
  readonly prefersCheckpoint?: boolean;
  /** Takes nothing but safetensors. */
  readonly isStrict?: boolean;
}

/** One model's files. */
export interface Located {
  /** A file or an index. For a set or a pipeline, its folder. */
  readonly path: string;
  /** A format of several files, with their names in that folder. */
  readonly set?: { readonly format: FileSet; readonly names: readonly string[] };
  /** The models of a pipeline, by their folders. */
  readonly components?: ReadonlyMap<string, Located>;
  /** What a user should know of the choice. */
  readonly notes: readonly string[];
}

/** A file that was named. One part of a split GGUF model stands for all. */
export function locateFile(place: Place, path: string): Located {
  const names = ggufPartsOf(lastStepOf(path));
  return names.length > 0
    ? { path: place.folderOf(path), set: { format: GGUF_PARTS, names }, notes: [] }
    : { path, notes: [] };
}

/** The model that `folder` stands for. */
export function* locate(place: Place, folder: string, choosing: Choosing): Steps<Located> {
  const listed = yield* wait(place.list(folder));
  const found = listed.files.includes(PIPELINE_INDEX) && (yield* locatePipeline(place, folder, choosing)) ||
    (yield* locateHere(place, folder, choosing));
  if (found) return found;
  if (!choosing.isStrict && choosing.variant === undefined) {
    const tag = listed.files.includes("latest") ? [yield* tagOf(place, folder)] : [];
    const inner = [...tag, ...MODEL_FOLDERS].find((name) => listed.folders.includes(name));
    const below = inner === undefined ? undefined : yield* locateHere(place, place.within(folder, inner), choosing);
    if (below) return below;
  }
  if (choosing.variant !== undefined) {
    throw noVariant(place.nameOf(folder), choosing.variant, listed.files.filter((name) => isWeightsName(name)));
  }
  // It says what is wrong with the folder.
  return { path: yield* chooseModel(place, folder), notes: [] };
}

/** The name that DeepSpeed's file `latest` gives to the folder of its last save. */
function* tagOf(place: Place, folder: string): Steps<string> {
  const listing = yield* wait(place.open(place.within(folder, "latest"), (file) => ({
    ...noHeader(),
    tag: new TextDecoder().decode(file.start(Math.min(MAX_TAG_BYTES, file.byteLength))).trim(),
  })));
  listing.close?.();
  return listing.tag;
}

function* locateHere(place: Place, folder: string, choosing: Choosing): Steps<Located | undefined> {
  const { variant, prefersCheckpoint, isStrict } = choosing;
  const { files, folders } = yield* wait(place.list(folder));
  // Beside its `actor`, verl saves the state of its data loader.
  const isVerlState = (name: string): boolean => name === "data.pt" && folders.includes("actor");
  const isModel = (name: string): boolean =>
    !isTrainingState(name) && !RANK_SHARD_NAME.test(name) && !isVerlState(name);
  const safe = ofVariant(yield* modelsIn(place, folder), variant).filter((name) =>
    isModel(name) && !modelOfShard(name)
  );
  // A split GGUF model is known by its first part.
  const others = isStrict
    ? []
    : ofVariant(files, variant).filter((name) =>
      CHECKPOINT_NAME.test(name) && isModel(name) && (!modelOfShard(name) || ggufPartsOf(name)[0] === name)
    );
  const choose = (names: readonly string[], usual: readonly string[]): Located | undefined => {
    const plain = new Map(names.map((name) => [modelOfShard(name) ?? name, name]));
    const chosen = plain.get(chooseAmong(place.nameOf(folder), [...plain.keys()], usual)!);
    return chosen === undefined ? undefined : locateFile(place, place.within(folder, chosen));
  };
  const takeSafe = (): Located | undefined => choose(safe, USUAL_NAMES);
  const takeOther = () => choose(others, USUAL_PICKLES);
  const hasUsual = (names: readonly string[]): boolean => names.some((name) => USUAL_STEM.test(name));
  const set = isStrict || hasUsual(safe) || hasUsual(others)
    ? undefined
    : DISTRIBUTED.map((format) => ({ format, names: format.filesAmong(files) })).find(({ names }) => names.length > 0);
  if (set) return { path: folder, set, notes: [] };
  const isOtherFirst = prefersCheckpoint ? hasUsual(others) || !hasUsual(safe) : hasUsual(others) && safe.length === 0;
  const found = isOtherFirst ? takeOther() ?? takeSafe() : takeSafe() ?? takeOther();
  return found && { ...found, notes: yield* notesOn(place, folder, { path: found.path, files }) };
}

/** Sentences on files that look like a part of the chosen model, and are not read. */
function* notesOn(
  place: Place,
  folder: string,
  { path, files }: { path: string; files: readonly string[] },
): Steps<string[]> {
  const name = files.find((file) => place.within(folder, file) === path) ?? "";
  const model = modelOfIndex(name) ?? name;
  const hidden = files.filter((file) => file !== name && modelOfIndex(file) === model);
  const shown = quote(place.nameOf(path));
  if (hidden.length > 0 && model === name) {
    return [
      `${shown} hides the index ${quoteSome(hidden)}, as it does in transformers. To use the shards, name the index.`,
    ];
  }
  const numbered = files.filter((file) => modelOfShard(file) === model);
  const named = new Set(numbered.length > 0 && model !== name ? yield* wait(place.shardsNamedBy(path)) : []);
  const strays = numbered.filter((file) => !named.has(file));
  return strays.length > 0 ? [`Did not read ${quoteSome(strays, 3)}: ${shown} does not name such a shard.`] : [];
}

/** The members of a JSON file. */
function* membersIn(place: Place, path: string): Steps<Map<string, unknown>> {
  const listing = yield* wait(place.open(path, (file) => ({
    ...noHeader(),
    members: membersOf(new TextDecoder().decode(file.start(Math.min(MAX_CONFIG_BYTES, file.byteLength)))),
  })));
  listing.close?.();
  return listing.members;
}

/** The members of the configuration in `folder`, if it has one. */
export function* configIn(place: Place, folder: string): Steps<Map<string, unknown>> {
  const { files } = yield* wait(place.list(folder));
  return files.includes(CONFIG_NAME) ? yield* membersIn(place, place.within(folder, CONFIG_NAME)) : new Map();
}

/** Each folder that the pipeline's index names and that holds weights. As in diffusers, one may lack the variant. */
function* locatePipeline(place: Place, folder: string, choosing: Choosing): Steps<Located | undefined> {
  const index = yield* membersIn(place, place.within(folder, PIPELINE_INDEX));
  const components = new Map<string, Located>();
  const notes: string[] = [];
  const plain: string[] = [];
  for (const name of (yield* wait(place.list(folder))).folders.filter((name) => index.has(name))) {
    const inner = place.within(folder, name);
    const { files } = yield* wait(place.list(inner));
    const hasVariant = ofVariant(files, choosing.variant).some((file) => isWeightsName(file) || isIndexPath(file));
    if (!files.some((file) => isWeightsName(file) || modelOfIndex(file))) continue;
    if (!hasVariant) plain.push(name);
    components.set(
      name,
      yield* locate(place, inner, { ...choosing, variant: hasVariant ? choosing.variant : undefined }),
    );
    notes.push(...components.get(name)!.notes);
  }
  if (components.size === 0) return undefined;
  if (plain.length === components.size) throw noVariant(place.nameOf(folder), choosing.variant!, plain);
  if (plain.length > 0) notes.push(`Took the plain weights of ${quoteSome(plain)}, which lack that variant.`);
  return { path: folder, components, notes };
}

/** The paths of all files that make up a model. */
export function* filesOf(place: Place, { path, set, components }: Located): Steps<string[]> {
  if (set) return set.names.map((name) => place.within(path, name));
  const paths = components ? [] : [path];
  for (const component of components?.values() ?? []) paths.push(...yield* filesOf(place, component));
  if (components || !isIndexPath(path)) return paths;
  const index = yield* wait(place.openIndex(path));
  index.close?.();
  return [
    path,
    ...new Set(Array.from(new Set(index.weightMap.values()), (shard) => place.within(place.folderOf(path), shard))),
  ];
}

/** The same model with each path changed, as for a copy of its files. */
export function relocate(located: Located, pathOf: (path: string) => string): Located {
  const components = located.components &&
    new Map(Array.from(located.components, ([name, each]) => [name, relocate(each, pathOf)]));
  return { ...located, path: pathOf(located.path), components };
}
