// The tokenizer's keys of a GGUF, from small tokenizers. tests/owners runs real ones in llama.cpp.
import assert from "node:assert/strict";
import { Buffer } from "node:buffer";
import { test } from "node:test";
import { tokenizerValuesOf } from "../../src/compute/gguf/tokenizer/mod.ts";
import { Cursor, extentOf } from "../../src/formats/extent.ts";
import { encodeString } from "../../src/formats/gguf/value_writer.ts";
import { readValues } from "../../src/formats/gguf/values.ts";
import * as proto from "../onnx.ts";
import {
  added,
  BPE_TRAINER,
  byteLevelJson,
  MARK_SPACES,
  markJson,
  piece,
  sentencePiece,
  template,
} from "../tokenizers.ts";

const JSON_FILE = "tokenizer.json";
const MODEL = "tokenizer.model";
const CONFIG = "tokenizer_config.json";
const NAMES = { bos_token: "<s>", eos_token: "</s>" };
const SPLITS_BYTES = { type: "ByteLevel", add_prefix_space: false, use_regex: false };
const WORDS = (digits) =>
  String
    .raw`(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|${digits}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+`;
const sequence = (...pretokenizers) => ({ pre_tokenizer: { type: "Sequence", pretokenizers } });
const split = (Regex, more = {}) => ({ type: "Split", pattern: { Regex }, behavior: "Isolated", ...more });
const metaspace = (more) => ({
  normalizer: null,
  pre_tokenizer: { type: "Metaspace", replacement: "▁", split: false, ...more },
});

/** The values by the ends of their keys, with the notes as one text. A file is an object, a text or bytes. */
async function keysOf(files, { rows = 6, architecture = "qwen2", config = {}, name } = {}) {
  const read = (name) => {
    const file = files[name];
    if (file === undefined || file instanceof Uint8Array) return Promise.resolve(file);
    const text = typeof file === "string" ? file : JSON.stringify(file);
    return Promise.resolve(Buffer.from(text, name === MODEL ? "latin1" : "utf8"));
  };
  const model = { architecture, config: new Map(Object.entries(config)), vocabularySize: rows, name };
  const result = await tokenizerValuesOf({ names: Object.keys(files), read }, model);
  const bytes = Buffer.concat([...result.values].flatMap(([key, value]) => [encodeString(key), value]));
  const values = readValues(new Cursor(extentOf(bytes)), result.values.size);
  const entries = Array.from(values, ([key, { value }]) => [key.replace(/^tokenizer\.(ggml\.)?/, ""), value]);
  return { ...Object.fromEntries(entries), notes: result.notes.join("\n"), name: result.name };
}

const byteLevel = (members, model) => keysOf({ [JSON_FILE]: byteLevelJson(members, model) });
const marked = (files, options) => keysOf({ [CONFIG]: NAMES, ...files }, { rows: 265, ...options });
const refusal = (message) => ({ code: "unsupported-job", message });

test("a byte-level tokenizer gives its tokens, types and merges, with padding for the other rows", async () => {
  const tokens = [added(5, "<|endoftext|>"), added(7, "é▁", { special: false }), added(8, "<|x|>", { special: false })];
  const files = {
    [JSON_FILE]: byteLevelJson({ added_tokens: tokens, normalizer: { type: "NFC" } }),
    [CONFIG]: { eos_token: { content: "<|endoftext|>" }, pad_token: null, clean_up_tokenization_spaces: false },
  };
  assert.deepEqual(await keysOf(files, { rows: 10, config: { bos_token_id: 8, pad_token_id: -1 } }), {
    model: "gpt2",
    pre: "gpt-2",
    "normalizer.nfc": true,
    tokens: ["a", "Ġ", "Ġa", '"', "\\", "<|endoftext|>", "[PAD6]", "é▁", "<|x|>", "[PAD9]"],
    token_type: [1, 1, 1, 1, 1, 3, 5, 4, 3, 5],
    merges: ["Ġ a"],
    bos_token_id: 8,
    eos_token_id: 5,
    clean_spaces: false,
    notes: "",
    name: undefined,
  });
});

