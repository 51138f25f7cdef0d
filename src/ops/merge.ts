import { isAdapter } from "../architectures/adapters.ts";
import { layerOf } from "../architectures/row.ts";
import { explain, Fault, UsageError } from "../format/errors.ts";
import { type Metadata, toMetadata } from "../format/header_scanner.ts";
import { checkOptions, listOf } from "../format/options.ts";
import { quote } from "../format/text.ts";
import { contentsOf, type ModelSource } from "../model/model_source.ts";
import type { Split } from "../model/select_options.ts";
import { LAYERS_KEY, layersIn, withLayerList } from "../quantized/markers.ts";
import { leafOf, MODEL_MARKER } from "../quantized/names.ts";
import { type Inputs, inputsOf, type OutputTensor } from "../write/inputs.ts";
import { SAVE_OPTIONS, saveInputs, type SaveOptions, type Target } from "../write/save.ts";
import type { Saved } from "../write/write.ts";
import { joinRanks } from "./join_ranks.ts";
import { companionsOf } from "./scales.ts";
import { withVaePlaced } from "./vae_swap.ts";

/** How to join models that have names in common. Without either, such a name is `duplicate-name`. */
export interface JoinOptions {
  /**
   * Lets a tensor of a later model take the place of an earlier one. A VAE takes the place of the first model's, under
   * the names that that one has.
   */
  readonly replace?: boolean;
  /**
   * Takes the models for the ranks of one, in order, and joins each tensor along this axis, as `split` has cut it. A
   * tensor that lacks the axis, or for which the function gives `null`, must be the same in all.
   */
  readonly axis?: Split["axis"];
}

/** Options of {@linkcode merge}. */
export interface MergeOptions extends SaveOptions, JoinOptions {}

/** What `merge` wrote. */
export interface Merged extends Saved {
  /** The metadata keys on which the models disagreed. Each has the value of the first model that had it. */
  readonly conflictingKeys: readonly string[];
  /** The tensors that a later model has replaced. */
  readonly replaced: readonly string[];
  /** The tensors that the first model lacks. */
  readonly added: readonly string[];
  /** Sentences on what was renamed or left out when a VAE was swapped. */
  readonly notes: readonly string[];
}

/** Writes the tensors and the metadata of several models as one. */
export async function merge(
  target: Target,
  models: Iterable<ModelSource>,
  options: MergeOptions = {},
): Promise<Merged> {
  checkOptions("merge()", options, { ...SAVE_OPTIONS, replace: true, axis: true });
  const { replace, axis } = options;
  const sources = listOf(models, "The models", "merge(target, [a, b])");
  sources.forEach(contentsOf);
  if (replace && axis !== undefined) throw new UsageError("Either replace tensors, or join them along an axis.");
  try {
    const given = sources.map((model) => inputsOf(model));
    const placed = given.map((inputs, i) => replace && i > 0 ? withVaePlaced(given[0], inputs) : { inputs, notes: [] });
    const all = placed.map(({ inputs }) => inputs);
    const replaced: string[] = [];
    checkNoAdapterAndBase(sources, "Apply it with mergeAdapters.");
    const items = axis === undefined
      ? itemsOf(sources, all, replace ? replaced : undefined)
      : await joinRanks(sources, axis, options);
    const layerList = unitedLayerList(all);
    if (layerList[LAYERS_KEY] !== undefined) checkNoOldMarker(items);
    const pairs = all.flatMap(({ metadata }) => Object.entries(metadata)).filter(([key]) => key !== LAYERS_KEY);
    const metadata = toMetadata([...pairs.toReversed(), ...Object.entries(layerList)]);
    const conflicts = new Set(pairs.filter(([key, value]) => metadata[key] !== value).map(([key]) => key));
    const needed = toMetadata(Object.entries({ ...neededByAll(all), ...layerList }));
    const inputs = { items, catalogs: all.flatMap(({ catalogs }) => catalogs), metadata, needed };
    const saved = await saveInputs(target, inputs, options);
    return {
      ...saved,
      conflictingKeys: [...conflicts].filter((key) => !saved.staleKeys.includes(key)),
      replaced: [...new Set(replaced)],
      added: items.map(({ name }) => name).filter((name) => !sources[0].has(name)),
      notes: placed.flatMap(({ notes }) => notes),
    };
  } catch (error) {
    throw explain("merge the models", error);
  }
}

/** The metadata that quantized weights depend on. The models must agree on it, or one's weights would be misread. */
function neededByAll(all: readonly Inputs[]): Metadata {
  const pairs = all.flatMap(({ needed = {} }) => Object.entries(needed)).filter(([key]) => key !== LAYERS_KEY);
  const needed = toMetadata(pairs);
  const conflict = pairs.find(([key, value]) => needed[key] !== value);
  if (!conflict) return needed;
  throw new Fault(
    "scaled-weight",
    `their quantized weights need different values of the metadata ${quote(conflict[0])}. Keep them apart.`,
  );
}

