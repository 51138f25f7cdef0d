// Chooses between tokenizer.json and tokenizer.model, and says how llama.cpp is to split text with the one chosen.
import type { TokenizerHabits } from "../../../architectures/gguf/tokenizers.ts";
import { quoteSome } from "../../../format/text.ts";
import type { GgufScalar } from "../../../formats/gguf/values.ts";
import type { AddedToken } from "./added_tokens.ts";
import { scoreByMerges } from "./merges.ts";
import { isByteLevel, markPipelineOf, preTokenizerOf } from "./pipeline.ts";
import { parseSentencePiece, TOKENIZER_MODEL } from "./sentencepiece.ts";
import { refused, type Settings, type TokenizerSource } from "./source.ts";
import type { StringList } from "./string_list.ts";
import { TOKENIZER_JSON, type TokenizerJson } from "./tokenizer_json.ts";
import { TOKEN_TYPE, type Vocabulary } from "./vocabulary.ts";

/** A tokenizer without its added and special tokens. */
export interface Splitter {
  readonly vocabulary: Vocabulary;
  /** Those of a byte-level tokenizer. One of SentencePiece's kind has scores instead. */
  readonly merges?: StringList;
  /** Whether the scores were made from merges. */
  readonly hasRankScores?: boolean;
  /** Whether llama.cpp starts a text with the BOS token unless a key says otherwise. */
  readonly addsBos: boolean;
  /** By what follows `tokenizer.ggml.` in the key. */
  readonly keys: Readonly<Record<string, GgufScalar | undefined>>;
}

export interface SplitterInput {
  readonly json: TokenizerJson | undefined;
  /** The tokenizer's settings. */
  readonly config: Settings;
  readonly added: ReadonlyMap<number, AddedToken>;
  readonly habits: TokenizerHabits;
  /** The number of rows of the embeddings. */
  readonly rows: number;
}

/** Throws a `Fault`. */
export async function splitterOf(source: TokenizerSource, input: SplitterInput, notes: string[]): Promise<Splitter> {
  const { json, config, habits, rows } = input;
  const stated = config.get("add_prefix_space");
  const repeatsPrefix = habits.repeatsSpacePrefix && typeof stated === "boolean";
  if (json && isByteLevel(json)) {
    const { name, addsBos = false, isNfc } = preTokenizerOf(json);
    const keys = { model: "gpt2", pre: name, "normalizer.nfc": isNfc || undefined };
    const { vocabulary, merges } = json;
    return { vocabulary, merges, addsBos, keys: { ...keys, add_space_prefix: repeatsPrefix ? false : undefined } };
  }

  const pipeline = json && markPipelineOf(json);
  const bytes = await source.read(TOKENIZER_MODEL);
  const model = bytes && parseSentencePiece(bytes, rows);
  if (model?.obstacle && !json) throw refused(`its ${TOKENIZER_MODEL} ${model.obstacle}, which llama.cpp would not do`);
  const isCurrent = model && !model.obstacle && (!json || haveSameTokens(json.vocabulary, model.vocabulary, input));
  const vocabulary = isCurrent ? model.vocabulary : json?.vocabulary;
  if (!vocabulary) {
    throw refused(
      `it has neither ${TOKENIZER_JSON} nor ${TOKENIZER_MODEL}, and a GGUF holds the tokenizer. ` +
        `Put one beside the weights: transformers writes ${TOKENIZER_JSON} with the tokenizer's save_pretrained`,
    );
  }
  if (model && !isCurrent) notes.push(`${TOKENIZER_MODEL} differs from ${TOKENIZER_JSON}. The latter was followed.`);
  if (json && pipeline && !isCurrent) scoreByMerges(json, pipeline);
  markBytes(vocabulary);
  demoteUnlisted(vocabulary, input.added, notes);

  // transformers lets the setting override the files.
  const asked = typeof stated === "boolean" ? stated : undefined;
  const hasPrefix = (habits.hasSpacePrefix === undefined ? asked : undefined) ?? pipeline?.hasSpacePrefix ??
    habits.hasSpacePrefix ?? model?.hasSpacePrefix;
  if (hasPrefix && pipeline?.scheme === "first") {
    notes.push("llama.cpp puts a space after each special token, where transformers puts one only before the text.");
  }
  const keys = {
    model: "llama",
    pre: "default",
    add_space_prefix: repeatsPrefix || !hasPrefix ? hasPrefix : undefined,
    "metaspace.prepend_scheme": pipeline?.scheme,
  };
  return { vocabulary, hasRankScores: !isCurrent, addsBos: true, keys };
}

/**
 * Whether the two differ only in tokens that tokenizer_config.json or added_tokens.json adds. A token that only
 * tokenizer.json has shows that it was saved later, by a fine-tune that ran on it.
 */
function haveSameTokens(ofJson: Vocabulary, ofModel: Vocabulary, { added, rows }: SplitterInput): boolean {
  for (let id = 0; id < rows; id++) {
    const token = added.get(id);
    if (!token && !ofJson.agreesWith(ofModel, id)) return false;
    if (token?.origin === TOKENIZER_JSON && token.text !== ofModel.textOf(id)) return false;
  }
  return ofJson.surplus.keys().every((id) => ofModel.surplus.has(id) || added.has(id));
}

/** Gives their type to the tokens that spell a character with no token. llama.cpp aborts where one is missing. */
function markBytes(vocabulary: Vocabulary): void {
  for (let byte = 0; byte < 256; byte++) {
    const text = `<0x${byte.toString(16).toUpperCase().padStart(2, "0")}>`;
    const id = vocabulary.idOf(text);
    if (id !== undefined) vocabulary.types[id] = TOKEN_TYPE.byte;
    else if (vocabulary.find(Uint8Array.of(byte), 0, 1) === undefined && vocabulary.surplus.size === 0) {
      throw refused(`its tokenizer lacks ${text}, and llama.cpp needs a token for each byte`);
    }
  }
}

/** A piece that tokenizer.model defines by hand, and that no other file lists, is normal in llama.cpp's own files. */
function demoteUnlisted(vocabulary: Vocabulary, added: SplitterInput["added"], notes: string[]): void {
  const texts: string[] = [];
  for (let id = 0; id < vocabulary.size; id++) {
    if (vocabulary.types[id] !== TOKEN_TYPE.userDefined || added.has(id)) continue;
    vocabulary.types[id] = TOKEN_TYPE.normal;
    texts.push(vocabulary.textOf(id)!);
  }
  if (texts.length === 0) return;
  notes.push(`llama.cpp may split ${quoteSome(texts, 2)}, which only ${TOKENIZER_MODEL} lists as whole tokens.`);
}
