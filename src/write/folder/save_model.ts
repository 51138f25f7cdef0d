// Saving a whole model: its weights, component by component, and the files around them.

import { realpathSync } from "node:fs";
import { dirname, posix, relative, sep } from "node:path";
import { collectAfter } from "../../../ffi/garbage.ts";
import { isWrappedByAdapter } from "../../architectures/adapters.ts";
import { statedTie } from "../../architectures/ties.ts";
import { changedSinceOpening } from "../../engine/source.ts";
import { explain, Fault, UsageError } from "../../format/errors.ts";
import { checkOptions, type Known } from "../../format/options.ts";
import { quote, quoteSome } from "../../format/text.ts";
import { isFolder, visibleNames } from "../../io/files/folder.ts";
import { OpenFile, stampAt } from "../../io/files/open_file.ts";
import { toPath, within } from "../../io/files/paths.ts";
import type { Catalog } from "../../model/catalog.ts";
import type { ConfigEdit } from "../../model/config_edit.ts";
import type { Home } from "../../model/home.ts";
import { contentsOf, ModelSource, tensorsOf } from "../../model/model_source.ts";
import { componentsOf } from "../../model/pipeline.ts";
import { configOf } from "../../open/home/beside.ts";
import { homeOf, textIn } from "../../open/home/home.ts";
import { UnreadableConfigError } from "../../open/parse_config.ts";
import { CONFIG_NAME, SECTION_KEY } from "../../quantized/settings.ts";
import { Commit } from "../commit/commit.ts";
import { isFolderTarget } from "../files/output_path.ts";
import { checkTarget, save, SAVE_OPTIONS, type SaveOptions, type Target } from "../save.ts";
import { JOINED_COMMIT, type Saved } from "../write.ts";
import { type Carried, Carrier } from "./carry.ts";
import { editOf, fileNameOf, isWholeModel } from "./changes.ts";
import { folderOf, MODULES_NAME, modulesIn, sortCompanions } from "./companions.ts";
import { type AdjustedModel, withExpertsStacked, withF32Kept } from "./loader_fit.ts";
import { notesOnAdapter, QUANTIZATION_FILES, removeStaleFiles } from "./stale_files.ts";
import { duplicatesOf, findTiedHead } from "./ties.ts";
import { type WriteComponent, writeComponents } from "./write_components.ts";

/** Options of {@linkcode saveModel}. */
export interface SaveModelOptions extends SaveOptions {
  /** Writes the tensors, all of them, and no other file. */
  readonly onlyWeights?: boolean;
}

/** What `saveModel` wrote, and what it left out. */
export interface SavedModel extends Saved, Carried {
  /** Heads that were left out, because the configuration ties them to the embeddings and they are equal. */
  readonly tied: readonly { readonly head: string; readonly embeddings: string }[];
  /** Tensors that a checkpoint stores as further names of another, and the bytes that their copies take. */
  readonly duplicates: { readonly names: readonly string[]; readonly byteLength: number };
  /** Tensors that were not rounded, because transformers holds them in F32 whatever the model's dtype. */
  readonly keptInF32: readonly string[];
  /** Sentences on what else a user should know. */
  readonly notes: readonly string[];
}

/** The names of those options. */
export const SAVE_MODEL_OPTIONS: Known<SaveModelOptions> = { ...SAVE_OPTIONS, onlyWeights: true };

/** What a command may add to those options. */
export interface WriteModelOptions extends SaveModelOptions {
  readonly write?: WriteComponent;
  /** Whether a dtype was asked for. The configuration then gets it even if no tensor had to change. */
  readonly isCast?: boolean;
  /** Whether a tied head must stay, as in a copy that differs only in its metadata. */
  readonly keepsTensors?: boolean;
  /** Called once all files are written, to add further ones to their commit. */
  readonly beforeCommit?: (commit: Commit) => Promise<void>;
}

const MISTRAL_CONFIG = "params.json";

/**
 * Saves like `save`. If the model was opened by its folder and goes to a folder, the rest of it goes along: its
 * configuration, with the dtype corrected, its tokenizer, its card and its code. The files appear together, or not at all.
 *
 * ```ts
 * import { open } from "@tensorfile/tensorfile";
 *
 * await saveModel("gpt2-half/", open("gpt2").select({ dtype: "F16" }));
 * ```
 */
export async function saveModel(
  target: Target,
  model: ModelSource,
  options: SaveModelOptions = {},
): Promise<SavedModel> {
  checkTarget(target);
  checkOptions("saveModel()", options, SAVE_MODEL_OPTIONS);
  if (!(model instanceof ModelSource)) {
    throw new UsageError("saveModel takes a model or a selection. For tensors, use save().");
  }
  return await writeModel(target, model, options);
}

