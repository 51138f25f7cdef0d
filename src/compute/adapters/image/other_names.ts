// Translates the tensors of a component into the other names of its family: native ones into diffusers', or back.

import type { NamePair } from "../../../architectures/image_families.ts";
import type { LayerPiece } from "../change.ts";

/** A whole tensor of the base. */
export interface StoredLayer {
  readonly piece: LayerPiece;
  readonly shape: readonly number[];
}

/** A tensor of the model that an adapter was trained on, and where the base has it. */
export interface NamedLayer {
  readonly name: string;
  readonly pieces: readonly LayerPiece[];
}

type StoredLayers = ReadonlyMap<string, StoredLayer>;

/** The tensors that `layers` would be under the other names of `pairs`. `isNative` says which names they have. */
export function otherNamesOf(layers: StoredLayers, pairs: readonly NamePair[], isNative: boolean): NamedLayer[] {
  const byModule = new Map(pairs.map((pair) => [isNative ? pair[0] : [pair[1]].flat()[0], pair]));
  return [...layers.keys()].flatMap((name) => {
    const module = longestPrefix(name, byModule);
    if (module === undefined) return [];
    return (isNative ? toDiffusers : toNative)(layers, byModule.get(module)!, name.slice(module.length));
  });
}

/** More steps than the name of any pair has. */
const MOST_STEPS = 8;

/** The longest of `modules` that the tensor `name` is, or lies in. */
function longestPrefix(name: string, modules: ReadonlyMap<string, unknown>): string | undefined {
  const steps = name.split(".", MOST_STEPS);
  return steps.map((_, i) => steps.slice(0, i + 1).join(".")).findLast((prefix) => modules.has(prefix));
}

/** `leaf` is what follows the module in the tensor's name, such as `.bias`. */
function toDiffusers(layers: StoredLayers, [native, diffusers, difference]: NamePair, leaf: string): NamedLayer[] {
  const layer = layers.get(native + leaf)!;
  const parts = [diffusers].flat();
  if (parts.length === 1) return [{ name: parts[0] + leaf, pieces: difference ? swapped(layer) : [layer.piece] }];
  const [outputs] = layer.shape;
  const inputs = layers.get(`${native}.weight`)?.shape[1];
  if (inputs === undefined || !(outputs > inputs * (parts.length - 1))) return [];
  return parts.map((part, i) => {
    const end = i === parts.length - 1 ? outputs : (i + 1) * inputs;
    return { name: part + leaf, pieces: [{ ...layer.piece, outputs: [i * inputs, end] }] };
  });
}

function toNative(layers: StoredLayers, [native, diffusers, difference]: NamePair, leaf: string): NamedLayer[] {
  const parts = [diffusers].flat().map((part) => layers.get(part + leaf));
  if (!parts.every((part) => part !== undefined)) return [];
  return [{ name: native + leaf, pieces: difference ? swapped(parts[0]) : parts.map(({ piece }) => piece) }];
}

function swapped({ piece, shape: [outputs] }: StoredLayer): LayerPiece[] {
  const half = Math.floor(outputs / 2);
  return [{ ...piece, outputs: [half, outputs] }, { ...piece, outputs: [0, half] }];
}
