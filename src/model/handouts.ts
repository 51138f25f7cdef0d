// The tensors that `get` has given out. A model and all its selections share them, so that no edit is lost.
import { countDropped } from "../../ffi/garbage.ts";
import { Cache } from "../engine/cache.ts";
import type { Stored } from "../listing/listing.ts";
import { handedOut, type Part, setHandedOut } from "../listing/part.ts";
import { readPartSync } from "../listing/read.ts";
import { Movable, type Original } from "../tensor/movable.ts";
import { adopt, type Tensor } from "../tensor/tensor.ts";
import type { Catalog } from "./catalog.ts";

/** Copies that no user can have edited are kept up to this size, to spare a second read. */
const KEPT_COPY_BYTES = 2 ** 25;

/** The handouts of one model. A catalog that was made from another's fields does not take over those. */
export function handoutsOf(catalog: Catalog): Handouts {
  return catalog.handouts?.catalog === catalog
    ? catalog.handouts as Handouts
    : catalog.handouts = new Handouts(catalog);
}

/** Lets go of the tensors of a model that is closed. */
export function dropHandouts(catalog: Catalog): void {
  handoutsOf(catalog).clear();
}

class Handouts {
  readonly catalog: Catalog;
  readonly #kept: Stored[] = [];
  #copies: { readonly latest: Cache<Original, Tensor>; readonly originals: WeakMap<Part, Original> } | undefined;

  constructor(catalog: Catalog) {
    this.catalog = catalog;
  }

  /** A view of `part` if there can be one, and else a copy. Throws a `Fault`. */
  get(name: string, part: Part): Tensor {
    const known = handedOut(part);
    if (known) return known;
    const view = part.kind === undefined && !part.expression ? part.listing.view?.(part) : undefined;
    return view ? this.#keep(part, adopt(part.dtype, part.shape, view)) : this.#copy(name, part);
  }

  clear(): void {
    this.#copies = undefined;
    while (this.#kept.length > 0) this.#kept.pop()!.tensor = undefined;
  }

  #keep(part: Part, tensor: Tensor): Tensor {
    if (this.catalog.closed) return tensor;
    if (part.kind === undefined && !part.tensor) this.#kept.push(part);
    setHandedOut(part, tensor);
    return tensor;
  }

  /** A copy is kept for good only once a user has its bytes, so a loop that just looks at tensors does not hold them all. */
  #copy(name: string, part: Part): Tensor {
    const { latest, originals } = this.#copies ??= { latest: new Cache(KEPT_COPY_BYTES), originals: new WeakMap() };
    const known = originals.get(part);
    const original = known && !known.bytes ? known : {};
    originals.set(part, original);
    const read = (): Tensor => {
      countDropped(part.byteLength);
      const bytes = Movable.copy(readPartSync(name, part), original, () => this.#keep(part, tensor));
      const tensor: Tensor = adopt(part.dtype, part.shape, bytes);
      return tensor;
    };
    // What is cut or cast is computed each time, since its stored tensor may have been edited meanwhile.
    if (part.kind !== undefined) return read();
    return latest.get(original) ?? latest.add(original, part.byteLength, read);
  }
}