test("every way to spell a token in JSON gives the same bytes", async () => {
  const vocab = String.raw`{"\u0120x":1, "x\n\t\r\"\\y":0, "\"\ud83e\udd99":2, "\/\b":3, "🦙":4}`;
  const text = JSON.stringify(byteLevelJson({}, { vocab: "?", merges: ["a b", ["\n", "\\"]] }), null, 2);
  const { tokens, merges } = await keysOf({ [JSON_FILE]: text.replace('"?"', vocab) });
  assert.deepEqual(tokens.slice(0, 5), ['x\n\t\r"\\y', "Ġx", '"🦙', "/\b", "🦙"]);
  assert.deepEqual(merges, ["a b", "\n \\"]);
});

test("a pre-tokenizer is known by its steps and by ignore_merges", async () => {
  const triples = split(WORDS("\\p{N}{1,3}"));
  const llama = await byteLevel(sequence(triples, SPLITS_BYTES), { ignore_merges: true });
  // Under this name llama.cpp would add a BOS token, and this tokenizer adds none.
  assert.deepEqual([llama.pre, llama.add_bos_token], ["llama-bpe", false]);
  const dropping = { ...triples, behavior: "Removed", invert: true };
  assert.equal((await byteLevel(sequence(dropping, SPLITS_BYTES))).pre, "dbrx");
  assert.equal((await byteLevel(sequence(split(WORDS("\\p{N}")), SPLITS_BYTES))).pre, "qwen2");
  const digits = { type: "Digits", individual_digits: true };
  assert.equal((await byteLevel(sequence(digits, { ...SPLITS_BYTES, use_regex: true }))).pre, "smollm");
});

test("any other definition is refused, and is quoted", async () => {
  const words = split(WORDS("\\p{N}"));
  const usual = { ...SPLITS_BYTES, use_regex: true };
  for (
    const [members, model, message] of [
      [sequence(split(WORDS("\\p{N}{1,2}")), SPLITS_BYTES), {}, /pre_tokenizer.*\{1,2\}/],
      [sequence({ ...words, behavior: "Removed" }, SPLITS_BYTES), {}, /Removed/],
      [sequence(split("\\p{N}", { behavior: "Removed", invert: true }), usual), {}, /Removed/],
      [sequence(words, usual), {}, /pre_tokenizer/],
      [sequence(SPLITS_BYTES, words), {}, /pre_tokenizer/],
      [sequence({ type: "Digits", individual_digits: false }, usual), {}, /Digits/],
      [sequence({ ...usual, add_prefix_space: true }), {}, /add_prefix_space/],
      [sequence(words, SPLITS_BYTES), { ignore_merges: true }, /"qwen2".*ignore_merges true/],
      [{ normalizer: { type: "NFKC" } }, {}, /normalizer.*NFKC/],
      [{ pre_tokenizer: { type: "Whitespace" } }, {}, /Whitespace/],
      [{ post_processor: { type: "RobertaProcessing" } }, {}, /RobertaProcessing/],
      [{ post_processor: template("a", "a", "$") }, {}, /post_processor/],
      [{}, { end_of_word_suffix: "</w>" }, /end_of_word_suffix/],
      [{}, { type: "Unigram", vocab: [["a", 0]] }, /"Unigram"/],
    ]
  ) await assert.rejects(byteLevel(members, model), refusal(message));
});

test("tokenizer.model gives its own scores and types, and the other files add tokens", async () => {
  const decoder = { 266: { content: "▁▁" }, 267: { content: "<|x|>" } };
  const files = {
    [MODEL]: sentencePiece(),
    "added_tokens.json": { "<y>": 265 },
    [CONFIG]: { ...NAMES, added_tokens_decoder: decoder },
  };
  const keys = await marked(files, { rows: 269 });
  assert.deepEqual([keys.model, keys.pre, keys.bos_token_id, keys.eos_token_id], ["llama", "default", 1, 2]);
  assert.deepEqual(keys.token_type.slice(0, 4), [2, 3, 3, 6]);
  assert.deepEqual(keys.tokens.slice(263), ["▁a", "▁ab", "<y>", "  ", "<|x|>", "[PAD268]"]);
  assert.deepEqual(keys.token_type.slice(263), [1, 1, 4, 4, 3, 5]);
  assert.deepEqual(keys.scores.slice(263), [-14, -15, -1000, -1000, -1000, -10000]);
  assert.equal((await marked(files, { rows: 269, architecture: "phi3" })).token_type[267], 4);
});

