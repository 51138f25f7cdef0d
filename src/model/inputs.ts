// What `save` and `serialize` accept, brought to one form.
import { type Metadata, toMetadata } from "../format/header_scanner.ts";
import type { Declared, Layout } from "../format/header_writer.ts";
import { checkDescription, type Description } from "../format/shape.ts";
import { quote } from "../format/text.ts";
import { currentBytes, Tensor } from "../tensor/tensor.ts";
import { contentsOf, ModelSource } from "./model_source.ts";
import { isPlain, memorySupply, type Supply } from "./plan.ts";
import { planParts } from "./read.ts";
import type { Catalog } from "./source.ts";

/** A tensor that is made when its turn to be written comes, and then let go. */
export interface LazyTensor extends Description {
  /** Gives a tensor of the declared dtype and shape, or its data. */
  load(): Tensor | ArrayBufferView | Promise<Tensor | ArrayBufferView>;
}

/** Values by name: a record, a `Map`, or any iterable of pairs. */
export type Named<T> = Readonly<Record<string, T>> | Iterable<readonly [string, T]>;

/** A tensor that is about to be written. */
export interface Item extends Declared {
  readonly content: Supply | LazyTensor;
}

/** Tensors that are about to be written, with the model that they come from if they do. */
export interface Inputs {
  readonly items: readonly Item[];
  readonly catalogs: readonly Catalog[];
  /** The metadata that they come with. */
  readonly metadata: Metadata;
}

/** Hashes of a file's data, as ModelSpec and kohya's scripts store them. */
const DATA_HASH_KEYS = ["modelspec.hash_sha256", "sshs_model_hash", "sshs_legacy_hash"];

/** The pairs of `named`. */
export function pairsOf<T>(named: Named<T>): Iterable<readonly [string, T]> {
  if (typeof named !== "object" || named === null || "then" in named && typeof named.then === "function") {
    throw new TypeError("Expected a record or an iterable of [name, value] pairs. Is an await missing?");
  }
  return Symbol.iterator in named ? named : Object.entries(named);
}

/** Checks the caller's description of the tensor `name`. */
export function declare(name: string, { dtype, shape }: Description): Declared {
  return { name, dtype, byteLength: checkDescription(dtype, shape), shape: [...shape] };
}

/** Resolves what is to be written, as of now: closing a model later changes nothing. */
export function inputsOf(tensors: ModelSource | Named<Tensor | LazyTensor>): Inputs {
  if (tensors instanceof ModelSource) {
    const { catalog, parts } = contentsOf(tensors);
    const items = planParts(parts).map(({ name, part: { dtype, shape, byteLength }, supply }) => (
      { name, dtype, shape, byteLength, content: supply }
    ));
    return { items, catalogs: [catalog], metadata: catalog.metadata };
  }
  const items = Array.from(pairsOf(tensors), ([name, tensor]): Item => {
    if (tensor instanceof Tensor) {
      const { dtype, shape, byteLength } = tensor;
      return { name, dtype, shape, byteLength, content: memorySupply(dtype, currentBytes(tensor)) };
    }
    if (typeof tensor?.load === "function") return { ...declare(name, tensor), content: tensor };
    throw new TypeError(
      `The value of ${quote(String(name))} is not a Tensor. Wrap it: new Tensor(dtype, shape, data).`,
    );
  });
  return { items, catalogs: [], metadata: toMetadata([]) };
}

/** The caller's metadata as a record. */
export function metadataOf(given: Named<string> | undefined, otherwise: Metadata = toMetadata([])): Metadata {
  return given === undefined ? otherwise : toMetadata(pairsOf(given));
}

/** The keys of `metadata` that carry a source's hash of data which the files that `lay` plans will not have. */
export function staleKeys({ catalogs }: Inputs, metadata: Metadata, lay: () => readonly Layout<Item>[]): string[] {
  const carried = DATA_HASH_KEYS.filter((key) =>
    key in metadata && catalogs.some((from) => from.metadata[key] === metadata[key])
  );
  return carried.length === 0 || (catalogs.length === 1 && keepsData(catalogs[0], lay())) ? [] : carried;
}

/** Whether `layouts` is one file with the very data of `catalog`. A tensor that was handed out may have been edited. */
function keepsData({ stores, tensors }: Catalog, layouts: readonly Layout<Item>[]): boolean {
  if (stores.length !== 1 || layouts.length !== 1) return false;
  let position = Infinity, end = 0;
  for (const { byteOffset, byteLength } of tensors.values()) {
    position = Math.min(position, byteOffset);
    end = Math.max(end, byteOffset + byteLength);
  }
  for (const { content, byteLength } of layouts[0].tensors) {
    if (byteLength === 0) continue;
    if ("load" in content || !isPlain(content) || content.source !== stores[0].source) return false;
    if (content.byteOffset !== position) return false;
    position += byteLength;
  }
  return position >= end;
}

/** `metadata` less `keys`. */
export function without(metadata: Metadata, keys: readonly string[]): Metadata {
  return keys.length === 0 ? metadata : toMetadata(Object.entries(metadata).filter(([key]) => !keys.includes(key)));
}
