// The `tokenizer.*` keys of a GGUF file, from the files that transformers saves.
import { TOKENIZER_HABITS } from "../../../architectures/gguf/tokenizers.ts";
import { grouped, quoteSome } from "../../../format/text.ts";
import { encodeValue, ValueBuilder } from "../../../formats/gguf/value_writer.ts";
import type { GgufScalar } from "../../../formats/gguf/values.ts";
import { ADDED_TOKENS, addedTokensOf, addTokens, TOKENIZER_CONFIG } from "./added_tokens.ts";
import { chatTemplatesOf, DEFAULT_TEMPLATE } from "./chat_templates.ts";
import { endIdsOf } from "./end_tokens.ts";
import { checkUnmerged, encodeMerges } from "./merges.ts";
import { readSettings, refused, type Settings, type TokenizerSource } from "./source.ts";
import { framingOf, markNamedTokens, ROLES, specialIdsOf, tokenFor } from "./special_tokens.ts";
import { type Splitter, splitterOf } from "./splitter.ts";
import { nameForStripping } from "./stripping.ts";
import { parseTokenizerJson, TOKENIZER_JSON } from "./tokenizer_json.ts";
import type { Vocabulary } from "./vocabulary.ts";

export type { TokenizerSource };

/** The model that a tokenizer belongs to. */
export interface TokenizedModel {
  /** GGUF's name for it. */
  readonly architecture: string;
  /** config.json, with the members of any `text_config` merged over it. */
  readonly config: Settings;
  /** The number of rows of the embeddings. The file gets a token for each. */
  readonly vocabularySize: number;
  /** What the file would call it. */
  readonly name?: string;
}

export interface TokenizerValues {
  /** The encoded values, by key. */
  readonly values: Map<string, Uint8Array>;
  /** Sentences for the job's report. */
  readonly notes: string[];
  /** The value for `general.name`, by which llama.cpp also decides how to split text. */
  readonly name: string | undefined;
}

/** Throws a `Fault` if a file is damaged, or if llama.cpp would split text otherwise than the tokenizer does. */
export async function tokenizerValuesOf(source: TokenizerSource, model: TokenizedModel): Promise<TokenizerValues> {
  const notes: string[] = [];
  const rows = model.vocabularySize;
  const habits = TOKENIZER_HABITS.get(model.architecture) ?? {};
  const config = new Map([
    ...await readSettings(source, "special_tokens_map.json"),
    ...await readSettings(source, TOKENIZER_CONFIG),
  ]);
  const json = await source.read(TOKENIZER_JSON).then((bytes) => bytes && parseTokenizerJson(bytes, rows));
  const added = addedTokensOf({ json, config, listed: await readSettings(source, ADDED_TOKENS) }, notes);
  const splitter = await splitterOf(source, { json, config, added, habits, rows }, notes);

  const { vocabulary } = splitter;
  const marksSpaces = !splitter.merges;
  addTokens(vocabulary, added.values(), { marksSpaces, needsSpecialMark: marksSpaces && !!habits.needsSpecialMark });
  checkSurplus(vocabulary, [tokenFor(config, "pad"), ...habits.spareTokens ?? []], notes);
  vocabulary.pad();
  markNamedTokens(vocabulary, config);
  if (splitter.hasRankScores) checkUnmerged(vocabulary);

  const templates = await chatTemplatesOf(source, config);
  const framing = framingOf(json, config);
  const ids = specialIdsOf(vocabulary, { framing, config, model: model.config, hasJson: json !== undefined });
  const generation = await readSettings(source, "generation_config.json");
  const endIds = endIdsOf(vocabulary, {
    eos: ids.get("eos"),
    stated: [generation.get("eos_token_id"), model.config.get("eos_token_id")],
    named: [tokenFor(config, "eos"), ...habits.endTokens ?? []],
    template: templates.get(DEFAULT_TEMPLATE),
  }, notes);

  const adds = new Map(framing.adds);
  // A tokenizer.json adds no token that it does not name, and a SentencePiece model alone gets the BOS token.
  const addsBos = adds.get("bos") ?? !json;
  if (addsBos !== splitter.addsBos || rows === habits.repeatsBosAtSize) adds.set("bos", addsBos);
  if (addsBos && !ids.has("bos")) {
    throw refused(
      `its tokenizer starts each text with a token that it does not name. Set bos_token in ${TOKENIZER_CONFIG}`,
    );
  }

  const values = splitterValuesOf(splitter);
  for (const [role, id] of [...ids, ...endIds]) setScalar(values, `ggml.${ROLES.get(role) ?? role}_token_id`, id);
  for (const [role, isAdded] of adds) setScalar(values, `ggml.add_${role}_token`, isAdded);
  const cleansSpaces = config.get("clean_up_tokenization_spaces");
  if (typeof cleansSpaces === "boolean") setScalar(values, "ggml.clean_spaces", cleansSpaces);
  setTemplates(values, templates);
  const name = nameForStripping(model.name, { vocabulary, added: [...added.values()] }, notes);
  return { values, notes, name };
}

/** Throws a `Fault` if a token has no row, unless it is one of `spare`, which a model never sees. */
function checkSurplus({ size, surplus }: Vocabulary, spare: readonly (string | undefined)[], notes: string[]): void {
  const texts = Array.from(surplus.values());
  const needed = texts.filter((text) => !spare.includes(text));
  const lack = `the ${grouped(size)} rows of the embeddings`;
  if (needed.length > 0) {
    throw refused(
      `its tokenizer has ${quoteSome(needed, 3)} beyond ${lack}. ` +
        "Use the tokenizer that the model was trained with, or weights whose embeddings were resized for this one",
    );
  }
  if (texts.length > 0) notes.push(`Left out the token ${quoteSome(texts)}, which is beyond ${lack}.`);
}

function splitterValuesOf({ vocabulary, merges, keys }: Splitter): Map<string, Uint8Array> {
  const values = new Map<string, Uint8Array>();
  for (const [key, value] of Object.entries(keys)) if (value !== undefined) setScalar(values, `ggml.${key}`, value);
  values.set("tokenizer.ggml.tokens", vocabulary.encodeTexts());
  values.set("tokenizer.ggml.token_type", encodeNumbers("i32", vocabulary.types));
  if (merges) values.set("tokenizer.ggml.merges", encodeMerges(merges));
  else values.set("tokenizer.ggml.scores", encodeNumbers("f32", vocabulary.scores));
  return values;
}

function encodeNumbers(type: string, numbers: Int32Array | Float32Array): Uint8Array {
  const builder = new ValueBuilder(type, { expectedBytes: numbers.byteLength });
  // On Bun, an iterator over a typed array makes an object for each item.
  for (let i = 0; i < numbers.length; i++) builder.add(numbers[i]);
  return builder.finish();
}

function setScalar(values: Map<string, Uint8Array>, key: string, value: GgufScalar): void {
  const type = typeof value === "number" ? "u32" : "bool";
  values.set(`tokenizer.${key}`, encodeValue({ type: typeof value === "string" ? "string" : type, value }));
}

function setTemplates(values: Map<string, Uint8Array>, templates: ReadonlyMap<string, string>): void {
  for (const [name, template] of templates) {
    setScalar(values, name === DEFAULT_TEMPLATE ? "chat_template" : `chat_template.${name}`, template);
  }
  const names = Array.from(templates.keys()).filter((name) => name !== DEFAULT_TEMPLATE);
  if (names.length > 0) values.set("tokenizer.chat_templates", encodeValue({ type: "string", value: names }));
}