/** Unites ComfyUI's lists of quantized layers. Each layer's entry comes from the last model that has its weight. */
function unitedLayerList(all: readonly Inputs[]): Metadata {
  const listing = all.filter(({ metadata }) => metadata[LAYERS_KEY] !== undefined);
  if (listing.length === 0) return toMetadata([]);
  const layers = new Map<string, unknown>();
  for (const { items, metadata } of all) {
    for (const { name } of items) layers.delete(layerOf(name));
    for (const [layer, format] of layersIn(metadata)) layers.set(layer, format);
  }
  return withLayerList(toMetadata([[LAYERS_KEY, listing[0].metadata[LAYERS_KEY]]]), layers);
}

/** ComfyUI does not look for its older marker in a file that has a list of layers. */
function checkNoOldMarker(items: readonly OutputTensor[]): void {
  const marker = items.find(({ name }) => leafOf(name) === MODEL_MARKER)?.name;
  if (marker === undefined) return;
  throw new Fault(
    "scaled-weight",
    `beside the metadata ${quote(LAYERS_KEY)}, ComfyUI would ignore the marker ${quote(marker)}, and take the codes ` +
      "under it for weights. Quantize the file with that marker to COMFY_FP8 first, or dequantize it.",
    marker,
  );
}

/** Throws a `Fault` that ends with `advice` if an adapter is among whole models. Loaders would ignore its tensors. */
export function checkNoAdapterAndBase(models: readonly ModelSource[], advice: string): void {
  const catalogs = models.map((model) => contentsOf(model).catalog);
  const kinds = models.map((model, i) => isAdapter([...model.keys()], catalogs[i].path));
  const adapter = catalogs[kinds.indexOf(true)];
  const base = catalogs[kinds.indexOf(false)];
  if (!adapter || !base) return;
  throw new Fault(
    "unsupported-job",
    `${adapter.label} is an adapter. Joining it to ${base.label} would not apply it, and the result would load as ` +
      `the base model. ${advice}`,
  );
}

/** The tensors of all models. With `replaced`, the last of each name is taken, and the name is added to that. */
function itemsOf(
  sources: readonly ModelSource[],
  all: readonly Inputs[],
  replaced: string[] | undefined,
): OutputTensor[] {
  const taken = new Map<string, OutputTensor>();
  const owners = new Map<string, number>();
  const labelOf = (i: number): string => all[i].catalogs[0].label;
  for (const [i, { items }] of all.entries()) {
    if (replaced && i > 0 && !items.some(({ name }) => taken.has(name))) {
      throw nothingReplaced(all[i], [...taken.keys()]);
    }
    for (const item of items) {
      const { name } = item;
      if (taken.has(name) && !replaced) {
        const detail = `the tensor ${quote(name)} is in both ${labelOf(owners.get(name)!)} and ${labelOf(i)}.`;
        throw new Fault(
          "duplicate-name",
          `${detail} Rename or leave out one. To let the later one replace it, use { replace: true }. ` +
            "To join them as ranks, use the option axis.",
          name,
        );
      }
      if (taken.has(name)) replaced!.push(name);
      taken.set(name, item);
      owners.set(name, i);
    }
  }
  if (replaced) sources.forEach((source, i) => checkReplacedWhole(source, (name) => owners.get(name) === i));
  return [...taken.values()];
}

/** A quantized weight of `source` must be kept with all its companions, or replaced with all of them. */
function checkReplacedWhole(source: ModelSource, isKept: (name: string) => boolean): void {
  for (const [name, companions] of companionsOf(source)) {
    const members = [name, ...companions.map(({ tensor }) => tensor.name)];
    const kept = members.find(isKept);
    const replaced = members.find((member) => !isKept(member));
    if (kept === undefined || replaced === undefined) continue;
    throw new Fault(
      "scaled-weight",
      `${quote(replaced)} would be replaced and ${quote(kept)} would not, but they are one quantized weight in ` +
        `${contentsOf(source).catalog.label}. Replace all of it, or dequantize first.`,
      name,
    );
  }
}

/** The fault for a model that replaces no tensor. Its own would be added under names that a loader ignores. */
function nothingReplaced({ items, catalogs }: Inputs, earlier: readonly string[]): Fault {
  const name = items.at(0)?.name;
  const longer = earlier.find((other) => other.endsWith(`.${name}`));
  const advice = longer === undefined
    ? "To add its tensors, join them without the option replace."
    : `If its ${quote(name!)} is for ${quote(longer)}, rename its tensors first.`;
  return new Fault(
    "unsupported-job",
    `${catalogs[0].label} would replace nothing: none of its names is there. ${advice}`,
  );
}
