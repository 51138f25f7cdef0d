// Translates the tensors of a component into the other names of its family: native ones into diffusers', or back.

import type { ImageFamily, NamePair } from "../../../architectures/image_families.ts";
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

/** The tensors that `layers` would be in a model with the other names of `family`. */
export function otherNamesOf(layers: StoredLayers, family: ImageFamily): NamedLayer[] {
  const names = [...layers.keys()];
  const pairs = family.pairs(names);
  const isNative = names.some((name) => family.nativeSign.test(name.replaceAll(".", "_")));
  const byModule = new Map(pairs.map((pair) => [isNative ? pair[0] : [pair[1]].flat()[0], pair]));
  return names.flatMap((name) => {
    const module = longestPrefix(name, byModule);
    if (module === undefined) return [];
    return (isNative ? toDiffusers : toNative)(layers, byModule.get(module)!, name.slice(module.length));
  });
}

/** The longest of `modules` that the tensor `name` is, or lies in. */
function longestPrefix(name: string, modules: ReadonlyMap<string, unknown>): string | undefined {
  for (let end = name.length; end > 0; end = name.lastIndexOf(".", end - 1)) {
    if (modules.has(name.slice(0, end))) return name.slice(0, end);
  }
  return undefined;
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
