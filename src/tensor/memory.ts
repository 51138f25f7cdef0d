import { detached } from "./read.ts";

/**
 * The bytes that a tensor and its views share. Misaligned bytes move to an aligned copy when someone first asks for a
 * typed array. Whoever got the bytes before the move can still write to them, so those writes are carried over.
 */
export class Memory {
  #bytes: Uint8Array;
  readonly #byteLength: number;
  #exposed: boolean;
  #former: { readonly bytes: Uint8Array; readonly snapshot: Uint8Array; readonly elementBytes: number } | undefined;

  /** `exposed` says whether a user already holds `bytes`. */
  constructor(bytes: Uint8Array, exposed: boolean) {
    this.#bytes = bytes;
    this.#byteLength = bytes.length;
    this.#exposed = exposed;
  }

  /** The bytes, for a user to keep. */
  expose(): Uint8Array {
    this.#exposed = true;
    return this.#attached();
  }

  /** The bytes, for a user to keep, starting at a multiple of `elementBytes`. */
  exposeAligned(elementBytes: number): Uint8Array {
    const bytes = this.#attached();
    if (bytes.byteOffset % elementBytes !== 0) {
      this.#bytes = new Uint8Array(bytes);
      if (this.#exposed) this.#former = { bytes, snapshot: new Uint8Array(bytes), elementBytes };
    }
    return this.expose();
  }

  /** A view of a range of whole elements with every edit in it, for the library to read. */
  current(start: number, end: number): Uint8Array {
    const bytes = this.#attached();
    if (this.#former?.bytes.length === bytes.length) {
      const { bytes: former, snapshot, elementBytes } = this.#former;
      for (let at = start; at < end; at++) {
        if (former[at] === snapshot[at]) continue;
        const first = at - at % elementBytes, element = former.subarray(first, first + elementBytes);
        // An element that was edited in both places keeps the value in the copy, which is the one that the tensor shows.
        if (element.every((_, i) => bytes[first + i] === snapshot[first + i])) bytes.set(element, first);
        snapshot.set(element, first);
      }
    }
    return end - start === bytes.length ? bytes : bytes.subarray(start, end);
  }

  #attached(): Uint8Array {
    if (this.#bytes.length === this.#byteLength) return this.#bytes;
    throw detached();
  }
}