/** The inside of `saveModel`. */
export async function writeModel(target: Target, model: ModelSource, writing: WriteModelOptions): Promise<SavedModel> {
  const { onlyWeights, write = save, isCast, keepsTensors, beforeCommit, ...options } = writing;
  const { catalog } = contentsOf(model);
  const components = componentsOf(model);
  const notes: string[] = [];
  const tied: SavedModel["tied"][number][] = [];
  const isSharded = options.maxShardSize !== undefined || options.keepShards === true ||
    catalog.components !== undefined;
  const folder = !(target instanceof WritableStream) && isFolderTarget(toPath(target), isSharded)
    ? toPath(target)
    : undefined;
  if (catalog.components && folder === undefined) {
    throw explain(
      "write",
      new Fault("unsupported-job", "a pipeline needs a folder. For one file, name a component."),
      catalog,
    );
  }
  if (catalog.files.isCheckpoint && !onlyWeights) checkIsMerged(model);
  const carries = folder !== undefined && catalog.home !== undefined && !onlyWeights;
  const isWhole = carries && isWholeModel(catalog, components);
  using home = isWhole ? await homeOf(catalog, options.signal) : undefined;
  if (carries && !home) {
    notes.push(
      `Wrote only weights: ${isWhole ? "the server does not list the folder" : "they are not the whole model"}.`,
    );
  }

  for (const [name, component] of components) {
    if (!home || keepsTensors) break;
    const isUntied = contentsOf(component).catalog.config.pendingEdit.values?.tie_word_embeddings === false;
    const isTied = !isUntied && statedTie(configOf(await textIn(home!, posix.join(name, CONFIG_NAME))));
    const tie = isTied ? await findTiedHead(component, options.signal) : undefined;
    if (!tie) continue;
    components.set(name, tensorsOf(component, { names: (other) => other !== tie.head }));
    tied.push({ head: posix.join(name, tie.head), embeddings: posix.join(name, tie.embeddings) });
  }

  /** The weights can be written without their configuration, which only says what a loader would prefer. */
  async function fitted(component: ModelSource, fit: typeof withF32Kept): Promise<AdjustedModel> {
    try {
      return await fit(component, options.signal);
    } catch (error) {
      if (!(error instanceof UnreadableConfigError)) throw error;
      const note = `${error.message} Without it, the tensors could not be fitted to what transformers expects.`;
      if (!notes.includes(note)) notes.push(note);
      return { model: component, names: [] };
    }
  }

  const keptInF32: string[] = [];
  for (const [name, component] of components) {
    const { model, names } = await fitted(component, withF32Kept);
    components.set(name, model);
    keptInF32.push(...names.map((tensor) => name ? `${name}/${tensor}` : tensor));
  }
  if (keptInF32.length > 0) notes.push(`Left ${quoteSome(keptInF32, 3)} in F32, as transformers does.`);

  const commit = target instanceof WritableStream ? undefined : new Commit(folder ?? dirname(toPath(target)), options);
  const carrier = home && new Carrier(commit!, options);
  const isInPlace = keepsTensors && target === catalog.path;
  try {
    const edits = new Map(
      Array.from(home ? components : [], ([name, component]) => [name, editOf(component, { isCast, notes })]),
    );
    if (carrier) {
      const own = await carry(home, carrier, { catalog, edits, folder: folder! });
      for (const part of catalog.components?.values() ?? [catalog]) checkNotReplaced(part);
      removeStaleFiles(commit!, own, options);
      notes.push(...notesOnAdapter(commit!, own));
    }
    notes.push(...home?.notes ?? [], ...carrier?.notes ?? []);
    for (const [name, component] of components) {
      const { model, names } = await fitted(component, withExpertsStacked);
      components.set(name, model);
      if (names.length > 0) {
        notes.push(`Stacked the experts as ${quoteSome(names, 1)}, as an unquantized model has them.`);
      }
    }
    const targetOf = (name: string, component: ModelSource): Target => {
      if (name === "") return target;
      return isInPlace ? contentsOf(component).catalog.path! : commit!.stagingOf(name).labelOf("");
    };
    const outputs = Array.from(components, ([name, component]) => ({
      component,
      target: targetOf(name, component),
      fileName: options.fileName ?? fileNameOf(component, edits.get(name)),
    }));
    const saved = await writeComponents(outputs, write, { ...options, [JOINED_COMMIT]: commit });
    if (commit) await beforeCommit?.(commit);
    const placed = await commit?.publish();
    if (catalog.files.isCheckpoint) collectAfter(model.size);
    const all = Array.from(components, ([name, component]) => ({ name, ...duplicatesOf(component) }));
    const duplicates = {
      names: all.flatMap(({ name: folder, names }) => names.map((name) => folder ? `${folder}/${name}` : name)),
      byteLength: all.reduce((sum, { byteLength }) => sum + byteLength, 0),
    };
    const report = carrier?.report ?? { carried: [], leftBehind: [], edited: [] };
    return { ...saved, ...placed, ...report, tied, duplicates, keptInF32, notes };
  } catch (error) {
    await commit?.discard();
    throw error;
  }
}

