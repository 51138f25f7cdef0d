import type { Dtype } from "../format/dtype.ts";
import { explain, Fault } from "../format/errors.ts";
import { quote } from "../format/text.ts";
import type { SliceSpec } from "../tensor/region.ts";
import { adopt, type Tensor } from "../tensor/tensor.ts";
import { readSupplySync } from "./execution.ts";
import { contentsOf, ModelSource } from "./model_source.ts";
import { allocateFor, planParts } from "./read.ts";
import { notFound } from "./select.ts";
import { type Catalog, checkOpen } from "./source.ts";

/** A model whose tensors are at hand without waiting. */
export class Model extends ModelSource implements Disposable, Iterable<[string, Tensor]> {
  readonly #catalog: Catalog;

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
    const catalog = this.#catalog;
    checkOpen(catalog);
    try {
      const stored = catalog.tensors.get(name);
      if (!stored) throw notFound(name, catalog.tensors);
      if (dtype !== undefined && dtype !== stored.dtype) {
        throw new Fault(
          "dtype-mismatch",
          `the tensor ${quote(name)} is ${stored.dtype}, not ${dtype}. To cast it, use to().`,
        );
      }
      return (stored.tensor ??= adopt(stored.dtype, stored.shape, stored.store.bytesOf(stored))) as Tensor<D>;
    } catch (error) {
      throw explain(`read from ${catalog.label}`, error);
    }
  }

  /** A copy of part of a tensor, as `Tensor.slice` takes it. Only its pages are read, so the tensor may be of any size. */
  slice(name: string, ...specs: readonly SliceSpec[]): Tensor {
    const { catalog, parts } = contentsOf(this.select({ names: [name], slices: () => specs }));
    try {
      const [{ part, supply }] = planParts(parts);
      return adopt(part.dtype, part.shape, readSupplySync(supply, allocateFor(catalog.host, name, part.byteLength)));
    } catch (error) {
      throw explain(`read from ${catalog.label}`, error);
    }
  }

  /** Each name with its view, in the order of the header. */
  *[Symbol.iterator](): IterableIterator<[string, Tensor]> {
    for (const name of this.keys()) yield [name, this.get(name)];
  }

  /** Lets go of the files. Tensors that were handed out stay valid, and jobs under way finish. */
  close(): void {
    const catalog = this.#catalog;
    catalog.closed = true;
    for (const store of catalog.stores) store.close();
    for (const stored of catalog.tensors.values()) stored.tensor &&= undefined;
  }

  /** Closes the model at the end of a `using` block. */
  [Symbol.dispose](): void {
    this.close();
  }
}
