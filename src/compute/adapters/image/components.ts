// The components of an image model, each with its layers under every name that an adapter may use. kohya's names have
// underscores in place of dots, which cannot be undone, so all names are compared in that form.

import { EMBEDDINGS_NAME } from "../../../architectures/conventions.ts";
import {
  BASE_PREFIXES,
  COMPONENT_ALIASES,
  type ComponentPrefixes,
  DIFFUSION_MODEL,
  LONE_PREFIX,
  type Respelling,
  TENSOR_RESPELLINGS,
  TEXT_ENCODERS,
  TIMESTEP_EMBEDDER,
  TRANSPOSED_TENSOR,
} from "../../../architectures/image_adapters.ts";
import { DIFFUSION_FAMILIES, type ImageFamily, T5, TEXT_FAMILIES } from "../../../architectures/image_families.ts";
import type { LayerPiece } from "../change.ts";
import type { BaseLayers } from "../layer_finder.ts";
import { type NamedLayer, otherNamesOf, type StoredLayer } from "./other_names.ts";

/** A tensor of a pipeline has its component's folder before its name. */
const IN_PIPELINE = /^([^./]+)\/(.*)$/s;

/** `name` with underscores in place of dots. */
export function flatten(name: string): string {
  return name.replace(/[./]/g, "_");
}

/** `name` after each of `respellings`. */
export function respell(name: string, respellings: readonly Respelling[]): string {
  return respellings.reduce((text, [pattern, replacement]) => text.replace(pattern, replacement), name);
}

/** The component that the start of `name` stands for, if any, and the rest of the name. */
export function splitPrefix(name: string, prefixes: ComponentPrefixes): { component?: string; rest: string } {
  const [start, component] = prefixes.find(([start]) => start.test(name)) ?? [];
  return { component, rest: start ? name.replace(start, "") : name };
}

/** The family whose signs the most of these flattened names have, if any have one. */
export function familyOf(flatNames: readonly string[]): ImageFamily | undefined {
  const families = [...DIFFUSION_FAMILIES, ...TEXT_FAMILIES];
  const counts = families.map(({ nativeSign, diffusersSign }) =>
    flatNames.filter((name) => nativeSign.test(name) || diffusersSign.test(name)).length
  );
  return families[counts.indexOf(Math.max(1, ...counts))];
}

/** Whether these flattened names of `family` are the native ones, if they show it. */
export function areNative(flatNames: readonly string[], family: ImageFamily | undefined): boolean | undefined {
  if (!family) return undefined;
  const signs = [family.nativeSign, family.diffusersSign];
  const [hasNative, hasDiffusers] = signs.map((sign) => flatNames.some((name) => sign.test(name)));
  return hasNative === hasDiffusers ? undefined : hasNative;
}

/** One component of a base. */
export class BaseComponent {
  /** As a pipeline calls it. A lone model that is no diffusion model has no name, since it may serve as any. */
  name: string | undefined;
  readonly family: ImageFamily | undefined;
  /** Whether it reads tokens, as a text encoder or a language model does. */
  readonly isText: boolean;
  readonly #isNative: boolean;
  readonly #familyModules: ReadonlySet<string>;
  readonly #own: Map<string, NamedLayer[]>;
  readonly #other: Map<string, NamedLayer[]>;

  /** `layers` are its tensors, by their names inside it. */
  constructor(name: string | undefined, layers: ReadonlyMap<string, StoredLayer>) {
    const usual = new Map(Array.from(layers, ([name, layer]) => [respell(name, TENSOR_RESPELLINGS), layer]));
    const names = [...usual.keys()];
    this.family = familyOf(names.map(flatten));
    this.#isNative = areNative(names.map(flatten), this.family) ?? true;
    const isDiffusion = DIFFUSION_FAMILIES.includes(this.family!) || names.some((name) => TIMESTEP_EMBEDDER.test(name));
    this.name = name ?? (isDiffusion ? DIFFUSION_MODEL : undefined);
    this.isText = !isDiffusion && (this.family !== undefined || names.some((name) => EMBEDDINGS_NAME.test(name)));
    const byFlatName = (layers: NamedLayer[]) => Map.groupBy(layers, ({ name }) => flatten(name));
    this.#own = byFlatName(Array.from(usual, ([name, { piece }]) => ({ name, pieces: [piece] })));
    const pairs = this.family?.pairs(names) ?? [];
    this.#other = byFlatName(otherNamesOf(usual, pairs, this.#isNative));
    this.#familyModules = new Set(pairs.flatMap(([native, diffusers]) => [native, diffusers].flat().map(flatten)));
  }

