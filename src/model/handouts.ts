// The tensors that `get` has given out. A model and all its selections share them, so that no edit is lost.
import { countDropped } from "../../ffi/garbage.ts";
import { Cache } from "../engine/cache.ts";
import { handedOut, isEditable, isStored, type Part, type Stored } from "../listing/part.ts";
import { readPartSync } from "../listing/read.ts";
import { Movable, type Original } from "../tensor/movable.ts";
import { adopt, type Tensor } from "../tensor/tensor.ts";
import type { ModelFiles } from "./files.ts";

/** Copies that no user can have edited are kept up to this size, to spare a second read. */
const KEPT_COPY_BYTES = 2 ** 25;

/** The tensors that one model has given out. */
export class Handouts {
  readonly #files: ModelFiles;
  readonly #kept: Stored[] = [];
  #copies: { readonly latest: Cache<Original, Tensor>; readonly originals: WeakMap<Part, Original> } | undefined;

  constructor(files: ModelFiles) {
    this.#files = files;
  }

  /** A view of `part` if there can be one, and else a copy. Throws a `Fault`. */
  get(name: string, part: Part): Tensor {
    const known = handedOut(part);
    if (known) return known;
    const view = isStored(part) && !part.expression ? part.listing.view?.(part) : undefined;
    return view ? this.#keep(part, adopt(part.dtype, part.shape, view)) : this.#copy(name, part);
  }

  /** Lets go of the tensors of a model that is closed. */
  clear(): void {
    this.#copies = undefined;
    for (const stored of this.#kept.splice(0)) stored.tensor = undefined;
  }

  #keep(part: Part, tensor: Tensor): Tensor {
    if (this.#files.isClosed()) return tensor;
    if (isStored(part) && !part.tensor) this.#kept.push(part);
    part.tensor = tensor;
    return tensor;
  }

  /** A copy is kept for good only once a user has its bytes, so a loop that just looks at tensors does not hold them all. */
  #copy(name: string, part: Part): Tensor {
    this.#copies ??= { latest: new Cache(KEPT_COPY_BYTES), originals: new WeakMap() };
    const { latest, originals } = this.#copies;
    const known = originals.get(part);
    const original = known && !known.bytes ? known : {};
    originals.set(part, original);
    const read = (): Tensor => {
      countDropped(part.byteLength);
      const bytes = Movable.copy(readPartSync(name, part), original, () => this.#keep(part, tensor));
      const tensor: Tensor = adopt(part.dtype, part.shape, bytes);
      return tensor;
    };
    // A tensor that is made from others is computed each time if one of those may have been edited meanwhile.
    if (!isStored(part) || isEditable(part)) return read();
    return latest.get(original) ?? latest.add(original, part.byteLength, read);
  }
}
