// The text, type and score of the token for each row of the embeddings.
import { quote } from "../../../format/text.ts";
import { ValueBuilder } from "../../../formats/gguf/value_writer.ts";
import { refused } from "./source.ts";
import { StringList } from "./string_list.ts";

/** The types of tokens, which SentencePiece and GGUF number alike. */
export const TOKEN_TYPE = { normal: 1, unknown: 2, control: 3, userDefined: 4, unused: 5, byte: 6 } as const;

const PADDING_SCORE = -10000;
const USUAL_TOKEN_BYTES = 16;
const NONE = -1;
const encoder = new TextEncoder();

export class Vocabulary {
  /** The number of rows. */
  readonly size: number;
  readonly types: Int32Array;
  readonly scores: Float32Array;
  readonly texts: StringList;
  /** The tokens that have no row, by their id. */
  readonly surplus: Map<number, string> = new Map();
  /** For each id, its index in `texts`. */
  readonly #indices: Int32Array;
  /** A hash table of ids with open addressing, which is made at the first search after a change of a text. */
  #table: Int32Array | undefined;

  constructor(size: number) {
    this.size = size;
    this.texts = new StringList(USUAL_TOKEN_BYTES * size);
    this.types = new Int32Array(size).fill(TOKEN_TYPE.unused);
    this.scores = new Float32Array(size).fill(PADDING_SCORE);
    this.#indices = new Int32Array(size).fill(NONE);
  }

  has(id: number): boolean {
    return id < this.size && this.#indices[id] !== NONE;
  }

  textOf(id: number): string | undefined {
    return this.has(id) ? this.texts.textOf(this.#indices[id]) : undefined;
  }

  /** Ends the string that is being added to `texts`, as the token `id`. */
  close(id: number, type: number, score: number): void {
    const index = this.texts.close();
    if (id >= this.size) return void this.surplus.set(id, this.texts.textOf(index));
    this.#indices[id] = index;
    this.types[id] = type;
    this.scores[id] = score;
    this.#table = undefined;
  }

  /** Whether `other` has the same text for `id`, or both have none. */
  agreesWith(other: Vocabulary, id: number): boolean {
    if (!this.has(id) || !other.has(id)) return this.has(id) === other.has(id);
    const index = this.#indices[id];
    return other.texts.equals(other.#indices[id], this.texts.bytes, this.texts.startOf(index), this.texts.endOf(index));
  }

  /** The id of the token that `bytes` holds from `start` to `end`. Throws a `Fault` if any two tokens are the same. */
  find(bytes: Uint8Array, start: number, end: number): number | undefined {
    this.#table ??= this.#makeTable();
    const id = this.#table[this.#slotOf(this.#table, bytes, start, end)];
    return id === NONE ? undefined : id;
  }

  idOf(text: string | undefined): number | undefined {
    const bytes = encoder.encode(text);
    return text === undefined ? undefined : this.find(bytes, 0, bytes.length);
  }

  /** Gives a text to each row that has no token. */
  pad(): void {
    for (let id = 0; id < this.size; id++) {
      if (this.has(id)) continue;
      this.texts.appendText(`[PAD${id}]`);
      this.close(id, TOKEN_TYPE.unused, PADDING_SCORE);
    }
  }

  /** The value of `tokenizer.ggml.tokens`, once every row has a text. */
  encodeTexts(): Uint8Array {
    const { texts } = this;
    this.#table ??= this.#makeTable();
    const builder = new ValueBuilder("string", { expectedBytes: 8 * this.size + texts.byteLength });
    for (let id = 0; id < this.size; id++) {
      const index = this.#indices[id];
      builder.addUtf8(texts.bytes, texts.startOf(index), texts.endOf(index));
    }
    return builder.finish();
  }

  #makeTable(): Int32Array {
    const table = new Int32Array(2 ** Math.ceil(Math.log2(2 * this.size + 1))).fill(NONE);
    const { texts } = this;
    for (let id = 0; id < this.size; id++) {
      const index = this.#indices[id];
      if (index === NONE) continue;
      const slot = this.#slotOf(table, texts.bytes, texts.startOf(index), texts.endOf(index));
      if (table[slot] !== NONE) {
        const token = quote(texts.textOf(index));
        throw refused(`its tokenizer has ${token} at the ids ${table[slot]} and ${id}, which llama.cpp does not load`);
      }
      table[slot] = id;
    }
    return table;
  }

  /** The slot that has the token, or the free one where it belongs. The hash is FNV-1a. */
  #slotOf(table: Int32Array, bytes: Uint8Array, start: number, end: number): number {
    let hash = 0x811c9dc5 | 0;
    for (let i = start; i < end; i++) hash = Math.imul(hash ^ bytes[i], 0x01000193);
    const mask = table.length - 1;
    let slot = (hash ^ hash >>> 15) & mask;
    while (table[slot] !== NONE && !this.texts.equals(this.#indices[table[slot]], bytes, start, end)) {
      slot = slot + 1 & mask;
    }
    return slot;
  }
}
