const encoder = new TextEncoder();
const decoder = new TextDecoder("utf-8", { ignoreBOM: true });

/** UTF-8 strings in one buffer. As JavaScript's strings, a vocabulary and its merges take several times the memory. */
export class StringList {
  /** Replaced as the list grows. */
  bytes: Uint8Array;
  /** Includes the string that is being added. */
  byteLength = 0;
  length = 0;
  /** Where each string starts, and where the last one ends. */
  #bounds = new Uint32Array(2 ** 12);

  /** With room for all of them, nothing is copied. Room costs nothing until it is used. */
  constructor(expectedBytes: number) {
    this.bytes = new Uint8Array(expectedBytes);
  }

  startOf(index: number): number {
    return this.#bounds[index];
  }

  endOf(index: number): number {
    return this.#bounds[index + 1];
  }

  textOf(index: number): string {
    return decoder.decode(this.bytes.subarray(this.startOf(index), this.endOf(index)));
  }

  /** Extends the string that is being added by a range of `source`. */
  append(source: Uint8Array, start: number, end: number): void {
    if (this.byteLength + end - start > this.bytes.length) {
      const larger = new Uint8Array(2 * this.byteLength + end - start);
      larger.set(this.bytes);
      this.bytes = larger;
    }
    const { bytes } = this;
    let position = this.byteLength;
    for (let i = start; i < end; i++) bytes[position++] = source[i];
    this.byteLength = position;
  }

  appendText(text: string): void {
    const bytes = encoder.encode(text);
    this.append(bytes, 0, bytes.length);
  }

  /** Ends the string that is being added, and returns its index. */
  close(): number {
    if (this.length + 1 === this.#bounds.length) {
      const larger = new Uint32Array(4 * this.#bounds.length);
      larger.set(this.#bounds);
      this.#bounds = larger;
    }
    this.#bounds[this.length + 1] = this.byteLength;
    return this.length++;
  }

  /** Whether the string at `index` is what `source` holds from `start` to `end`. */
  equals(index: number, source: Uint8Array, start: number, end: number): boolean {
    const offset = this.startOf(index) - start;
    if (this.endOf(index) !== end + offset) return false;
    for (let i = start; i < end; i++) if (this.bytes[i + offset] !== source[i]) return false;
    return true;
  }
}
