// Saving a whole model: its weights, component by component, and the files around them.

import { realpathSync } from "node:fs";
import { basename, isAbsolute, posix, relative, sep } from "node:path";
import { type Dtype, FACTS, isWideFloat, parseDtype } from "../format/dtype.ts";
import { explain, Fault, UsageError } from "../format/errors.ts";
import { membersOf, parsePythonJson } from "../format/json.ts";
import { checkOptions, type Known } from "../format/options.ts";
import { elementCount } from "../format/shape.ts";
import { EXTENSION, usualNameOf } from "../format/shard_index.ts";
import { isFolderTarget } from "../io/files/output_path.ts";
import { toPath } from "../io/files/paths.ts";
import { save, SAVE_OPTIONS, type SaveOptions, type Target } from "../io/files/save.ts";
import { checkCrcs } from "../model/checks.ts";
import type { Catalog } from "../model/listing.ts";
import { contentsOf, ModelSource, tensorsOf } from "../model/model_source.ts";
import { isDecoded } from "../model/part.ts";
import { componentsOf } from "../model/pipeline.ts";
import { groupingOf, weightOf } from "../model/weights/catalog.ts";
import { CONFIG_NAME } from "../model/weights/settings.ts";
import { BEFORE_COMMIT, type Gated, type Saved } from "../model/write.ts";
import { firstLeafOf } from "../tensor/expression.ts";
import { type Carried, Carrier } from "./carrier.ts";
import { folderOf, modulesIn, sortCompanions } from "./companions.ts";
import type { ConfigEdit } from "./config_edit.ts";
import { type Home, homeOnDisk, textIn } from "./home.ts";
import { duplicatesOf, findTiedHead, tiesHead } from "./ties.ts";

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
  /** Sentences on what else a user should know. */
  readonly notes: readonly string[];
}

/** The names of those options. */
export const SAVE_MODEL_OPTIONS: Known<SaveModelOptions> = { ...SAVE_OPTIONS, onlyWeights: true };

/** What a command may add to those options. */
export interface Writing extends SaveModelOptions {
  /** Writes one component. It must pass its options on to a save. */
  write?(target: Target, model: ModelSource, options: SaveOptions & Gated): Promise<Saved>;
  /** Whether a dtype was asked for. The configuration then gets it even if no tensor had to change. */
  readonly isCast?: boolean;
  /** Whether a tied head must stay, as in a copy that differs only in its metadata. */
  readonly keepsTensors?: boolean;
}

/** Files that say how the weights were quantized. */
const QUANTIZATION_FILES = [
  "hf_quant_config.json",
  "quantize_config.json",
  "quant_config.json",
  "quantization_config.json",
  "recipe.yaml",
];
/** Where verl puts the configuration and the tokenizer of a checkpoint. */
const NESTED_HOME = "huggingface/";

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
  checkOptions("saveModel()", options, SAVE_MODEL_OPTIONS);
  if (!(model instanceof ModelSource)) {
    throw new UsageError("saveModel takes a model or a selection. For tensors, use save().");
  }
  return await writeModel(target, model, options);
}

