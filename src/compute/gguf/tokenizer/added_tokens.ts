// Added tokens, which are found in a text before it is split, from all the files that list them.
import { CONTROL_TOKEN } from "../../../architectures/gguf/tokenizers.ts";
import { quote } from "../../../format/text.ts";
import { SPACE_MARK } from "./pipeline.ts";
import { damaged, isTokenId, itemsOf, type Settings, settingsOf } from "./source.ts";
import { TOKENIZER_JSON, type TokenizerJson } from "./tokenizer_json.ts";
import { TOKEN_TYPE, type Vocabulary } from "./vocabulary.ts";

export const TOKENIZER_CONFIG = "tokenizer_config.json";
export const ADDED_TOKENS = "added_tokens.json";
const ADDED_SCORE = -1000;

export interface AddedToken {
  readonly id: number;
  readonly text: string;
  /** The file that lists it. */
  readonly origin: string;
  readonly isSpecial: boolean;
  /** Whether it takes the white space before or after it. */
  readonly stripsLeft: boolean;
  readonly stripsRight: boolean;
}

function addedToken(origin: string, id: unknown, members: Settings): AddedToken {
  const text = members.get("content");
  if (!isTokenId(id) || typeof text !== "string" || text === "" || !text.isWellFormed()) {
    throw damaged(origin, "an added token lacks its id or its text");
  }
  const [isSpecial, stripsLeft, stripsRight] = ["special", "lstrip", "rstrip"].map((key) => members.get(key) === true);
  return { id, text, origin, isSpecial, stripsLeft, stripsRight };
}

/**
 * The added tokens by their id. tokenizer.json decides which text an id has, as it does in transformers: the other
 * files may be left from the model that it was made from.
 */
export function addedTokensOf(
  files: { readonly json?: TokenizerJson; readonly config: Settings; readonly listed: Settings },
  notes: string[],
): Map<number, AddedToken> {
  const { json, config, listed } = files;
  const own = itemsOf(json?.members.get("added_tokens")).map(settingsOf)
    .map((members) => addedToken(TOKENIZER_JSON, members.get("id"), members));
  const others = [
    ...Array.from(listed, ([text, id]) => addedToken(ADDED_TOKENS, id, new Map([["content", text]]))),
    ...Array.from(
      settingsOf(config.get("added_tokens_decoder")),
      ([id, members]) => addedToken(TOKENIZER_CONFIG, Number(id), settingsOf(members)),
    ),
  ];
  const tokens = new Map(own.map((token) => [token.id, token]));
  const ownById = new Map(tokens);
  const ownIds = new Map(own.map(({ text, id }) => [text, id]));
  const stale: AddedToken[] = [];
  for (const token of others) {
    const { id, text, origin } = token;
    const known = ownById.get(id)?.text ?? json?.vocabulary.textOf(id) ?? text;
    if (known !== text || (ownIds.get(text) ?? id) !== id) stale.push(token);
    else if (origin === TOKENIZER_CONFIG || !ownById.has(id)) tokens.set(id, token);
  }
  if (stale.length > 0) {
    const [{ origin, text, id }] = stale;
    notes.push(`${origin} gives ${quote(text)} the id ${id}, and ${TOKENIZER_JSON} does not. The latter was followed.`);
  }
  return tokens;
}

/** Puts `tokens` in `vocabulary`. With `marksSpaces`, the tokenizer is of SentencePiece's kind. */
export function addTokens(
  vocabulary: Vocabulary,
  tokens: Iterable<AddedToken>,
  { marksSpaces, needsSpecialMark }: { marksSpaces: boolean; needsSpecialMark: boolean },
): void {
  for (const { id, text, origin, isSpecial } of tokens) {
    const type = vocabulary.types[id];
    const isReserved = type === TOKEN_TYPE.control || type === TOKEN_TYPE.unknown;
    if (origin === TOKENIZER_JSON && isReserved && isSpecial && vocabulary.textOf(id) === text) continue;
    const isControl = isSpecial || (!needsSpecialMark && origin !== ADDED_TOKENS && CONTROL_TOKEN.test(text));
    // llama.cpp looks for these tokens while the text still has its spaces.
    vocabulary.texts.appendText(marksSpaces && !isControl ? text.replaceAll(SPACE_MARK, " ") : text);
    vocabulary.close(id, isControl ? TOKEN_TYPE.control : TOKEN_TYPE.userDefined, ADDED_SCORE);
  }
}