/** A checkpoint of a model that PEFT has wrapped would load with random weights, beside its base's configuration. */
function checkIsMerged(model: ModelSource): void {
  const wrapped = model.keys().find(isWrappedByAdapter);
  if (wrapped === undefined) return;
  const detail =
    `it holds a base with a LoRA that is not merged, under names such as ${quote(wrapped)}, which no loader ` +
    "takes for a model's. convert merges it, if its adapter_config.json lies beside it. To write its tensors as they are, pass { onlyWeights: true }.";
  throw explain("write", new Fault("unsupported-job", detail, wrapped), contentsOf(model).catalog);
}

/**
 * Open weights can still be read after their folder has got another model, but the files beside them are then that
 * one's.
 */
function checkNotReplaced(catalog: Catalog): void {
  const { path, files: { provenance: origin, listings } } = catalog;
  if (!origin || path === undefined) return;
  const folder = dirname(origin.path);
  const files = listings.filter(({ source }) => source instanceof OpenFile && origin.stamps.has(source.stamp))
    .map((listing) => within(folder, relative(dirname(path), listing.path!)));
  // A save of this very model over its source adds to the stamps, and may have cut it into other files.
  const isCurrent = (file: string): boolean => origin.stamps.has(stampAt(file)!);
  if (files.every(isCurrent)) return;
  const wasSavedOver = origin.stamps.size > files.length &&
    visibleNames(folder).some((name) => isCurrent(within(folder, name)));
  if (!wasSavedOver) throw explain("copy the files beside", changedSinceOpening(), catalog);
}

/** Adds the files that go along to the commit. Gives the names of those that the output is to have, new or not. */
async function carry(
  home: Home,
  carrier: Carrier,
  { catalog, edits, folder }: { catalog: Catalog; edits: ReadonlyMap<string, ConfigEdit>; folder: string },
): Promise<string[]> {
  const { taken, left } = await sortCompanions(home.files, {
    own: new Set(catalog.home?.ownNames),
    folders: [...edits.keys()],
    byteLength: () => catalog.tensors.values().reduce((sum, { byteLength }) => sum + byteLength, 0),
    modules: modulesIn(await textIn(home, MODULES_NAME)),
  });
  // The output may lie in the input's folder, or be that folder.
  const inner = home.root && isFolder(folder)
    ? relative(realpathSync.native(home.root), realpathSync.native(folder))
    : "..";
  const isOfOutput = ({ name }: { name: string }): boolean => name.startsWith(`${inner.replaceAll(sep, "/")}/`);
  const own: string[] = [];
  for (const file of left.filter((file) => !isOfOutput(file))) {
    if (inner === "") own.push(file.name);
    else carrier.leave(file);
  }
  for (const file of taken.filter((file) => !isOfOutput(file))) {
    const { name } = file;
    const last = posix.basename(name);
    const edit = edits.get(folderOf(name));
    const isStale = edit?.isDequantized && QUANTIZATION_FILES.includes(last);
    const path = isStale ? { name, reason: "the settings of a quantization that is gone" } : await file.locate();
    const config = last === CONFIG_NAME ? edit : undefined;
    const mistral = last === MISTRAL_CONFIG ? mistralEditOf(edit, home) : undefined;
    if (typeof path === "string") await carrier.add(name, path, config ?? mistral);
    else carrier.leave(path);
    if (typeof path === "string" || (inner === "" && !isStale)) own.push(name);
  }
  return own;
}

/** Mistral's own configuration has a section on quantization too. vLLM reads it if there is no other configuration. */
function mistralEditOf(edit: ConfigEdit | undefined, { files }: Home): ConfigEdit | undefined {
  const section = files.some(({ name }) => name === CONFIG_NAME) ? undefined : edit?.values?.[SECTION_KEY];
  if (!section && !edit?.isDequantized) return undefined;
  return { isDequantized: edit?.isDequantized, values: section ? { [SECTION_KEY]: section } : undefined };
}
