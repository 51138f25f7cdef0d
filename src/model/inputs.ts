// What `save` and `serialize` accept, brought to one form.
import type { Resolved } from "../engine/source.ts";
import { UsageError } from "../format/errors.ts";
import { type Metadata, toMetadata } from "../format/header_scanner.ts";
import type { Declared } from "../format/header_writer.ts";
import { checkDescription, type Description } from "../format/shape.ts";
import { quote } from "../format/text.ts";
import { bytesAt, firstLeafOf } from "../tensor/expression.ts";
import { currentBytes, Tensor } from "../tensor/tensor.ts";
import type { Catalog, Listing } from "./listing.ts";
import { contentsOf, ModelSource } from "./model_source.ts";
import { resolve } from "./part.ts";
import { checkWeightsHold, neededMetadata } from "./weights/saving.ts";

/** A tensor that is made when its turn to be written comes, and then let go. */
export interface LazyTensor extends Description {
  /** Gives a tensor of the declared dtype and shape, or its data. */
  load(): Tensor | ArrayBufferView | Promise<Tensor | ArrayBufferView>;
}

/** Values by name: a record, a `Map`, or any iterable of pairs. */
export type Named<T> = Readonly<Record<string, T>> | Iterable<readonly [string, T]>;

/** A tensor that is about to be written. */
export interface Item extends Declared {
  readonly content: Resolved | LazyTensor;
  /** Where it was stored, if anywhere. */
  readonly listing?: Listing;
}

/** Tensors that are about to be written, with the model that they come from if they do. */
export interface Inputs {
  readonly items: readonly Item[];
  readonly catalogs: readonly Catalog[];
  /** The metadata that they come with. */
  readonly metadata: Metadata;
  /** What their quantized weights need in the metadata, even if the caller replaces the rest. */
  readonly needed?: Metadata;
}

/** The pairs of `named`. */
export function pairsOf<T>(named: Named<T>): Iterable<readonly [string, T]> {
  if (typeof named !== "object" || named === null || "then" in named && typeof named.then === "function") {
    throw new UsageError("Expected a record or an iterable of [name, value] pairs. Is an await missing?");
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
    const items = Array.from(parts, ([name, part]): Item => {
      const { dtype, shape, byteLength } = part;
      return { name, dtype, shape, byteLength, content: resolve(part), listing: firstLeafOf(part).listing };
    });
    checkWeightsHold(parts, catalog);
    const { metadata } = tensors;
    return { items, catalogs: [catalog], metadata, needed: neededMetadata(parts, catalog, metadata) };
  }
  const items = Array.from(pairsOf(tensors), ([name, tensor]): Item => {
    if (tensor instanceof Tensor) {
      const { dtype, shape, byteLength } = tensor;
      return { name, dtype, shape, byteLength, content: bytesAt(currentBytes(tensor), 0, tensor) };
    }
    if (typeof tensor?.load === "function") return { ...declare(name, tensor), content: tensor };
    throw new UsageError(
      `The value of ${quote(String(name))} is not a Tensor. Wrap it: new Tensor(dtype, shape, data).`,
    );
  });
  return { items, catalogs: [], metadata: toMetadata([]) };
}