test("without tokenizer.model, a token's score is minus the rank of its first merge", async () => {
  const { scores, token_type } = await marked({ [JSON_FILE]: markJson() });
  assert.deepEqual(scores.slice(262), [-4, -1, -2]);
  assert.deepEqual(token_type.slice(2, 4), [3, 6]);
  const both = await marked({ [JSON_FILE]: markJson(), [MODEL]: sentencePiece() });
  assert.deepEqual([both.scores.slice(262), both.notes], [[-13, -14, -15], ""]);
});

test("a tokenizer.json with new tokens is followed, and not the files that it left behind", async () => {
  const json = markJson();
  json.added_tokens.push(added(265, "<new>"), added(266, "<old>"));
  const files = { [JSON_FILE]: json, [MODEL]: sentencePiece(), "added_tokens.json": { "<old>": 265 } };
  const keys = await marked(files, { rows: 267 });
  assert.deepEqual(keys.tokens.slice(265), ["<new>", "<old>"]);
  assert.deepEqual(keys.scores.slice(262, 265), [-4, -1, -2]);
  assert.match(keys.notes, /added_tokens.json gives "<old>" the id 265.*\ntokenizer.model differs/);

  const extended = markJson();
  extended.model.vocab.ba = 265;
  extended.model.merges.push("b a");
  const { tokens, scores } = await marked({ [JSON_FILE]: extended, [MODEL]: sentencePiece() }, { rows: 266 });
  assert.deepEqual([tokens[265], scores[265]], ["ba", -5]);
});

test("the space before a text is that of the normalizer, of Metaspace, or of the settings", async () => {
  const prefixOf = async (files, options) => (await marked(files, options)).add_space_prefix;
  assert.equal(await prefixOf({ [JSON_FILE]: markJson() }), undefined);
  assert.equal(await prefixOf({ [JSON_FILE]: markJson({ normalizer: MARK_SPACES }) }), false);
  assert.equal(await prefixOf({ [JSON_FILE]: markJson(metaspace({ prepend_scheme: "never" })) }), false);
  const first = await marked({ [JSON_FILE]: markJson(metaspace({ prepend_scheme: "first" })) });
  assert.deepEqual([first.add_space_prefix, first["metaspace.prepend_scheme"]], [undefined, "first"]);
  assert.match(first.notes, /space after each special token/);
  assert.equal(await prefixOf({ [MODEL]: sentencePiece(BPE_TRAINER + proto.bytes(3, proto.number(3, 0))) }), false);
  assert.equal(await prefixOf({ [MODEL]: sentencePiece() }, { architecture: "gemma3" }), false);
  const stated = { [MODEL]: sentencePiece(), [CONFIG]: { ...NAMES, add_prefix_space: true } };
  assert.equal(await prefixOf(stated, { architecture: "llama" }), true);
});

test("a tokenizer of SentencePiece's kind that llama.cpp would run otherwise is refused", async () => {
  const { vocab, merges } = markJson().model;
  const spanning = { vocab: { ...vocab, "▁▁": 265 }, merges: [...merges, "▁ ▁"] };
  const { "<0xE9>": id, ...others } = vocab;
  for (
    const [files, message] of [
      [{ [MODEL]: sentencePiece(proto.bytes(2, proto.number(3, 1))) }, /Unigram/],
      [{ [MODEL]: sentencePiece(BPE_TRAINER + proto.bytes(3, proto.bytes(2, "map"))) }, /normalizes/],
      [{ [MODEL]: sentencePiece(piece("ab", 0) + BPE_TRAINER) }, /"ab" at the ids 262 and 265/],
      [{ [JSON_FILE]: markJson({}, { byte_fallback: false }) }, /byte_fallback/],
      [{ [JSON_FILE]: markJson({}, { vocab: { ...others, c: id } }) }, /lacks <0xE9>/],
      [{ [JSON_FILE]: markJson({}, { vocab: { ...vocab, bab: 265 } }) }, /no merge.*"bab"/],
      [{ [JSON_FILE]: markJson(metaspace({ split: true }), spanning) }, /join across one to make "▁▁"/],
      [{ [JSON_FILE]: markJson({ normalizer: { type: "Lowercase" } }) }, /Lowercase/],
      [{ "vocab.json": {} }, /neither tokenizer.json nor tokenizer.model/],
    ]
  ) await assert.rejects(marked(files, { rows: 266 }), refusal(message));
});

