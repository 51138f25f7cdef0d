import { mappingOf, verifiedCopy } from "./mappings.ts";

/** A stored tensor of which a model hands out copies. */
export interface Original {
  /** The copy that a user can write to, once there is one. The model then keeps it, since it may hold edits. */
  bytes?: Uint8Array;
}

/** What a tensor and its views share. */
interface Shared {
  bytes: Uint8Array;
  readonly elementBytes: number;
  /** Whether a user holds `bytes`. */
  exposed: boolean;
  readonly original?: Original;
  /** Called if this copy is the first to be exposed, and so becomes `original.bytes`. */
  readonly onChosen?: () => void;
  /** The misaligned bytes, if a user may still write to them, and a snapshot against which such writes are detected. */
  former?: { readonly bytes: Uint8Array; readonly snapshot: Uint8Array };
}

/**
 * A tensor's bytes where they may have to move.
 *
 * - Misaligned bytes move to an aligned copy when someone first asks for a typed array. Whoever got the bytes before the
 *   move can still write to them, so those writes are carried over.
 * - Copies of one stored tensor all move to the first of them that is exposed to a user. Until then none can have been
 *   edited, so the model need not keep them.
 */
export class Movable {
  readonly #shared: Shared;
  readonly #start: number;
  readonly #end: number;

  /** `exposed` says whether a user already holds `bytes`. */
  static misaligned(bytes: Uint8Array, elementBytes: number, exposed: boolean): Movable {
    return new Movable({ bytes, elementBytes, exposed }, 0, bytes.length);
  }

  /** `bytes` are aligned, and no user holds them. */
  static copy(bytes: Uint8Array, original: Original, onChosen: () => void): Movable {
    return new Movable({ bytes, elementBytes: 1, exposed: false, original, onChosen }, 0, bytes.length);
  }

  private constructor(shared: Shared, start: number, end: number) {
    this.#shared = shared;
    this.#start = start;
    this.#end = end;
  }

  get length(): number {
    return this.#end - this.#start;
  }

  get isDetached(): boolean {
    return this.#all().length < this.#end;
  }

  /** A range of whole elements, which moves together with this one. */
  subarray(start: number, end: number): Movable {
    return new Movable(this.#shared, this.#start + start, this.#start + end);
  }

  /** A view for a user to keep. */
  expose(): Uint8Array {
    const shared = this.#shared;
    shared.exposed = true;
    if (shared.original && !shared.original.bytes) {
      shared.original.bytes = shared.bytes;
      shared.onChosen!();
    }
    return this.#view();
  }

  /** An aligned view for a user to keep. */
  exposeAligned(): Uint8Array {
    const shared = this.#shared;
    const { bytes } = shared;
    if (bytes.byteOffset % shared.elementBytes !== 0) {
      shared.bytes = new Uint8Array(bytes);
      if (shared.exposed) shared.former = { bytes, snapshot: new Uint8Array(bytes) };
    }
    return this.expose();
  }

  /** A view with every edit in it, for the library to read. */
  current(): Uint8Array {
    const { bytes, former, elementBytes } = this.#shared;
    if (former?.bytes.length !== bytes.length) return this.#view();
    const { snapshot } = former;
    const start = this.#start;
    const held = former.bytes.subarray(start, this.#end);
    // What a rewritten file shows through its mapping must not be taken for edits.
    const old = mappingOf(held) ? verifiedCopy(held) : held;
    for (let at = start; at < this.#end; at++) {
      if (old[at - start] === snapshot[at]) continue;
      const first = at - at % elementBytes;
      const element = old.subarray(first - start, first - start + elementBytes);
      // An element that was edited in both places keeps the value in the copy, which is the one that the tensor shows.
      if (element.every((_, i) => bytes[first + i] === snapshot[first + i])) bytes.set(element, first);
      snapshot.set(element, first);
    }
    return this.#view();
  }

  #all(): Uint8Array {
    const shared = this.#shared;
    shared.bytes = shared.original?.bytes ?? shared.bytes;
    return shared.bytes;
  }

  #view(): Uint8Array {
    const bytes = this.#all();
    return this.#end - this.#start >= bytes.length ? bytes : bytes.subarray(this.#start, this.#end);
  }
}
