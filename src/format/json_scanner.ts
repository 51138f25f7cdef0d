import { Fault } from "./errors.ts";
import { quote } from "./text.ts";

/** As deep as the reference's parser goes. */
const MAX_DEPTH = 127;

/** Character codes of JSON's punctuation. */
export const QUOTE = 0x22, COLON = 0x3a, OPEN_ARRAY = 0x5b, CLOSE_ARRAY = 0x5d, OPEN_OBJECT = 0x7b, CLOSE_OBJECT = 0x7d;
const COMMA = 0x2c, BACKSLASH = 0x5c, ZERO = 0x30;
const LITERAL = /true|false|null|-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][+-]?\d+)?/y;

/** Steps through JSON for a caller that knows the grammar. Unlike `JSON.parse`, it hides no key and rounds nothing. */
export class JsonScanner {
  readonly text: string;
  position = 0;

  constructor(text: string) {
    this.text = text;
  }

  /** Skips white space and returns the next character's code, or -1 at the end. */
  peek(): number {
    const { text } = this;
    for (; this.position < text.length; this.position++) {
      const code = text.charCodeAt(this.position);
      if (code > 0x20 || (code !== 0x20 && code !== 0x0a && code !== 0x0d && code !== 0x09)) return code;
    }
    return -1;
  }

  /** Consumes the character `code` if it comes next. */
  take(code: number): boolean {
    if (this.peek() !== code) return false;
    this.position++;
    return true;
  }

  expect(code: number): void {
    if (!this.take(code)) throw this.unexpected(`'${String.fromCharCode(code)}'`);
  }

  /** After an item of an array or object that ends with `close`: whether another follows. */
  more(close: number): boolean {
    if (this.take(COMMA)) return true;
    this.expect(close);
    return false;
  }

  string(): string {
    this.expect(QUOTE);
    const { text, position: start } = this;
    let escaped = false;
    for (let at = start; at < text.length; at++) {
      const code = text.charCodeAt(at);
      if (code === QUOTE) {
        this.position = at + 1;
        return escaped ? this.#unescape(start - 1) : text.slice(start, at);
      }
      if (code === BACKSLASH) {
        escaped = true;
        at++;
      } else if (code < 0x20) {
        throw notJson(`a string holds a raw control character at character ${at}`);
      }
    }
    throw notJson(`the string at character ${start - 1} never ends`);
  }

  /** Reads a key and its colon. */
  key(): string {
    const key = this.string();
    this.expect(COLON);
    return key;
  }

  /** Reads an array of whole numbers below 2^53, or returns `undefined` at the first thing that does not belong. */
  integers(): number[] | undefined {
    if (!this.take(OPEN_ARRAY)) return undefined;
    const values: number[] = [];
    if (this.take(CLOSE_ARRAY)) return values;
    const { text } = this;
    do {
      const first = this.peek();
      let at = this.position, value = 0, code = first;
      while (code >= ZERO && code <= ZERO + 9) {
        value = value * 10 + (code - ZERO);
        code = text.charCodeAt(++at);
      }
      const digits = at - this.position;
      const fractional = code === 0x2e || code === 0x65 || code === 0x45;
      if (digits === 0 || fractional || (first === ZERO && digits > 1) || value > Number.MAX_SAFE_INTEGER) {
        return undefined;
      }
      this.position = at;
      values.push(value);
    } while (this.more(CLOSE_ARRAY));
    return values;
  }

  /** Checks any value that lies inside `depth` objects or arrays, and returns its text. */
  skip(depth: number): string {
    const code = this.peek();
    const start = this.position;
    if (code === QUOTE) {
      this.string();
    } else if (code === OPEN_OBJECT || code === OPEN_ARRAY) {
      if (depth >= MAX_DEPTH) throw new Fault("invalid-header", `its header nests deeper than ${MAX_DEPTH} levels.`);
      const close = code === OPEN_OBJECT ? CLOSE_OBJECT : CLOSE_ARRAY;
      this.position++;
      for (let more = !this.take(close); more; more = this.more(close)) {
        if (code === OPEN_OBJECT) this.key();
        this.skip(depth + 1);
      }
    } else {
      LITERAL.lastIndex = start;
      if (!LITERAL.test(this.text)) throw this.unexpected("a value");
      this.position = LITERAL.lastIndex;
    }
    return this.text.slice(start, this.position);
  }

  /** A short quotation of what comes next, for a message. */
  found(): string {
    return this.peek() < 0 ? "the end" : quote(this.text.slice(this.position, this.position + 24));
  }

  unexpected(wanted: string): Fault {
    const found = this.found();
    return notJson(`expected ${wanted} at character ${this.position} but found ${found}`);
  }

  #unescape(start: number): string {
    let value: string;
    try {
      value = JSON.parse(this.text.slice(start, this.position));
    } catch {
      throw notJson(`the string at character ${start} has a bad escape`);
    }
    if (!value.isWellFormed()) throw notJson(`the string ${quote(value)} holds half of a surrogate pair`);
    return value;
  }
}

function notJson(detail: string): Fault {
  return new Fault("invalid-header", `its header is not valid JSON: ${detail}. Download or save the file again.`);
}
