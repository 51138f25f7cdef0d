// The tensor names of a header. For 100,000 of them, decoding each and filling a `Map` would take longer than all the
// rest of opening, so they are decoded together and indexed by a hash that is taken as they are scanned.
import { BACKSLASH, decode, type JsonScanner, QUOTE } from "./json_scanner.ts";

/** Unknown to a file's author, who could otherwise choose names that all collide. */
const SEED = Math.random() * 2 ** 32 | 0;
const UNDERSCORE = 0x5f;
const encoder = new TextEncoder();

function mix(hash: number, byte: number): number {
  const product = Math.imul(hash ^ byte, 0x2c1b3c6d);
  return product ^ (product >>> 15);
}

function hashOf(name: string): number {
  let hash = SEED;
  for (let i = 0; i < name.length; i++) {
    const code = name.charCodeAt(i);
    if (code > 0x7f) return encoder.encode(name).reduce(mix, SEED);
    hash = mix(hash, code);
  }
  return hash;
}

/** Names in their order, with the position of each. */
export class Names {
  readonly list: readonly string[];
  /** The first name that occurs twice, if any. */
  readonly repeated: string | undefined;
  readonly #hashes: Int32Array;
  /** Open addressing. A slot holds a position plus one. */
  readonly #slots: Int32Array;

  constructor(list: readonly string[], hashes: Int32Array) {
    this.list = list;
    this.#hashes = hashes;
    const slots = this.#slots = new Int32Array(2 ** (33 - Math.clz32(list.length)));
    for (let row = 0; row < list.length; row++) {
      const slot = this.#slotOf(list[row], hashes[row]);
      if (slots[slot] === 0) slots[slot] = row + 1;
      else this.repeated ??= list[row];
    }
  }

  /** The position of `name`, or -1. */
  indexOf(name: string): number {
    return typeof name === "string" ? this.#slots[this.#slotOf(name, hashOf(name))] - 1 : -1;
  }

  #slotOf(name: string, hash: number): number {
    const slots = this.#slots, mask = slots.length - 1;
    for (let slot = hash & mask;; slot = (slot + 1) & mask) {
      const row = slots[slot] - 1;
      if (row < 0 || (this.#hashes[row] === hash && this.list[row] === name)) return slot;
    }
  }
}

/** Collects names from a scanner. */
export class NameCollector {
  readonly #json: JsonScanner;
  /** The plain ASCII names, each followed by a quote, which none of them holds. */
  readonly #text: Uint8Array;
  readonly #hashes: Int32Array;
  /** The other names, by position. */
  readonly #decoded = new Map<number, string>();
  #count = 0;
  #end = 0;

  /** Memory for `capacity` names is reserved, and costs nothing until it is used. */
  constructor(json: JsonScanner, capacity: number) {
    this.#json = json;
    this.#text = new Uint8Array(json.bytes.length);
    this.#hashes = new Int32Array(capacity);
  }

  /** Takes the next string as a name, unless it is `reserved`, which must start with `__`. Returns whether it did. */
  scan(reserved: string): boolean {
    const json = this.#json, { bytes } = json, text = this.#text, row = this.#count;
    if (json.peek() === QUOTE && (bytes[json.position + 1] !== UNDERSCORE || bytes[json.position + 2] !== UNDERSCORE)) {
      let at = json.position + 1, end = this.#end, hash = SEED;
      for (let byte; at < bytes.length && (byte = bytes[at]) > QUOTE && byte < 0x80 && byte !== BACKSLASH; at++) {
        hash = mix(hash, text[end++] = byte);
      }
      if (bytes[at] === QUOTE) {
        json.position = at + 1;
        return this.#add(end, hash);
      }
    }
    const name = json.string();
    if (name === reserved) return false;
    this.#decoded.set(row, name);
    return this.#add(this.#end, hashOf(name));
  }

  /** The latest name, for a message. */
  last(): string {
    return this.finish().list.at(-1)!;
  }

  finish(): Names {
    const list = decode(this.#text.subarray(0, this.#end)).split('"', this.#count);
    for (const [row, name] of this.#decoded) list[row] = name;
    return new Names(list, this.#hashes);
  }

  #add(end: number, hash: number): true {
    this.#hashes[this.#count++] = hash;
    this.#text[end] = QUOTE;
    this.#end = end + 1;
    return true;
  }
}
