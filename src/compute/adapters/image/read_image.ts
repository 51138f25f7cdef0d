// Places an adapter of kohya, diffusers, LyCORIS or ComfyUI in the components of its base.

import { DIFFUSION_MODEL, MODULE_RESPELLINGS, SECOND_DIFFUSION_MODEL } from "../../../architectures/image_adapters.ts";
import { DIFFUSION_FAMILIES, type ImageFamily, T5 } from "../../../architectures/image_families.ts";
import { Fault } from "../../../format/errors.ts";
import { elementCount, sumOf } from "../../../format/shape.ts";
import { quote, quoteSome } from "../../../format/text.ts";
import type { ModelSource } from "../../../model/model_source.ts";
import { type AdapterChange, adapterFault, type LayerPiece } from "../change.ts";
import type { BaseLayers } from "../layer_finder.ts";
import type { ComponentChanges } from "../strengths.ts";
import type { Mismatch, UnmatchedTensors } from "../unmatched.ts";
import {
  areNative,
  type BaseComponent,
  baseComponentsOf,
  familyOf,
  flatten,
  looseNamesOf,
  respell,
  wholeOf,
} from "./components.ts";
import { type AdaptedModule, adaptedModulesOf, lostScaleFault } from "./modules.ts";
import { type ModuleUpdate, sizeOf } from "./updates.ts";

/** The modules of an adapter that are in one component. */
interface AdapterPart {
  readonly component: string | undefined;
  readonly family: ImageFamily | undefined;
  /** Whether it has the native names of that family, if that shows. */
  readonly isNative: boolean | undefined;
  readonly modules: readonly AdaptedModule[];
}

/** Whether `base` is a diffusion model, or a checkpoint or a pipeline with one. */
export function isImageModel(base: BaseLayers): boolean {
  return baseComponentsOf(base).some(({ name }) => name === DIFFUSION_MODEL);
}

/**
 * The changes that `adapter` makes to each component. One that the base lacks has none. `settings` are those of a PEFT
 * configuration beside it. Throws a `Fault`.
 */
export async function readImageAdapter(
  adapter: ModelSource,
  settings: ReadonlyMap<string, unknown>,
  base: BaseLayers,
  unmatched: UnmatchedTensors,
): Promise<ComponentChanges[]> {
  const { modules, unknown } = await adaptedModulesOf(adapter, settings);
  for (const from of unknown) unmatched.add(from);
  const parts = Array.from(Map.groupBy(modules, ({ component }) => component), ([component, modules]) => {
    const names = modules.map(flatNameOf);
    const family = familyOf(names);
    return { component, modules, family, isNative: areNative(names, family) };
  });
  const components = baseComponentsOf(base);
  const hosts = hostsOf(parts, components, base);
  if (parts.length > 0 && hosts.size === 0) {
    throw new Fault(
      "unsupported-job",
      `the base looks wrong: it has no ${parts.map(({ component }) => component).join(" or ")} with the layers of ` +
        "the adapter. Give the model that the adapter was trained on.",
    );
  }
  const diffusion = components.find(({ name }) => name === DIFFUSION_MODEL);
  const hasSecond = components.some(({ name }) => name === SECOND_DIFFUSION_MODEL);
  const context = { base, unmatched, owners: new Map<string, AdaptedModule>() };
  return parts.map((part) => {
    const host = hosts.get(part);
    if (!host) {
      if (diffusion) checkAbsent(part, context);
      return { component: part.component };
    }
    const note = hasSecond && host === diffusion
      ? `Left ${SECOND_DIFFUSION_MODEL} as it was. To merge into that, give its folder as the base.`
      : undefined;
    return { component: host.name ?? part.component, changes: changesIn(host, part, context), note };
  });
}

/** What the parts of one adapter share while they are placed. */
interface PlacingContext {
  readonly base: BaseLayers;
  readonly unmatched: UnmatchedTensors;
  /** The module that has taken each place so far. */
  readonly owners: Map<string, AdaptedModule>;
}

/** A part may be left out only if the base lacks its layers, and not if it has them under a prefix that is unknown. */
function checkAbsent({ modules: [module] }: AdapterPart, { base, unmatched }: PlacingContext): void {
  const ending = `_${flatNameOf(module)}_weight`;
  if (!looseNamesOf(base).some((name) => flatten(name).endsWith(ending))) return;
  unmatched.add(module.updates[0].from, { wanted: `${module.fullName}.weight`, isBasePlausible: true });
}

function flatNameOf({ name }: AdaptedModule): string {
  return respell(flatten(name), MODULE_RESPELLINGS);
}

