// Encodes the typed values at the start of a GGUF file.
import { ARRAY, type GgufScalar, type GgufValue, VALUE_TYPES } from "./values.ts";

const LENGTH_BYTES = 8;
const encoder = new TextEncoder();

/** Collects one value or an array of them, without an object for each. */
export class ValueBuilder {
  readonly #id: number;
  readonly #isArray: boolean;
  #bytes: Uint8Array;
  #view: DataView;
  #byteLength: number;
  #count = 0;

  /** With room for the whole value in `expectedBytes`, nothing is copied. Room costs nothing until it is used. */
  constructor(type: string, { isArray = true, expectedBytes = 0 } = {}) {
    this.#id = VALUE_TYPES.findIndex((row) => row?.[0] === type);
    if (this.#id < 0) throw new TypeError(`GGUF has no values of the type ${type}.`);
    this.#isArray = isArray;
    this.#byteLength = isArray ? 16 : 4;
    this.#bytes = new Uint8Array(this.#byteLength + expectedBytes);
    this.#view = new DataView(this.#bytes.buffer);
  }

  add(value: GgufScalar): void {
    const field = VALUE_TYPES[this.#id]![1];
    if (!field) return this.addUtf8(encoder.encode(String(value)));
    this.#reserve(field.byteLength);
    field.set(this.#view, this.#byteLength, value);
    this.#byteLength += field.byteLength;
    this.#count++;
  }

  /** Adds the string that `source` holds from `start` to `end`. */
  addUtf8(source: Uint8Array, start = 0, end: number = source.length): void {
    this.#reserve(LENGTH_BYTES + end - start);
    this.#view.setUint32(this.#byteLength, end - start, true);
    const bytes = this.#bytes;
    let position = this.#byteLength + LENGTH_BYTES;
    // Most strings are tokens of a few bytes, which a loop copies faster than a view of them is made.
    for (let i = start; i < end; i++) bytes[position++] = source[i];
    this.#byteLength = position;
    this.#count++;
  }

  /** A view of the bytes that follow the value's key. */
  finish(): Uint8Array {
    this.#view.setUint32(0, this.#isArray ? ARRAY : this.#id, true);
    if (this.#isArray) {
      this.#view.setUint32(4, this.#id, true);
      this.#view.setUint32(8, this.#count, true);
    }
    return this.#bytes.subarray(0, this.#byteLength);
  }

  #reserve(byteLength: number): void {
    if (this.#byteLength + byteLength <= this.#bytes.length) return;
    const larger = new Uint8Array(2 * this.#byteLength + byteLength);
    larger.set(this.#bytes);
    this.#bytes = larger;
    this.#view = new DataView(larger.buffer);
  }
}

/** The bytes that follow a key: the type's ID, for an array the type and number of its items, and the data. */
export function encodeValue({ type, value }: GgufValue): Uint8Array {
  const isArray = typeof value === "object";
  const builder = new ValueBuilder(type, { isArray });
  for (const item of isArray ? value : [value]) builder.add(item);
  return builder.finish();
}

/** A UTF-8 string that is prefixed with its length, as keys and the names of tensors are. */
export function encodeString(text: string): Uint8Array {
  return encodeValue({ type: "string", value: text }).subarray(4);
}