test("a token with no row is refused, unless the model never sees it", async () => {
  const withToken = (text, config = {}) => ({
    [JSON_FILE]: byteLevelJson({ added_tokens: [added(5, "<eos>"), added(6, text)] }),
    [CONFIG]: config,
  });
  await assert.rejects(keysOf(withToken("<new>")), refusal(/"<new>" beyond the 6 rows/));
  await assert.rejects(marked({ [MODEL]: sentencePiece() }, { rows: 264 }), refusal(/"▁ab" beyond the 264 rows/));
  await assert.rejects(marked({ [JSON_FILE]: markJson() }, { rows: 100 }), refusal(/beyond the 100 rows/));
  const padded = await keysOf(withToken("[PAD]", { pad_token: "[PAD]" }));
  assert.deepEqual([padded.tokens.length, padded.padding_token_id], [6, undefined]);
  assert.match(padded.notes, /Left out the token "\[PAD\]"/);
  assert.equal((await keysOf(withToken("<image_soft_token>"), { architecture: "gemma3" })).tokens.length, 6);
});

test("llama.cpp adds to a text the tokens that the post-processor adds", async () => {
  const framed = await marked({
    [JSON_FILE]: markJson({ post_processor: template("<unk>", "$", "</s>") }),
    [CONFIG]: { ...NAMES, add_bos_token: false },
  });
  assert.deepEqual([framed.add_bos_token, framed.bos_token_id, framed.add_eos_token], [true, 0, true]);
  assert.equal((await marked({ [JSON_FILE]: markJson({ post_processor: template("$") }) })).add_bos_token, false);
  assert.equal((await byteLevel()).add_bos_token, undefined);
  const unnamed = { [JSON_FILE]: byteLevelJson(), [CONFIG]: { add_bos_token: true } };
  await assert.rejects(keysOf(unnamed), refusal(/bos_token/));
});

test("each token that ends a text gets a key, unless llama.cpp stops at it anyway", async () => {
  const added_tokens = ["<e>", "<|im_end|>", "<x>", "<y>", "<z>"].map((text, i) => added(5 + i, text));
  const endsOf = async (stated, config = { eos_token: "<e>" }) => {
    const files = {
      [JSON_FILE]: byteLevelJson({ added_tokens }),
      [CONFIG]: config,
      "generation_config.json": { eos_token_id: stated },
    };
    const keys = await keysOf(files, { rows: 10 });
    return { ids: [keys.eos_token_id, keys.eot_token_id, keys.eom_token_id], notes: keys.notes };
  };
  assert.deepEqual(await endsOf([5, 6]), { ids: [5, undefined, undefined], notes: "" });
  assert.deepEqual(await endsOf([6, 7, 0]), { ids: [5, 7, 0], notes: "" });
  assert.deepEqual(await endsOf([8, 7], {}), { ids: [8, 7, undefined], notes: "" });
  assert.match((await endsOf([7, 8, 9])).notes, /will not stop at "<z>"/);
  const ordinary = await endsOf(2);
  assert.deepEqual(ordinary.ids, [5, undefined, undefined]);
  assert.match(ordinary.notes, /"Ġa", which is ordinary text/);

  const chat = (chat_template) => endsOf(5, { eos_token: "<e>", chat_template });
  assert.deepEqual((await chat("{{ '<y>' + message['content'] | trim + '<x>\\n' }}")).ids, [5, 7, undefined]);
  assert.deepEqual((await chat("<y>{{ message.content }}\n<x>")).ids, [5, 7, undefined]);
  assert.deepEqual((await chat("{{ user.content }}<x>{{ bot.content + eos_token }}")).ids, [5, undefined, undefined]);
  const unclear = await chat("{{ user.content }}<x>{{ bot.content }}<y>");
  assert.deepEqual(unclear.ids, [5, undefined, undefined]);
  assert.match(unclear.notes, /will not stop at "<x>", "<y>"/);
  await assert.rejects(byteLevel({ added_tokens: [] }), refusal(/no token that ends a text/));
});

