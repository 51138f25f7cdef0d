// What llama.cpp knows of tokenizers: the ways to split text that it has a name for, and the tokens that it stops at.

/** How the tokenizer of one of GGUF's architectures is written. */
export interface TokenizerHabits {
  /** Whether a SentencePiece model puts a space before a text, whatever the model's own file says. */
  readonly hasSpacePrefix?: boolean;
  /** Whether the `add_prefix_space` of tokenizer_config.json is written even where llama.cpp assumes the same. */
  readonly repeatsSpacePrefix?: boolean;
  /** A size of the vocabulary at which `add_bos_token` is written even where llama.cpp assumes the same. */
  readonly repeatsBosAtSize?: number;
  /** Whether a token that was added to a SentencePiece model is a control token only if it is marked as special. */
  readonly needsSpecialMark?: boolean;
  /** Tokens that the language model never sees, and that may lack a row in the embeddings. */
  readonly spareTokens?: readonly string[];
  /** Tokens that end a text although no configuration lists them. */
  readonly endTokens?: readonly string[];
}

/** By GGUF's name for the architecture. One with no entry has none of these habits. */
export const TOKENIZER_HABITS: ReadonlyMap<string, TokenizerHabits> = new Map([
  ["llama", { repeatsSpacePrefix: true, repeatsBosAtSize: 49152, endTokens: ["▁<EOT>"] }],
  ["gemma3", { hasSpacePrefix: false, spareTokens: ["<image_soft_token>"] }],
  ["phi3", { needsSpecialMark: true }],
]);

/** A way to split text into words before byte-level BPE. */
export interface PreTokenizer {
  /** The value of `tokenizer.ggml.pre`. */
  readonly name: string;
  /** Regular expressions. Each in turn cuts the pieces so far at both ends of every match. */
  readonly patterns: readonly string[];
  /** Whether a word that is a token is taken whole. Absent, the tokenizers with these patterns say either. */
  readonly ignoresMerges?: boolean;
  /** Whether llama.cpp starts a text with the BOS token unless a key says otherwise. */
  readonly addsBos?: boolean;
  /** Whether the patterns match every character, so that to drop what they do not match is to drop nothing. */
  readonly matchesAll?: boolean;
}

const { raw } = String;
/** What the `ByteLevel` step splits by, with `use_regex`. */
export const BYTE_LEVEL_PATTERN: string =
  raw`'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+`;
const CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
const LEAD = raw`[^\r\n\p{L}\p{N}]?`;
const UPPER = raw`[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]`;
const LOWER = raw`[\p{Ll}\p{Lm}\p{Lo}\p{M}]`;
const SPACES = raw`\s*[\r\n]+|\s+(?!\S)|\s+`;
const HAN_AND_HANGUL = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+";

function byWords(digits: string): string {
  return raw`${CONTRACTION}|${LEAD}\p{L}+|${digits}| ?[^\s\p{L}\p{N}]+[\r\n]*|${SPACES}`;
}

function byCase(suffix: string, digits: string): string {
  const words = `${LEAD}${UPPER}*${LOWER}+${suffix}|${LEAD}${UPPER}+${LOWER}*${suffix}`;
  return raw`${words}|${digits}| ?[^\s\p{L}\p{N}]+[\r\n/]*|${SPACES}`;
}

/** Where llama.cpp has several names for one definition, they split alike, and the commonest is given. */
export const PRE_TOKENIZERS: readonly PreTokenizer[] = [
  { name: "llama-bpe", patterns: [byWords(raw`\p{N}{1,3}`)], ignoresMerges: true, addsBos: true, matchesAll: true },
  { name: "dbrx", patterns: [byWords(raw`\p{N}{1,3}`)], ignoresMerges: false, matchesAll: true },
  { name: "qwen2", patterns: [byWords(raw`\p{N}`)], ignoresMerges: false, matchesAll: true },
  {
    name: "qwen35",
    patterns: [raw`${CONTRACTION}|${LEAD}[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|${SPACES}`],
    ignoresMerges: false,
  },
  { name: "tekken", patterns: [byCase("", raw`\p{N}`)], ignoresMerges: true, addsBos: true, matchesAll: true },
  { name: "gpt-4o", patterns: [byCase(`${CONTRACTION}?`, raw`\p{N}{1,3}`)], matchesAll: true },
  { name: "gpt-2", patterns: [BYTE_LEVEL_PATTERN], ignoresMerges: false },
  { name: "smollm", patterns: [raw`\p{N}`, BYTE_LEVEL_PATTERN], ignoresMerges: false },
  {
    name: "deepseek-coder",
    patterns: [raw`[\r\n]`, raw`\s?\p{L}+`, raw`\s?\p{P}+`, HAN_AND_HANGUL, raw`\p{N}`],
    ignoresMerges: false,
  },
  {
    name: "deepseek-v3",
    patterns: [
      raw`\p{N}{1,3}`,
      "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
      "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|" +
      raw`[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|${SPACES}`,
    ],
    ignoresMerges: false,
  },
];

/** Added tokens that are control tokens, although some tokenizers do not mark them as special. */
export const CONTROL_TOKEN: RegExp = /^(?:<pad>|<mask>|<2mass>|\[@BOS@\]|<\|.*\|>|<｜.*｜>|<unused.*>)$/s;

/** llama.cpp stops at a token with one of these texts, whatever the keys say. */
export const KNOWN_END_TOKENS: readonly string[] = [
  "<|eot_id|>",
  "<|eom_id|>",
  "<|im_end|>",
  "<|end|>",
  "<|return|>",
  "<|call|>",
  "<end_of_turn>",
  "<|endoftext|>",
  "<|end_of_text|>",
  "</s>",
  "<eos>",
  "<EOT>",
  "<｜end▁of▁sentence｜>",
];

/** GGUF has no key for tokens that take the white space after them. llama.cpp goes by `general.name` instead. */
export const STRIPPING_BY_NAME = {
  /** With this in the name, each added token takes it. The groups are what remains of a name that must not match. */
  pattern: /(phi)-?(3)/gi as RegExp,
  name: "Phi-3",
  /** These take none. */
  exceptions: ["<unk>", "<s>", "<|endoftext|>"] as readonly string[],
  /** Under such a name, a file does not load without this token and the exceptions. */
  required: "</s>",
};