/** The inside of `saveModel`. */
export async function writeModel(target: Target, model: ModelSource, writing: Writing): Promise<SavedModel> {
  const { onlyWeights, write = save, isCast, keepsTensors, ...options } = writing, { catalog } = contentsOf(model);
  const components = componentsOf(model), notes: string[] = [], tied: SavedModel["tied"][number][] = [];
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
  const carries = folder !== undefined && catalog.folder !== undefined && !onlyWeights;
  const isWhole = components.size === (catalog.components?.size ?? 1) && components.values().every(isWholeModel);
  using home = carries && isWhole ? await homeOf(catalog.folder!, options.signal) : undefined;
  if (carries && !home) {
    notes.push(
      `Wrote only weights: ${isWhole ? "the server does not list the folder" : "they are not the whole model"}.`,
    );
  }

  for (const [name, component] of home && !keepsTensors ? components : []) {
    const isTied = tiesHead(configOf(await textIn(home!, posix.join(name, CONFIG_NAME))));
    const tie = isTied ? await findTiedHead(component, options.signal) : undefined;
    if (!tie) continue;
    components.set(name, tensorsOf(component, { names: (other) => other !== tie.head }));
    tied.push({ head: posix.join(name, tie.head), embeddings: posix.join(name, tie.embeddings) });
  }

  const carrier = new Carrier(folder ?? "", options);
  try {
    const edits = new Map(
      Array.from(home ? components : [], ([name, component]) => [name, editOf(component, { isCast, notes })]),
    );
    if (home) await carry(home, carrier, { catalog, edits });
    const targets = Array.from(components, ([name, component]) => ({
      component,
      target: name === "" ? target : carrier.stagingOf(name).labelOf(""),
      fileName: options.fileName ?? plainNameOf(component, edits.get(name)),
    }));
    const saved = await writeTogether(targets, write, options);
    carrier.publish();
    const all = Array.from(components, ([name, component]) => ({ name, ...duplicatesOf(component) }));
    const duplicates = {
      names: all.flatMap(({ name: folder, names }) => names.map((name) => folder ? `${folder}/${name}` : name)),
      byteLength: all.reduce((sum, { byteLength }) => sum + byteLength, 0),
    };
    return { ...saved, ...carrier.report, tied, duplicates, notes };
  } catch (error) {
    await carrier.discard();
    throw error;
  }
}

/** Whether a selection has every tensor whole and under its own name, but for those that dequantizing has used up. */
function isWholeModel(source: ModelSource): boolean {
  const { parts, catalog } = contentsOf(source);
  if (parts === catalog.tensors) return true;
  for (const [name, part] of parts) {
    const stored = firstLeafOf(part);
    if (stored.name !== name || elementCount(part.shape) !== elementCount(stored.shape)) return false;
  }
  return catalog.tensors.values().every((stored) =>
    parts.has(stored.name) || groupingOf(catalog).parameters.has(stored)
  );
}

async function homeOf(folder: string, signal: AbortSignal | undefined): Promise<Home | undefined> {
  const home = isAbsolute(folder)
    ? homeOnDisk(folder)
    : await (await import("./remote_home.ts")).homeOnWeb(folder, signal);
  const has = (name: string): boolean => home!.files.some((file) => file.name === name);
  if (!home || has(CONFIG_NAME) || !has(NESTED_HOME + CONFIG_NAME)) return home;
  const nested = home.files.filter(({ name }) => name.startsWith(NESTED_HOME));
  return { ...home, files: nested.map((file) => ({ ...file, name: file.name.slice(NESTED_HOME.length) })) };
}

function configOf(text: string): Map<string, unknown> {
  try {
    return membersOf(parsePythonJson(text));
  } catch {
    return new Map();
  }
}

/** What a component's configuration must say now. Its dtype is the one that most of its plain floats have. */
function editOf(source: ModelSource, { isCast, notes }: { isCast?: boolean; notes: string[] }): ConfigEdit {
  const { parts, catalog } = contentsOf(source), grouping = groupingOf(catalog), counts = new Map<Dtype, number>();
  let changed = 0, decoded = 0;
  for (const part of parts.values()) {
    const stored = firstLeafOf(part);
    if (part.dtype !== stored.dtype) changed++;
    if (isDecoded(part)) decoded++;
    if (FACTS[part.dtype].kind !== "float" || weightOf(part, grouping) || grouping.parameters.has(stored)) continue;
    // Tensors that were kept as they were do not decide.
    const weight = part.dtype !== stored.dtype ? 2 ** 40 : 1;
    counts.set(part.dtype, (counts.get(part.dtype) ?? 0) + weight * elementCount(part.shape));
  }
  const dtype = isCast || changed > 0 ? [...counts].sort((a, b) => b[1] - a[1]).at(0)?.[0] : undefined;
  if (dtype && !isWideFloat(dtype)) notes.push(`The configuration keeps its dtype: loaders widen ${dtype} to that.`);
  const isDequantized = decoded > 0 && decoded === grouping.weights.size;
  if (decoded > 0 && !isDequantized) {
    notes.push(
      "Some weights are still quantized, so the configuration keeps its quantization. Make it exempt the others.",
    );
  }
  return { dtype: dtype && isWideFloat(dtype) ? dtype : undefined, isDequantized };
}

