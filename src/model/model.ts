import { countDropped } from "../../ffi/garbage.ts";
import { Cache } from "../engine/cache.ts";
import type { Dtype } from "../format/dtype.ts";
import { explain, Fault } from "../format/errors.ts";
import { quote } from "../format/text.ts";
import { Movable, type Original } from "../tensor/movable.ts";
import type { SliceSpec } from "../tensor/region.ts";
import { adopt, isDetached, type Tensor } from "../tensor/tensor.ts";
import { notFound } from "./choices.ts";
import { type Catalog, checkOpen, closeCatalog, type Stored } from "./listing.ts";
import { contentsOf, ModelSource, tensorsOf } from "./model_source.ts";
import { readPartSync } from "./read.ts";

/** Copies that no user can have edited are kept up to this size, to spare a second read. */
const KEPT_COPY_BYTES = 2 ** 25;

/** A model whose tensors are at hand without waiting. */
export class Model extends ModelSource implements Disposable, Iterable<[string, Tensor]> {
  readonly #catalog: Catalog;
  readonly #handedOut: Stored[] = [];
  readonly #originals = new Map<Stored, Original>();
  readonly #copies = new Cache<Original, Tensor>(KEPT_COPY_BYTES);

  /** @ignore */
  constructor(catalog: Catalog) {
    super(catalog, catalog.tensors);
    this.#catalog = catalog;
  }

  /**
   * A view of a tensor, with the same memory each time. Writing to it changes this process's copy, never the file, and later
   * reads and saves of the model include the edit. With `dtype`, it throws `dtype-mismatch` for any other.
   */
  get<D extends Dtype = Dtype>(name: string, dtype?: D): Tensor<D> {
    const catalog = this.#catalog, stored = catalog.tensors.get(name);
    if (stored && (dtype === undefined || dtype === stored.dtype)) return this.#handOut(stored) as Tensor<D>;
    const detail = `the tensor ${quote(String(name))} is ${stored?.dtype}, not ${dtype}. To cast it, use to().`;
    throw explain(
      "read from",
      stored ? new Fault("dtype-mismatch", detail, name) : notFound(name, catalog.tensors),
      catalog,
    );
  }

  /** A copy of part of a tensor, as `Tensor.slice` takes it. Only its pages are read, so the tensor may be of any size. */
  slice(name: string, ...specs: readonly SliceSpec[]): Tensor {
    const { catalog, parts } = contentsOf(tensorsOf(this, { names: [name], slices: () => specs }));
    try {
      const part = parts.get(name)!;
      return adopt(part.dtype, part.shape, readPartSync(name, part));
    } catch (error) {
      throw explain("read from", error, catalog);
    }
  }

  /** Each name with its view, in the order of the header. */
  *[Symbol.iterator](): IteratorObject<[string, Tensor], undefined> {
    for (const stored of this.#catalog.tensors.values()) yield [stored.name, this.#handOut(stored)];
  }

  /** Lets go of the files. Tensors that were handed out stay valid, and jobs under way finish. */
  close(): void {
    closeCatalog(this.#catalog);
    this.#copies.clear();
    this.#originals.clear();
    for (const stored of this.#handedOut.splice(0)) stored.tensor = undefined;
  }

  /** Closes the model at the end of a `using` block. */
  [Symbol.dispose](): void {
    this.close();
  }

  #handOut(stored: Stored): Tensor {
    checkOpen(this.#catalog);
    if (stored.tensor && !isDetached(stored.tensor)) return stored.tensor;
    try {
      const view = stored.expression ? undefined : stored.listing.view?.(stored);
      return view ? this.#keep(stored, adopt(stored.dtype, stored.shape, view)) : this.#copy(stored);
    } catch (error) {
      throw explain("read from", error, this.#catalog);
    }
  }

  #keep(stored: Stored, tensor: Tensor): Tensor {
    if (this.#catalog.closed) return tensor;
    if (!stored.tensor) this.#handedOut.push(stored);
    return stored.tensor = tensor;
  }

  /** A copy is kept for good only once a user has its bytes, so a loop that just looks at tensors does not hold them all. */
  #copy(stored: Stored): Tensor {
    const known = this.#originals.get(stored), original = known && !known.bytes ? known : {};
    this.#originals.set(stored, original);
    return this.#copies.get(original) ?? this.#copies.add(original, stored.byteLength, () => {
      countDropped(stored.byteLength);
      const bytes = Movable.copy(readPartSync(stored.name, stored), original, () => this.#keep(stored, tensor));
      const tensor: Tensor = adopt(stored.dtype, stored.shape, bytes);
      return tensor;
    });
  }
}
