/** What a misaligned tensor and its views share. */
interface Shared {
  bytes: Uint8Array;
  readonly elementBytes: number;
  /** Whether a user holds `bytes`. */
  exposed: boolean;
  /** The bytes from before the move if a user still holds them, and what they were at the last look. */
  former?: { readonly bytes: Uint8Array; readonly snapshot: Uint8Array };
}

/**
 * Bytes that no typed array can show where they lie. They move to an aligned copy when someone first asks for one.
 * Whoever got the bytes before the move can still write to them, so those writes are carried over.
 */
export class Misaligned {
  readonly #shared: Shared;
  readonly #start: number;
  readonly #end: number;

  /** `exposed` says whether a user already holds `bytes`. */
  static of(bytes: Uint8Array, elementBytes: number, exposed: boolean): Misaligned {
    return new Misaligned({ bytes, elementBytes, exposed }, 0, bytes.length);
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
    return this.#shared.bytes.length < this.#end;
  }

  /** A range of whole elements, which moves together with this one. */
  subarray(start: number, end: number): Misaligned {
    return new Misaligned(this.#shared, this.#start + start, this.#start + end);
  }

  /** A view for a user to keep. */
  expose(): Uint8Array {
    this.#shared.exposed = true;
    return this.#view();
  }

  /** An aligned view for a user to keep. */
  exposeAligned(): Uint8Array {
    const shared = this.#shared, { bytes } = shared;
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
    const { bytes: old, snapshot } = former;
    for (let at = this.#start; at < this.#end; at++) {
      if (old[at] === snapshot[at]) continue;
      const first = at - at % elementBytes, element = old.subarray(first, first + elementBytes);
      // An element that was edited in both places keeps the value in the copy, which is the one that the tensor shows.
      if (element.every((_, i) => bytes[first + i] === snapshot[first + i])) bytes.set(element, first);
      snapshot.set(element, first);
    }
    return this.#view();
  }

  #view(): Uint8Array {
    const { bytes } = this.#shared;
    return this.#end - this.#start >= bytes.length ? bytes : bytes.subarray(this.#start, this.#end);
  }
}
