// Converts the inputs that `save` and `serialize` accept to one list of tensors.
import type { Resolved } from "../engine/source.ts";
import { aboutTensor } from "../format/errors.ts";
import { type Metadata, toMetadata } from "../format/header_scanner.ts";
import type { Declared } from "../format/header_writer.ts";
import { checkDescription, type Description } from "../format/shape.ts";
import type { Listing } from "../listing/listing.ts";
import { originOf, resolve } from "../listing/part.ts";
import type { Catalog } from "../model/catalog.ts";
import { contentsOf, ModelSource } from "../model/model_source.ts";
import { checkWeightsHold, neededMetadata } from "../model/saved_weights.ts";
import { bytesAt } from "../tensor/expression.ts";
import { currentBytes, Tensor } from "../tensor/tensor.ts";
import { flatten, type LazyTensor, type Savable } from "./nested.ts";

/** A tensor that is about to be written. */
export interface OutputTensor extends Declared {
  readonly content: Resolved | LazyTensor;
  /** Where it was stored, if anywhere. */
  readonly listing?: Listing;
}

/** The tensors to write, with the models that they come from, if any. */
export interface Inputs {
  readonly items: readonly OutputTensor[];
  readonly catalogs: readonly Catalog[];
  /** The metadata that they come with. */
  readonly metadata: Metadata;
  /** What their quantized weights need in the metadata, even if the caller replaces the rest. */
  readonly needed?: Metadata;
}

/** Checks the caller's description of the tensor `name`. */
export function declare(name: string, description: Description): Declared {
  const { dtype, shape } = description ?? {};
  return { name, dtype, byteLength: aboutTensor(name, () => checkDescription(dtype, shape)), shape: [...shape] };
}

/** Binds the tensors to their sources now, so that closing a model afterwards does not affect the write. */
export function inputsOf(tensors: Savable): Inputs {
  if (tensors instanceof ModelSource) {
    const { catalog, parts } = contentsOf(tensors);
    const items = Array.from(parts, ([name, part]): OutputTensor => {
      const { dtype, shape, byteLength } = part;
      return { name, dtype, shape, byteLength, content: resolve(part), listing: originOf(part).listing };
    });
    checkWeightsHold(parts, catalog);
    const { metadata } = tensors;
    return { items, catalogs: [catalog], metadata, needed: neededMetadata(parts, catalog, metadata) };
  }
  const items = flatten(tensors).map(([name, tensor]): OutputTensor => {
    if (!(tensor instanceof Tensor)) return { ...declare(name, tensor), content: tensor };
    const { dtype, shape, byteLength } = tensor;
    return { name, dtype, shape, byteLength, content: bytesAt(currentBytes(tensor), 0, tensor) };
  });
  return { items, catalogs: [], metadata: toMetadata([]) };
}
