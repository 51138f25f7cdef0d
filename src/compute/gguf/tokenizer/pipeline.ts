// Recognizes what tokenizer.json does to a text before BPE, by its definition.
import { BYTE_LEVEL_PATTERN, PRE_TOKENIZERS, type PreTokenizer } from "../../../architectures/gguf/tokenizers.ts";
import type { Fault } from "../../../format/errors.ts";
import { escapeText } from "../../../format/text.ts";
import { itemsOf, refused, type Settings, settingsOf } from "./source.ts";
import type { TokenizerJson } from "./tokenizer_json.ts";

/** SentencePiece's stand-in for a space. */
export const SPACE_MARK = "▁";

/** The steps of a tokenizer that works on characters, with a mark for each space, as SentencePiece does. */
export interface MarkPipeline {
  readonly hasSpacePrefix: boolean;
  /** The `prepend_scheme` of a `Metaspace` step. */
  readonly scheme?: string;
  /** Whether the text is cut before each space, so that no token spans one. */
  readonly splitsAtSpaces: boolean;
}

/** The steps of a member such as `normalizer`, with sequences flattened. */
export function stepsOf(value: unknown): Settings[] {
  if (value === null || value === undefined) return [];
  const step = settingsOf(value);
  if (step.get("type") !== "Sequence") return [step];
  return itemsOf(step.get("normalizers") ?? step.get("pretokenizers") ?? step.get("processors")).flatMap(stepsOf);
}

/** Whether the tokens are made of bytes, as GPT-2's are. */
export function isByteLevel({ members }: TokenizerJson): boolean {
  return stepsOf(members.get("pre_tokenizer")).some((step) => step.get("type") === "ByteLevel");
}

/** llama.cpp's name for the steps of a byte-level tokenizer, and whether those start with NFC. Throws a `Fault`. */
export function preTokenizerOf(json: TokenizerJson): PreTokenizer & { readonly isNfc: boolean } {
  checkModel(json);
  const normalizers = stepsOf(json.members.get("normalizer"));
  if (normalizers.some((step) => step.get("type") !== "NFC")) throw unknown(json, "normalizer");
  const steps = stepsOf(json.members.get("pre_tokenizer"));
  // A step after `ByteLevel` would see stand-ins for bytes, and not the text.
  if (steps.findIndex((step) => step.get("type") === "ByteLevel") < steps.length - 1) {
    throw unknown(json, "pre_tokenizer");
  }
  const patterns = JSON.stringify(steps.flatMap(patternsOf));
  const dropsRest = steps.some((step) => step.get("behavior") === "Removed");
  const alike = PRE_TOKENIZERS.filter((row) => JSON.stringify(row.patterns) === patterns)
    .filter((row) => row.matchesAll || !dropsRest);
  if (alike.length === 0) throw unknown(json, "pre_tokenizer");
  const ignoresMerges = json.model.get("ignore_merges") === true;
  const row = alike.find((row) => row.ignoresMerges !== !ignoresMerges);
  if (row) return { ...row, isNfc: normalizers.length > 0 };
  throw refused(
    `its tokenizer splits as llama.cpp's "${alike[0].name}" does, but with ignore_merges ${ignoresMerges}, ` +
      "for which llama.cpp has no name",
  );
}

/** The regular expressions that a step splits by. `undefined` stands for anything else that it does. */
function patternsOf(step: Settings): (string | undefined)[] {
  const type = step.get("type");
  if (type === "Digits") return [step.get("individual_digits") ? "\\p{N}" : "\\p{N}+"];
  if (type === "ByteLevel" && step.get("add_prefix_space") === false) {
    return step.get("use_regex") === false ? [] : [BYTE_LEVEL_PATTERN];
  }
  const pattern = settingsOf(step.get("pattern")).get("Regex");
  const behavior = step.get("behavior");
  const keepsMatches = behavior === "Isolated" || (behavior === "Removed" && step.get("invert") === true);
  if (type !== "Split" || typeof pattern !== "string" || !keepsMatches) return [undefined];
  return [pattern.replaceAll("\r", "\\r").replaceAll("\n", "\\n")];
}

/** The steps of a tokenizer that is not byte-level. Throws a `Fault` unless they are SentencePiece's. */
export function markPipelineOf(json: TokenizerJson): MarkPipeline {
  checkModel(json);
  let marksSpaces = false;
  let pipeline: MarkPipeline = { hasSpacePrefix: false, splitsAtSpaces: false };
  for (const step of stepsOf(json.members.get("normalizer"))) {
    const type = step.get("type");
    if (type === "Replace" && isAtSpaces(step) && step.get("content") === SPACE_MARK) marksSpaces = true;
    else if (type === "Prepend" && step.get("prepend") === SPACE_MARK) pipeline = { ...pipeline, hasSpacePrefix: true };
    else throw unknown(json, "normalizer");
  }
  for (const step of stepsOf(json.members.get("pre_tokenizer"))) {
    const type = step.get("type");
    // Once every space is a mark, there is none to split at.
    if (type === "Split" && isAtSpaces(step) && marksSpaces && !step.get("invert")) continue;
    if (type !== "Metaspace" || step.get("replacement") !== SPACE_MARK) throw unknown(json, "pre_tokenizer");
    const scheme = ["always", "first", "never"].find((name) => name === step.get("prepend_scheme"));
    const prepends = scheme !== "never" && step.get("add_prefix_space") !== false;
    const hasSpacePrefix = pipeline.hasSpacePrefix || prepends;
    pipeline = { hasSpacePrefix, scheme, splitsAtSpaces: step.get("split") !== false };
    marksSpaces = true;
  }
  if (!marksSpaces) throw unknown(json, "pre_tokenizer");
  for (const [key, wanted] of [["byte_fallback", true], ["ignore_merges", false]] as const) {
    if ((json.model.get(key) ?? false) === wanted) continue;
    throw refused(`its tokenizer is of SentencePiece's kind, which llama.cpp runs only with ${key} ${wanted}`);
  }
  return pipeline;
}

function isAtSpaces(step: Settings): boolean {
  return settingsOf(step.get("pattern")).get("String") === " ";
}

function checkModel({ model }: TokenizerJson): void {
  const key = ["continuing_subword_prefix", "end_of_word_suffix"].find((key) => model.get(key));
  if (key) throw refused(`its tokenizer has a ${key}, which llama.cpp does not apply`);
}

/** The fault for a member of tokenizer.json whose effect llama.cpp is not known to have. */
export function unknown({ members }: TokenizerJson, key: string): Fault {
  const definition = escapeText(JSON.stringify(members.get(key) ?? null).slice(0, 1000));
  return refused(`llama.cpp is not known to split text as the ${key} of its tokenizer.json does: ${definition}`);
}
