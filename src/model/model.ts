import type { Dtype } from "../format/dtype.ts";
import { explain, TensorfileError } from "../format/errors.ts";
import { quote } from "../format/text.ts";
import type { SliceSpec } from "../tensor/region.ts";
import { adopt, allocateBytes, isDetached, type Tensor } from "../tensor/tensor.ts";
import { notFound } from "./choices.ts";
import { readSupplySync } from "./execution.ts";
import { contentsOf, ModelSource, tensorsOf } from "./model_source.ts";
import type { Part } from "./part.ts";
import { allocateFor, resolve } from "./read.ts";
import { type Catalog, checkOpen, type Stored } from "./source.ts";

/** A model whose tensors are at hand without waiting. */
export class Model extends ModelSource implements Disposable, Iterable<[string, Tensor]> {
  readonly #catalog: Catalog;
  readonly #handedOut: Stored[] = [];

  /** Used by the library. Get one from `open` or `deserialize`. */
  constructor(catalog: Catalog) {
    super(catalog, catalog.tensors);
    this.#catalog = catalog;
  }

  /**
   * A view of a tensor, the same one each time. Writing to it changes this process's copy, never the file, and later
   * reads and saves of the model include the edit. With `dtype`, it throws `dtype-mismatch` for any other.
   */
  get<D extends Dtype = Dtype>(name: string, dtype?: D): Tensor<D> {
    const { tensors, label } = this.#catalog, stored = tensors.get(name);
    if (!stored) throw explain(`read from ${label}`, notFound(name, tensors));
    if (dtype === undefined || dtype === stored.dtype) return this.#handOut(stored) as Tensor<D>;
    throw new TensorfileError(
      "dtype-mismatch",
      `Cannot read from ${label}: the tensor ${quote(name)} is ${stored.dtype}, not ${dtype}. To cast it, use to().`,
    );
  }

  /** A copy of part of a tensor, as `Tensor.slice` takes it. Only its pages are read, so the tensor may be of any size. */
  slice(name: string, ...specs: readonly SliceSpec[]): Tensor {
    const { catalog, parts } = contentsOf(tensorsOf(this, { names: [name], slices: () => specs }));
    try {
      const part = parts.get(name)!;
      return adopt(part.dtype, part.shape, this.#copy(name, part));
    } catch (error) {
      throw explain(`read from ${catalog.label}`, error);
    }
  }

  /** Each name with its view, in the order of the header. */
  *[Symbol.iterator](): IteratorObject<[string, Tensor], undefined> {
    for (const stored of this.#catalog.tensors.values()) yield [stored.name, this.#handOut(stored)];
  }

  /** Lets go of the files. Tensors that were handed out stay valid, and jobs under way finish. */
  close(): void {
    const catalog = this.#catalog;
    catalog.closed = true;
    for (const store of catalog.stores) store.close();
    for (const stored of this.#handedOut.splice(0)) stored.tensor = undefined;
  }

  /** Closes the model at the end of a `using` block. */
  [Symbol.dispose](): void {
    this.close();
  }

  #copy(name: string, part: Part): Uint8Array {
    return readSupplySync(resolve(part), allocateFor({ allocate: allocateBytes }, name, part.byteLength));
  }

  #handOut(stored: Stored): Tensor {
    checkOpen(this.#catalog);
    if (stored.tensor && !isDetached(stored.tensor)) return stored.tensor;
    if (!stored.tensor) this.#handedOut.push(stored);
    try {
      stored.tensor = adopt(
        stored.dtype,
        stored.shape,
        stored.source ? this.#copy(stored.name, stored) : stored.store.bytesOf(stored),
      );
    } catch (error) {
      throw explain(`read from ${this.#catalog.label}`, error);
    }
    return stored.tensor;
  }
}
