// Reads tokenizer.json, the file of Hugging Face's tokenizers library, without making a string for each token.
import { Fault } from "../../../format/errors.ts";
import {
  BACKSLASH,
  CLOSE_ARRAY,
  CLOSE_OBJECT,
  COLON,
  COMMA,
  JsonScanner,
  OPEN_ARRAY,
  OPEN_OBJECT,
  QUOTE,
} from "../../../format/json_scanner.ts";
import { latin1BytesOf } from "../../../format/latin1.ts";
import { quote } from "../../../format/text.ts";
import { damaged, decodeText, refused, type Settings } from "./source.ts";
import { StringList } from "./string_list.ts";
import { TOKEN_TYPE, Vocabulary } from "./vocabulary.ts";

export const TOKENIZER_JSON = "tokenizer.json";
export const SPACE = 0x20;
const SEPARATOR = Uint8Array.of(SPACE);
/** The letters of JSON's short escapes, and the byte that each stands for. */
const ESCAPE_LETTERS = latin1BytesOf('"\\nrt');
const ESCAPED_BYTES = latin1BytesOf('"\\\n\r\t');

export interface TokenizerJson {
  /** The file's members, apart from `model`. */
  readonly members: Settings;
  /** The members of `model`, apart from the two below. */
  readonly model: Settings;
  /** The model's own tokens, all of the normal type. */
  readonly vocabulary: Vocabulary;
  /** Each is two tokens with a space between them. */
  readonly merges: StringList;
}

/** `rows` is the number of rows of the embeddings. Throws a `Fault`, also for a model other than BPE. */
export function parseTokenizerJson(bytes: Uint8Array, rows: number): TokenizerJson {
  const scanner = new JsonScanner(bytes);
  const members = new Map<string, unknown>();
  const model = new Map<string, unknown>();
  const vocabulary = new Vocabulary(rows);
  const merges = new StringList(bytes.length);
  try {
    for (const key of keysOf(scanner)) {
      if (key !== "model") {
        members.set(key, JSON.parse(scanner.source(1)));
        continue;
      }
      for (const inner of keysOf(scanner)) {
        if (inner === "vocab" && scanner.peek() === OPEN_OBJECT) readTokens(scanner, vocabulary);
        else if (inner === "merges") readMerges(scanner, merges);
        else if (inner === "vocab") scanner.skip(2);
        else model.set(inner, JSON.parse(scanner.source(2)));
      }
    }
    if (scanner.peek() >= 0) throw scanner.unexpected("the end");
  } catch (error) {
    if (!(error instanceof Fault) || error.code !== "invalid-header") throw error;
    throw damaged(TOKENIZER_JSON, `it is cut off or malformed at byte ${scanner.position}, at ${scanner.found()}`);
  }
  // The oldest files do not name the type.
  const type = model.get("type") ?? (merges.length > 0 ? "BPE" : "unknown");
  if (typeof type !== "string") throw damaged(TOKENIZER_JSON, "the type of its model is not a text");
  if (type !== "BPE") throw refused(`its tokenizer is of the type ${quote(type)}, and only BPE is written`);
  if (vocabulary.texts.length === 0) throw damaged(TOKENIZER_JSON, "it has no tokens");
  decodeText(TOKENIZER_JSON, vocabulary.texts.bytes.subarray(0, vocabulary.texts.byteLength));
  return { members, model, vocabulary, merges };
}

/** The keys of the object that comes next. The caller reads each value. */
function* keysOf(scanner: JsonScanner): Generator<string> {
  scanner.expect(OPEN_OBJECT);
  for (let more = !scanner.take(CLOSE_OBJECT); more; more = scanner.more(CLOSE_OBJECT)) yield scanner.key();
}

function readTokens(scanner: JsonScanner, vocabulary: Vocabulary): void {
  scanner.expect(OPEN_OBJECT);
  for (let more = !scanner.take(CLOSE_OBJECT); more; more = scanner.more(CLOSE_OBJECT)) {
    appendString(scanner, vocabulary.texts);
    scanner.expect(COLON);
    const id = scanner.integer();
    if (id < 0) throw scanner.unexpected("an id");
    if (vocabulary.has(id)) throw damaged(TOKENIZER_JSON, `two tokens have the id ${id}`);
    vocabulary.close(id, TOKEN_TYPE.normal, 0);
  }
}

/** A merge is a pair of strings, or in older files one string. */
function readMerges(scanner: JsonScanner, merges: StringList): void {
  scanner.expect(OPEN_ARRAY);
  for (let more = !scanner.take(CLOSE_ARRAY); more; more = scanner.more(CLOSE_ARRAY)) {
    if (scanner.take(OPEN_ARRAY)) {
      appendString(scanner, merges);
      merges.append(SEPARATOR, 0, 1);
      scanner.expect(COMMA);
      appendString(scanner, merges);
      scanner.expect(CLOSE_ARRAY);
    } else {
      appendString(scanner, merges);
    }
    merges.close();
  }
}

/** Copies the next string's bytes. The scanner decodes one that has a rarer escape. */
function appendString(scanner: JsonScanner, list: StringList): void {
  scanner.expect(QUOTE);
  const { bytes, position } = scanner;
  const { byteLength } = list;
  let start = position;
  for (let at = position; at < bytes.length; at++) {
    const byte = bytes[at];
    if (byte === QUOTE) {
      list.append(bytes, start, at);
      scanner.position = at + 1;
      return;
    }
    if (byte < SPACE) break;
    if (byte !== BACKSLASH) continue;
    const escape = ESCAPE_LETTERS.indexOf(bytes[at + 1]);
    if (escape < 0) break;
    list.append(bytes, start, at);
    list.append(ESCAPED_BYTES, escape, escape + 1);
    at++;
    start = at + 1;
  }
  list.byteLength = byteLength;
  scanner.position = position - 1;
  list.appendText(scanner.string());
}