  /**
   * What the tensor `name` of an adapter's model may be here. More than one is possible only for a flattened name.
   * `isNative` says which names the adapter has, if that is known.
   */
  find(name: string, isNative: boolean | undefined): (readonly LayerPiece[])[] {
    const flat = flatten(name);
    let found = this.#own.get(flat) ?? this.#other.get(flat) ?? [];
    if (isNative !== undefined && this.family?.contested?.test(flat)) {
      found = (isNative === this.#isNative ? this.#own : this.#other).get(flat) ?? [];
    }
    const exact = found.filter((layer) => layer.name === name);
    return (exact.length > 0 ? exact : found).map(({ pieces }) => pieces);
  }

  /** Whether some model of its family has a module of this flattened name. */
  isOfFamily(module: string): boolean {
    return this.#familyModules.has(module);
  }

  /** All the names that it answers to, flattened. */
  names(): string[] {
    return [...this.#own.keys(), ...this.#other.keys()];
  }
}

/** The whole of `base` as one component, under the names that it stores. */
export function wholeOf(base: BaseLayers): BaseComponent {
  const layers = Array.from(base.tensors.keys(), (name) => [name, storedLayerOf(base, name, name)] as const);
  return new BaseComponent(undefined, new Map(layers));
}

/** The components of a pipeline or a checkpoint, or the one of a lone model. */
export function baseComponentsOf(base: BaseLayers): BaseComponent[] {
  const groups = Map.groupBy(
    Array.from(base.tensors.keys(), (target) => ({ target, ...placeOf(target) })),
    ({ component }) => component,
  );
  // What lies beside a diffusion model with a prefix is bookkeeping, such as a schedule or the weights of EMA.
  if (groups.has(DIFFUSION_MODEL)) groups.delete(undefined);
  const components = Array.from(groups, ([name, tensors]) => {
    const layers = (prefix: RegExp | string) =>
      new Map(tensors.map(({ target, rest }) => [rest.replace(prefix, ""), storedLayerOf(base, target, rest)]));
    const hasPrefix = name === undefined && tensors.every(({ rest }) => LONE_PREFIX.test(rest));
    const stripped = hasPrefix ? new BaseComponent(name, layers(LONE_PREFIX)) : undefined;
    return stripped?.name ? stripped : new BaseComponent(name, layers(""));
  });
  if (base.tensors.keys().some((name) => IN_PIPELINE.test(name))) return components;
  // A checkpoint does not number T5. It is the last of the text encoders.
  const t5 = components.find(({ name, family }) => family === T5 && name === TEXT_ENCODERS[2]);
  if (t5) t5.name = TEXT_ENCODERS.find((free) => components.every((other) => other === t5 || other.name !== free));
  return components;
}

/** The names of the tensors of `base` that have the prefix of no known component. */
export function looseNamesOf(base: BaseLayers): string[] {
  return [...base.tensors.keys()].filter((name) => placeOf(name).component === undefined);
}

function placeOf(name: string): { component?: string; rest: string } {
  const [, folder, rest] = IN_PIPELINE.exec(name) ?? [];
  if (folder === undefined) return splitPrefix(name, BASE_PREFIXES);
  return { component: COMPONENT_ALIASES.get(folder)?.[0] ?? folder, rest };
}

function storedLayerOf({ tensors, architecture }: BaseLayers, target: string, innerName: string): StoredLayer {
  const isTransposed = TRANSPOSED_TENSOR.test(innerName) || architecture?.find(target).kind === "transposed";
  return { piece: isTransposed ? { target, isTransposed } : { target }, shape: tensors.get(target)!.shape };
}