/** The component that each part is for, unless the base lacks it. */
function hostsOf(
  parts: readonly AdapterPart[],
  components: readonly BaseComponent[],
  base: BaseLayers,
): Map<AdapterPart, BaseComponent> {
  const diffusion = components.find(({ name }) => name === DIFFUSION_MODEL);
  const lone = components.find(({ name }) => name === undefined);
  const fitsIn = (component: BaseComponent, part: AdapterPart): boolean =>
    part.modules.some((module) =>
      module.updates.some((update) => placesOf(component, part, module, update).some((at) => fits(update, at, base)))
    );
  function hostOf(part: AdapterPart): BaseComponent | undefined {
    if (part.component === undefined) {
      if (diffusion && fitsIn(diffusion, part)) return diffusion;
      const fitting = components.filter((component) => fitsIn(component, part));
      if (fitting.length > 1) throw ambiguity(part.modules[0], fitting.map(({ name }) => name ?? ""));
      const whole = wholeOf(base);
      return fitting[0] ?? (fitsIn(whole, part) ? whole : diffusion ?? whole);
    }
    // Trainers disagree on the number of T5, and a model has only one.
    const named = components.find(({ name, family }) =>
      name !== undefined && (part.family === T5 ? family === T5 : name === part.component && family !== T5)
    );
    if (named || !lone) return named;
    return fitsIn(lone, part) || (part.component === DIFFUSION_MODEL && !lone.isText) ? lone : undefined;
  }

  const hosts = new Map(parts.flatMap((part) => {
    const host = hostOf(part);
    return host ? [[part, host] as const] : [];
  }));
  const rivals = parts.filter((part) => lone && part.component !== undefined && hosts.get(part) === lone);
  if (rivals.length > 1) {
    throw new Fault(
      "unsupported-job",
      `the base could be its ${rivals.map(({ component }) => component).join(" or its ")}. ` +
        "Give the whole checkpoint or pipeline.",
    );
  }
  return hosts;
}

function ambiguity({ updates: [{ from }] }: AdaptedModule, places: readonly string[]): Fault {
  return adapterFault(from, `could be for any of ${quoteSome(places)}`);
}

/** Where `component` has the tensor that `update` is for. More than one place means that its name is ambiguous. */
function placesOf(
  component: BaseComponent,
  { isNative }: AdapterPart,
  module: AdaptedModule,
  update: ModuleUpdate,
): (readonly LayerPiece[])[] {
  const modules = [module.name, flatNameOf(module), module.fullName];
  const names = modules.map((name) => `${name}.${update.parameter}`);
  // Some tensors belong to no module, and an adapter then gives their whole name.
  if (update.parameter === "weight") names.push(...modules);
  const places = names.values().map((name) => component.find(name, isNative)).find(({ length }) => length > 0) ?? [];
  return update.isEmbedding ? places.map((pieces) => pieces.map((one) => ({ ...one, isTransposed: true }))) : places;
}

/** How many outputs the layer has that `pieces` make up, and how many weights for each. */
function sizeOfLayer(pieces: readonly LayerPiece[], { tensors }: BaseLayers): [outputs: number, inputs: number] {
  const shapeOf = ({ target, isTransposed }: LayerPiece): readonly number[] =>
    isTransposed ? tensors.get(target)!.shape.toReversed() : tensors.get(target)!.shape;
  const outputs = pieces.map((piece) => piece.outputs ? piece.outputs[1] - piece.outputs[0] : shapeOf(piece)[0] ?? 1);
  return [sumOf(outputs), elementCount(shapeOf(pieces[0]).slice(1))];
}

function fits(update: ModuleUpdate, pieces: readonly LayerPiece[], base: BaseLayers): boolean {
  return String(sizeOf(update)) === String(sizeOfLayer(pieces, base));
}

function changesIn(
  host: BaseComponent,
  part: AdapterPart,
  { base, unmatched, owners }: PlacingContext,
): AdapterChange[] {
  if (part.modules.some(({ lacksScale }) => lacksScale) && !isScaleCustomary(host, part, base)) throw lostScaleFault();
  unmatched.addBaseNames(host.names());
  const changes: AdapterChange[] = [];
  for (const module of part.modules) {
    for (const update of module.updates) {
      const { parameter, isEmbedding: _, ...change } = update;
      const places = placesOf(host, part, module, update);
      if (places.length > 1) throw ambiguity(module, places.map(([{ target }]) => target));
      if (places.length === 0) {
        unmatched.add(update.from, { wanted: `${module.name}.${parameter}`, ...diagnose(host, part, module) });
        continue;
      }
      const [pieces] = places;
      checkFits(update, pieces, base);
      const place = JSON.stringify(pieces);
      const owner = owners.get(place) ?? module;
      if (owner !== module) throw adapterFault(update.from, `is for the same layer as ${quote(owner.updates[0].from)}`);
      owners.set(place, module);
      changes.push({ ...change, pieces });
    }
  }
  return changes;
}

/** The loaders of image models take factors with no alpha as they are. For any other model, the scale has been lost. */
function isScaleCustomary(host: BaseComponent, { component }: AdapterPart, base: BaseLayers): boolean {
  if (component !== undefined && component !== DIFFUSION_MODEL) return true;
  if (base.architecture) return false;
  return host.name !== undefined || (component !== undefined && !host.isText);
}

function checkFits(update: ModuleUpdate, pieces: readonly LayerPiece[], base: BaseLayers): void {
  if (fits(update, pieces, base)) return;
  const [theirs, own] = [sizeOf(update), sizeOfLayer(pieces, base)].map((size) => size.join(" by "));
  throw adapterFault(
    update.from,
    `is for a layer of ${theirs}, which does not fit ${quote(pieces[0].target)}, of ${own}. The base looks wrong. ` +
      "Give the model that the adapter was trained on",
  );
}

/** What the families of the two say about a name that has no place. */
function diagnose(host: BaseComponent, { family }: AdapterPart, module: AdaptedModule): Mismatch {
  if (family && family !== host.family) {
    return { whyWrongBase: `the adapter has the layers of ${family.label}, and the base has not` };
  }
  if (host.isOfFamily(flatNameOf(module))) {
    return { whyWrongBase: `only other variants of ${host.family!.label} have that tensor` };
  }
  const isUntranslated = host.name === DIFFUSION_MODEL && !DIFFUSION_FAMILIES.includes(host.family!);
  return { isBasePlausible: family !== undefined || isUntranslated };
}
