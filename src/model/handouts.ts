// The tensors that `get` has given out. A model and all its selections share them, so that no edit is lost.
import { countDropped } from "../../ffi/garbage.ts";
import { Cache } from "../engine/cache.ts";
import { handedOut, isEditable, isStored, type Part, type Stored } from "../listing/part.ts";
import { readPartSync } from "../listing/read.ts";
import { Movable, type Original } from "../tensor/movable.ts";
import { adopt, type Tensor } from "../tensor/tensor.ts";
import type { ModelFiles } from "./files.ts";

/** The size of the cache of copies whose bytes the user has not accessed yet. It saves reading them a second time. */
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

  /** Drops the references to the tensors, when the model is closed. */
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

  /**
   * Reads a copy. It becomes the part's source only once the user accesses its bytes and so could edit them. A loop
   * that only looks at tensors therefore does not keep them all in memory.
   */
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
    // Do not cache a tensor that is computed from others if one of those could be edited in the meantime.
    if (!isStored(part) || isEditable(part)) return read();
    return latest.get(original) ?? latest.add(original, part.byteLength, read);
  }
}
