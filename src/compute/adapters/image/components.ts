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
import type { BaseLayers } from "../transposition.ts";
import { type NamedLayer, otherNamesOf, type StoredLayer } from "./other_names.ts";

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

/** The family whose signs are among these flattened names. */
export function familyOf(flatNames: readonly string[]): ImageFamily | undefined {
  return [...DIFFUSION_FAMILIES, ...TEXT_FAMILIES].find(({ nativeSign, diffusersSign }) =>
    flatNames.some((name) => nativeSign.test(name) || diffusersSign.test(name))
  );
}

/** One component of a base. */
export class BaseComponent {
  /** As a pipeline calls it. A lone model that is no diffusion model has no name, since it may serve as any. */
  name: string | undefined;
  readonly family: ImageFamily | undefined;
  /** Whether it reads tokens, as a text encoder or a language model does. */
  readonly isText: boolean;
  readonly #own: Map<string, NamedLayer[]>;
  readonly #other: Map<string, NamedLayer[]>;

  /** `layers` are its tensors, by their names inside it. */
  constructor(name: string | undefined, layers: ReadonlyMap<string, StoredLayer>) {
    const usual = new Map(Array.from(layers, ([name, layer]) => [respell(name, TENSOR_RESPELLINGS), layer]));
    const names = [...usual.keys()];
    this.family = familyOf(names.map(flatten));
    const isDiffusion = DIFFUSION_FAMILIES.includes(this.family!) || names.some((name) => TIMESTEP_EMBEDDER.test(name));
    this.name = name ?? (isDiffusion ? DIFFUSION_MODEL : undefined);
    this.isText = !isDiffusion && (this.family !== undefined || names.some((name) => EMBEDDINGS_NAME.test(name)));
    const byFlatName = (layers: NamedLayer[]) => Map.groupBy(layers, ({ name }) => flatten(name));
    this.#own = byFlatName(Array.from(usual, ([name, { piece }]) => ({ name, pieces: [piece] })));
    this.#other = byFlatName(this.family ? otherNamesOf(usual, this.family) : []);
  }

  /** What the tensor `name` of an adapter's model may be here. More than one is possible only for a flattened name. */
  find(name: string): (readonly LayerPiece[])[] {
    const flat = flatten(name);
    const found = this.#own.get(flat) ?? this.#other.get(flat) ?? [];
    const exact = found.filter((layer) => layer.name === name);
    return (exact.length > 0 ? exact : found).map(({ pieces }) => pieces);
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
  // A checkpoint does not number T5. It is the last of the text encoders.
  const t5 = components.find(({ name, family }) => family === T5 && name === TEXT_ENCODERS[2]);
  if (t5) t5.name = TEXT_ENCODERS.find((free) => components.every((other) => other === t5 || other.name !== free));
  return components;
}

function placeOf(name: string): { component?: string; rest: string } {
  const [, folder, rest] = /^([^./]+)\/(.*)$/s.exec(name) ?? [];
  if (folder === undefined) return splitPrefix(name, BASE_PREFIXES);
  return { component: COMPONENT_ALIASES.get(folder)?.[0] ?? folder, rest };
}

function storedLayerOf({ tensors, architecture }: BaseLayers, target: string, innerName: string): StoredLayer {
  const isTransposed = TRANSPOSED_TENSOR.test(innerName) || architecture?.find(target).kind === "transposed";
  return { piece: isTransposed ? { target, isTransposed } : { target }, shape: tensors.get(target)!.shape };
}