/** The usual name without the variant, if that names a dtype which the weights no longer have. */
function plainNameOf(source: ModelSource, { dtype }: ConfigEdit = {}): string | undefined {
  const [stem, variant] = usualNameOf(basename(contentsOf(source).catalog.path ?? "")).split(".");
  return dtype && (parseDtype(variant) ?? dtype) !== dtype ? stem + EXTENSION : undefined;
}

async function carry(
  home: Home,
  carrier: Carrier,
  { catalog, edits }: { catalog: Catalog; edits: ReadonlyMap<string, ConfigEdit> },
): Promise<void> {
  const catalogs = [...catalog.components?.values() ?? [catalog]];
  const paths = catalogs.flatMap(({ path, listings }) => [path, ...listings.map(({ path }) => path)]);
  const { taken, left } = await sortCompanions(home.files, {
    own: new Set(catalog.ownNames ?? paths.map((path) => relative(home.root!, path ?? "").replaceAll(sep, "/"))),
    folders: [...edits.keys()],
    byteLength: () => catalog.tensors.values().reduce((sum, { byteLength }) => sum + byteLength, 0),
    modules: modulesIn(await textIn(home, "modules.json")),
  });
  // The output may lie in the input's folder, or be that folder.
  const inner = home.root ? relative(realpathSync(home.root), realpathSync(carrier.stagingOf(".").folder)) : "..";
  const isOfOutput = ({ name }: { name: string }): boolean => name.startsWith(`${inner.replaceAll(sep, "/")}/`);
  if (inner !== "") carrier.report.leftBehind.push(...left.filter((file) => !isOfOutput(file)));
  for (const file of taken.filter((file) => !isOfOutput(file))) {
    const { name } = file, last = posix.basename(name), edit = edits.get(folderOf(name));
    const isStale = edit?.isDequantized && QUANTIZATION_FILES.includes(last);
    const path = isStale ? { name, reason: "the settings of a quantization that is gone" } : await file.locate();
    if (typeof path === "string") await carrier.add(name, path, last === CONFIG_NAME ? edit : undefined);
    else carrier.report.leftBehind.push(path);
  }
}

/** Writes each component's data before any of them appears, while the checksums of their sources are checked. */
async function writeTogether(
  targets: readonly { readonly target: Target; readonly component: ModelSource; readonly fileName?: string }[],
  write: NonNullable<Writing["write"]>,
  options: SaveOptions,
): Promise<Saved> {
  const stop = new AbortController(), signal = AbortSignal.any([stop.signal, options.signal ?? stop.signal]);
  const sizes = targets.map(({ component }) =>
    contentsOf(component).parts.values().reduce((sum, part) => sum + part.byteLength, 0)
  );
  const sumOf = (some: readonly number[]): number => some.reduce((sum, size) => sum + size, 0), results: Saved[] = [];
  const writeFrom = async (i: number): Promise<void> => {
    const { target, component, fileName } = targets[i],
      checking = checkCrcs(component, signal),
      before = sumOf(sizes.slice(0, i));
    checking.catch((error) => stop.abort(error));
    try {
      results[i] = await write(target, component, {
        ...options,
        fileName,
        signal,
        onProgress: options.onProgress && targets.length > 1
          ? ({ doneBytes }) => options.onProgress!({ doneBytes: before + doneBytes, totalBytes: sumOf(sizes) })
          : options.onProgress,
        [BEFORE_COMMIT]: () => checking.then(() => i + 1 < targets.length ? writeFrom(i + 1) : undefined),
      });
    } catch (error) {
      stop.abort(error);
      throw error;
    } finally {
      await checking.catch(() => {});
    }
  };
  await writeFrom(0);
  const all = <Key extends "files" | "removed" | "staleKeys" | "unsharedKeys">(
    key: Key,
  ): string[] => [...new Set(results.flatMap((result) => result[key]))];
  return {
    ...results[0],
    files: all("files"),
    removed: all("removed"),
    staleKeys: all("staleKeys"),
    unsharedKeys: all("unsharedKeys"),
    tensors: sumOf(results.map(({ tensors }) => tensors)),
    byteLength: sumOf(results.map(({ byteLength }) => byteLength)),
  };
}
