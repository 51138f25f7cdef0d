import { Fault } from "./errors.ts";
import { quote } from "./text.ts";

/** As deep as the reference's parser goes. */
const MAX_DEPTH = 127;

/** The bytes of JSON's punctuation. */
export const QUOTE = 0x22;
export const COMMA = 0x2c;
export const COLON = 0x3a;
export const BACKSLASH = 0x5c;
export const OPEN_ARRAY = 0x5b;
export const CLOSE_ARRAY = 0x5d;
export const OPEN_OBJECT = 0x7b;
export const CLOSE_OBJECT = 0x7d;
const ZERO = 0x30;
const LITERAL = /^(?:true|false|null|-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][+-]?\d+)?)$/;
/** The rest of a string that is printable ASCII with no escapes. */
const PLAIN_STRING = /[ !#-[\]-~]*"/y;
/** Text is decoded this much at a time, and again when less than a usual string is left. */
const WINDOW_BYTES = 2 ** 14;
const SHORT_STRING_BYTES = 256;

const lenient = new TextDecoder("utf-8", { ignoreBOM: true });
const strict = new TextDecoder("utf-8", { ignoreBOM: true, fatal: true });

/** Decodes UTF-8 from a header. Deno's strict decoder is three times slower, so it is asked only when in doubt. */
export function decode(bytes: Uint8Array): string {
  const text = lenient.decode(bytes);
  try {
    return text.includes("\ufffd") ? strict.decode(bytes) : text;
  } catch {
    throw new Fault("invalid-header", "its header is not valid UTF-8. Download or save the file again.");
  }
}

/** Steps through JSON for a caller that knows the grammar. Unlike `JSON.parse`, it hides no key and rounds nothing. */
export class JsonScanner {
  readonly bytes: Uint8Array;
  readonly #nonFinite: boolean;
  #words: DataView | undefined;
  /** The text of the bytes from `#windowAt` to `#windowEnd` if it has one character for each, and else empty. */
  #window = "";
  #windowAt = 0;
  #windowEnd = 0;
  position = 0;

  /** With `nonFinite`, a value that is skipped may be NaN or infinite, as Python writes those. */
  constructor(bytes: Uint8Array, { nonFinite = false } = {}) {
    this.#nonFinite = nonFinite;
    this.bytes = new Uint8Array(bytes.buffer, bytes.byteOffset, bytes.length);
  }

  /** Skips white space and returns the next byte, or -1 at the end. */
  peek(): number {
    const { bytes } = this;
    for (; this.position < bytes.length; this.position++) {
      const byte = bytes[this.position];
      if (byte > 0x20 || (byte !== 0x20 && byte !== 0x0a && byte !== 0x0d && byte !== 0x09)) return byte;
    }
    return -1;
  }

  /** Consumes `byte` if it comes next. */
  take(byte: number): boolean {
    if (this.bytes[this.position] !== byte && this.peek() !== byte) return false;
    this.position++;
    return true;
  }

  /** Skips white space, and says whether the ASCII `text` comes next. */
  isAt(text: string): boolean {
    this.peek();
    for (let i = 0; i < text.length; i++) if (this.bytes[this.position + i] !== text.charCodeAt(i)) return false;
    return true;
  }

  expect(byte: number): void {
    if (!this.take(byte)) throw this.unexpected(`'${String.fromCharCode(byte)}'`);
  }

  /** After an item of an array or object that ends with `close`: whether another follows. */
  more(close: number): boolean {
    if (this.take(COMMA)) return true;
    this.expect(close);
    return false;
  }

  string(): string {
    this.expect(QUOTE);
    const { bytes, position } = this;
    if (position < this.#windowAt || Math.min(position + SHORT_STRING_BYTES, bytes.length) > this.#windowEnd) {
      this.#moveWindow();
    }
    const start = position - this.#windowAt;
    PLAIN_STRING.lastIndex = start;
    if (!PLAIN_STRING.test(this.#window)) return this.#otherString();
    this.position = this.#windowAt + PLAIN_STRING.lastIndex;
    return this.#window.slice(start, PLAIN_STRING.lastIndex - 1);
  }

  /** Reads a key and its colon. */
  key(): string {
    const key = this.string();
    this.expect(COLON);
    return key;
  }

  /** Reads a whole number below 2^53, or returns -1 and stays where it is. */
  integer(): number {
    const first = this.peek();
    const { bytes, position } = this;
    let at = position;
    let value = 0;
    let byte = first;
    while (byte >= ZERO && byte <= ZERO + 9) {
      value = value * 10 + (byte - ZERO);
      byte = ++at < bytes.length ? bytes[at] : -1;
    }
    const fractional = byte === 0x2e || byte === 0x65 || byte === 0x45;
    if (at === position || fractional || (first === ZERO && at > position + 1) || value > Number.MAX_SAFE_INTEGER) {
      return -1;
    }
    this.position = at;
    return value;
  }

  /** Reads an array of whole numbers below 2^53, or returns `undefined` at the first thing that does not belong. */
  integers(): number[] | undefined {
    if (!this.take(OPEN_ARRAY)) return undefined;
    const values: number[] = [];
    for (let more = !this.take(CLOSE_ARRAY); more; more = this.more(CLOSE_ARRAY)) {
      const value = this.integer();
      if (value < 0) return undefined;
      values.push(value);
    }
    return values;
  }

  /** Checks any value that lies inside `depth` objects or arrays, and returns its text. */
  source(depth: number): string {
    this.peek();
    const start = this.position;
    this.skip(depth);
    return decode(this.bytes.subarray(start, this.position));
  }

  /** Checks any value that lies inside `depth` objects or arrays. */
  skip(depth: number): void {
    const first = this.peek();
    if (first === QUOTE) return void this.string();
    if (first !== OPEN_OBJECT && first !== OPEN_ARRAY) return this.#skipLiteral();
    if (depth >= MAX_DEPTH) throw new Fault("invalid-header", `its header nests deeper than ${MAX_DEPTH} levels.`);
    const close = first === OPEN_OBJECT ? CLOSE_OBJECT : CLOSE_ARRAY;
    this.position++;
    for (let more = !this.take(close); more; more = this.more(close)) {
      if (first === OPEN_OBJECT) this.key();
      this.skip(depth + 1);
    }
  }

  /** A short quotation of what comes next, for a message. */
  found(): string {
    return this.peek() < 0 ? "the end" : quote(lenient.decode(this.bytes.subarray(this.position, this.position + 24)));
  }

  unexpected(wanted: string): Fault {
    // Text in another encoding is better named as such.
    decode(this.bytes);
    const found = this.found();
    return notJson(`expected ${wanted} at byte ${this.position} but found ${found}`);
  }

  #moveWindow(): void {
    const part = this.bytes.subarray(this.position, this.position + WINDOW_BYTES);
    const text = lenient.decode(part);
    // Any other byte than ASCII either shortens the text or becomes a character that is not plain.
    this.#window = text.length === part.length ? text : "";
    this.#windowAt = this.position;
    this.#windowEnd = this.position + part.length;
  }

  /** Reads any string through `JSON.parse`, which is fast for metadata of megabytes, and detects bad escapes. */
  #otherString(): string {
    const { bytes, position: start } = this;
    this.#words ??= new DataView(bytes.buffer, bytes.byteOffset, bytes.length);
    const end = endOfString(this.#words, start);
    if (end >= bytes.length) throw notJson(`the string at byte ${start - 1} never ends`);
    this.position = end + 1;
    return unescape(decode(bytes.subarray(start - 1, end + 1)), start - 1);
  }

  #skipLiteral(): void {
    const { bytes } = this;
    let end = this.position;
    while (bytes[end] > 0x20 && bytes[end] !== COMMA && bytes[end] !== CLOSE_ARRAY && bytes[end] !== CLOSE_OBJECT) {
      end++;
    }
    const text = lenient.decode(bytes.subarray(this.position, end));
    // The reference refuses a number that F64 cannot hold, even in a field that it ignores.
    const isFine = this.#nonFinite
      ? LITERAL.test(text) || /^(NaN|-?Infinity)$/.test(text)
      : LITERAL.test(text) && Math.abs(Number(text)) !== Infinity;
    if (!isFine) throw this.unexpected("a value");
    this.position = end;
  }
}

/** Where the quote is that ends a string, or the length if there is none. */
function endOfString(words: DataView, at: number): number {
  const { byteLength } = words;
  while (at < byteLength) {
    // Four bytes at a time, while none of them is a quote or a backslash.
    for (; at + 4 <= byteLength; at += 4) {
      const word = words.getInt32(at, true);
      const quotes = word ^ 0x22222222;
      const slashes = word ^ 0x5c5c5c5c;
      if (((quotes - 0x01010101 & ~quotes | slashes - 0x01010101 & ~slashes) & 0x80808080) !== 0) break;
    }
    for (const stop = Math.min(at + 4, byteLength); at < stop; at++) {
      const byte = words.getUint8(at);
      if (byte === QUOTE) return at;
      if (byte === BACKSLASH) at++;
    }
  }
  return byteLength;
}

function unescape(literal: string, position: number): string {
  let value: string;
  try {
    value = JSON.parse(literal);
  } catch {
    throw notJson(`the string at byte ${position} has a bad escape, or a raw control character`);
  }
  if (!value.isWellFormed()) throw notJson(`the string ${quote(value)} holds half of a surrogate pair`);
  return value;
}

function notJson(detail: string): Fault {
  return new Fault("invalid-header", `its header is not valid JSON: ${detail}. Download or save the file again.`);
}