test("chat templates come from their own files before tokenizer_config.json", async () => {
  const templatesOf = async (files) => {
    const keys = await keysOf({ [JSON_FILE]: byteLevelJson(), ...files });
    return Object.fromEntries(Object.entries(keys).filter(([key]) => key.startsWith("chat_")));
  };
  const several = { chat_template: "a\nb", "chat_template.tool_use": "t", chat_templates: ["tool_use"] };
  const chat_template = [{ name: "default", template: "a\nb" }, { name: "tool-use", template: "t" }];
  assert.deepEqual(await templatesOf({ [CONFIG]: { chat_template } }), several);
  const old = { [CONFIG]: { chat_template: "old" } };
  const own = { "chat_template.jinja": "a\r\nb", "additional_chat_templates/tool_use.jinja": "t" };
  assert.deepEqual(await templatesOf({ ...old, ...own }), several);
  assert.deepEqual(await templatesOf({ ...old, "chat_template.json": { chat_template: "p" } }), { chat_template: "p" });
});

test("the model's name makes llama.cpp drop white space after added tokens only if the tokenizer does", async () => {
  const named = (name, rstrip) => {
    const decoder = { 265: { content: "<|endoftext|>" }, 266: { content: "<|end|>", rstrip } };
    const files = { [MODEL]: sentencePiece(), [CONFIG]: { ...NAMES, added_tokens_decoder: decoder } };
    return marked(files, { rows: 267, name });
  };
  assert.equal((await named("tuned", true)).name, "tuned (Phi-3)");
  assert.equal((await named("my-phi3", true)).name, "my-phi3");
  assert.equal((await named("my-phi3", false)).name, "my-phi 3");
  assert.equal((await named("tuned", true)).notes, "");
  // llama.cpp fails on a file of that name which lacks Phi-3's tokens.
  const json = byteLevelJson({ added_tokens: [added(5, "<eos>", { rstrip: true })] });
  const other = await keysOf({ [JSON_FILE]: json }, { name: "Dolphi3" });
  assert.equal(other.name, "Dolphi 3");
  assert.match(other.notes, /white space beside "<eos>"/);
});

test("a damaged file is named, with what is wrong", async () => {
  const good = JSON.stringify(byteLevelJson());
  for (
    const [files, message] of [
      [{ [JSON_FILE]: good.slice(0, -20) }, /tokenizer.json is damaged: it is cut off or malformed at byte \d+/],
      [{ [JSON_FILE]: "version https://git-lfs" }, /tokenizer.json is damaged: .* at byte 0, at "version/],
      [{ [JSON_FILE]: Buffer.from(good.replaceAll("Ġ", "\xff"), "latin1") }, /not UTF-8/],
      [{ [JSON_FILE]: byteLevelJson({}, { vocab: { a: 0, b: 0 } }) }, /two tokens have the id 0/],
      [{ [JSON_FILE]: byteLevelJson({}, { vocab: { a: -1 } }) }, /at "-1/],
      [{ [JSON_FILE]: byteLevelJson({ added_tokens: [{ content: "x" }] }) }, /lacks its id/],
      [{ [JSON_FILE]: markJson({}, { merges: ["b b"] }) }, /the merge "b b" makes no token/],
      [{ [JSON_FILE]: good, [CONFIG]: "{" }, /tokenizer_config.json is damaged/],
      [{ [JSON_FILE]: good, [CONFIG]: { chat_template: 3 } }, /chat template is not a text/],
      [{ [MODEL]: sentencePiece().slice(0, 1000) }, /tokenizer.model is not a SentencePiece model: it is cut off/],
      [{ [MODEL]: sentencePiece("") }, /cut off after a piece/],
      [{ [MODEL]: piece("a", NaN) }, /not a number/],
      [{ [MODEL]: "IQ== 0\nIg== 1\n" }, /not a SentencePiece model/],
    ]
  ) await assert.rejects(marked(files), { code: "corrupt-checkpoint", message });
});
