// Small tokenizers, in the files that transformers and SentencePiece write.
import * as proto from "./onnx.ts";

export const BYTE_TOKENS = Array.from(
  { length: 256 },
  (_, i) => `<0x${i.toString(16).toUpperCase().padStart(2, "0")}>`,
);
const BYTE_LEVEL = { type: "ByteLevel", add_prefix_space: false, use_regex: true };
export const MARK_SPACES = { type: "Replace", pattern: { String: " " }, content: "▁" };

export const added = (id, content, more = {}) => ({ id, content, special: true, ...more });
const numbered = (tokens) => Object.fromEntries(tokens.map((token, id) => [token, id]));

/** A `post_processor` that puts tokens around a text, which is given as `$`. */
export function template(...items) {
  const single = items.map((id) => id === "$" ? { Sequence: { id: "A" } } : { SpecialToken: { id } });
  return { type: "TemplateProcessing", single };
}

/** A tokenizer.json like GPT-2's, with six tokens. */
export function byteLevelJson(members = {}, model = {}) {
  return {
    added_tokens: [added(5, "<|endoftext|>")],
    normalizer: null,
    pre_tokenizer: BYTE_LEVEL,
    ...members,
    model: { type: "BPE", vocab: numbered(["a", "Ġ", "Ġa", '"', "\\"]), merges: [["Ġ", "a"]], ...model },
  };
}

/** The ids of these start at 259, after three reserved tokens and the bytes. */
export const PIECES = ["▁", "a", "b", "ab", "▁a", "▁ab"];

/** A tokenizer.json like Llama 2's, whose merges are in another order than its tokens. */
export function markJson(members = {}, model = {}) {
  return {
    added_tokens: [added(0, "<unk>"), added(1, "<s>"), added(2, "</s>")],
    normalizer: { type: "Sequence", normalizers: [{ type: "Prepend", prepend: "▁" }, MARK_SPACES] },
    pre_tokenizer: null,
    post_processor: template("<s>", "$"),
    ...members,
    model: {
      type: "BPE",
      byte_fallback: true,
      vocab: numbered(["<unk>", "<s>", "</s>", ...BYTE_TOKENS, ...PIECES]),
      merges: ["▁ a", "▁a b", "▁ ab", "a b"],
      ...model,
    },
  };
}

/** One piece of a tokenizer.model, with one character for each byte. */
export function piece(text, score, type) {
  const utf8 = String.fromCharCode(...new TextEncoder().encode(text));
  return proto.bytes(1, proto.bytes(1, utf8), `\x15${proto.floats(score)}`, type ? proto.number(3, type) : "");
}

export const BPE_TRAINER = proto.bytes(2, proto.number(3, 2));

/** The tokenizer.model for `markJson`, with one character for each byte. `rest` follows the pieces. */
export function sentencePiece(rest = BPE_TRAINER) {
  return [
    piece("<unk>", 0, 2),
    piece("<s>", 0, 3),
    piece("</s>", 0, 3),
    ...BYTE_TOKENS.map((text) => piece(text, 0, 6)),
    ...PIECES.map((text, i) => piece(text, -10 - i, i % 2)),
    rest,
  ].join("");
}
