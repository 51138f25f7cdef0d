const QUOTE_LIMIT = 1000;

/** Spells out control, invisible and direction-changing characters, so that text cannot act on a terminal. */
export function escapeText(text: string): string {
  if (/^[ -~]*$/.test(text)) return text;
  return text.replace(
    /[\p{Cc}\p{Cf}\p{Cs}\p{Zl}\p{Zp}]/gu,
    (found) => found.split("").map((unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, "0")}`).join(""),
  );
}

/** A name or a path as it appears in a message: quoted, escaped, and of bounded length. */
export function quote(text: string): string {
  return escapeText(JSON.stringify(text.length > QUOTE_LIMIT ? `${text.slice(0, QUOTE_LIMIT)}...` : text));
}

/** `text` with the query and the password of each URL in it left out, since those can be credentials. */
export function redactUrls(text: string): string {
  return text.replace(/(\w:\/\/)(?:[^\s/?#"]*@)?([^\s?#"]*)(?:[?#]\S*?(?=[")]?[:.,]?(?:\s|$)))?/g, "$1$2");
}

/** Quotes the first few of `names` and counts the rest. */
export function quoteSome(names: readonly string[], most = 8): string {
  const shown = names.slice(0, most).map(quote).join(", ");
  return names.length > most ? `${shown} and ${names.length - most} more` : shown;
}

/** A shape as it appears in a message. */
export function formatShape(shape: readonly number[]): string {
  let text = "[";
  for (let axis = 0; axis < Math.min(shape.length, 33); axis++) {
    text += `${axis > 0 ? ", " : ""}${axis < 32 ? shape[axis] : "..."}`;
  }
  return `${text}]`;
}

/** Orders strings by their UTF-8 bytes, as the reference does. `<` differs for characters past U+FFFF. */
export function compareUtf8(left: string, right: string): number {
  const length = Math.min(left.length, right.length);
  for (let i = 0; i < length; i++) {
    if (left.charCodeAt(i) !== right.charCodeAt(i)) return left.codePointAt(i)! - right.codePointAt(i)!;
  }
  return left.length - right.length;
}

function letterPairs(text: string): Set<string> {
  const padded = ` ${text.slice(0, 256).toLowerCase()} `;
  return new Set(Array.from({ length: padded.length - 1 }, (_, i) => padded.slice(i, i + 2)));
}

/** Up to three of `names` that look like `wanted`, best first. Shared letter pairs catch typos and lost prefixes. */
export function nearNames(wanted: string, names: Iterable<string>): string[] {
  const wantedPairs = letterPairs(wanted);
  const scored: { name: string; score: number }[] = [];
  for (const name of names) {
    const pairs = letterPairs(name);
    let shared = 0;
    for (const pair of pairs) if (wantedPairs.has(pair)) shared++;
    const score = 2 * shared / (pairs.size + wantedPairs.size);
    if (score >= 0.4) scored.push({ name, score });
  }
  return scored.sort((a, b) => b.score - a.score).slice(0, 3).map(({ name }) => name);
}

/** Collects a long text in UTF-8. Encoding as it comes keeps it from being held three times over. */
export class TextBuilder {
  readonly #encoder = new TextEncoder();
  #bytes: Uint8Array;
  #byteLength = 0;
  #text = "";

  /** With room for all of it, nothing is copied. Room costs nothing until it is used. */
  constructor(expectedBytes = 0) {
    this.#bytes = new Uint8Array(expectedBytes);
  }

  add(text: string): void {
    this.#text += text;
    if (this.#text.length >= 2 ** 16) this.#flush();
  }

  /** A view of all that has been added. */
  get bytes(): Uint8Array {
    this.#flush();
    return this.#bytes.subarray(0, this.#byteLength);
  }

  #flush(): void {
    const most = this.#byteLength + 3 * this.#text.length;
    if (most > this.#bytes.length) {
      const larger = new Uint8Array(most + 7 * this.#byteLength);
      larger.set(this.#bytes.subarray(0, this.#byteLength));
      this.#bytes = larger;
    }
    this.#byteLength += this.#encoder.encodeInto(this.#text, this.#bytes.subarray(this.#byteLength)).written;
    this.#text = "";
  }
}

/** A whole number with its thousands apart. `toLocaleString` takes longer to load than `inspect` takes to run. */
export function grouped(count: number): string {
  return Math.abs(count) < 1000 ? String(count) : String(count).replace(/\B(?=(\d{3})+$)/g, ",");
}

/** `count` with `noun` in the right number. */
export function counted(count: number, noun: string): string {
  return `${grouped(count)} ${noun}${count === 1 ? "" : "s"}`;
}

/** A size in decimal units, as Hugging Face shows it. */
export function size(byteLength: number): string {
  const rounded = Number(byteLength.toPrecision(3));
  const power = Math.floor((String(rounded).length - 1) / 3);
  return power === 0 ? `${byteLength} B` : `${(rounded / 1000 ** power).toPrecision(3)} ${"kMGTP"[power - 1]}B`;
}
