// The merges of tokenizer.json, in the two forms that llama.cpp takes: as a list, or as a score for each token.
import { quote, quoteSome } from "../../../format/text.ts";
import { ValueBuilder } from "../../../formats/gguf/value_writer.ts";
import { type MarkPipeline, SPACE_MARK } from "./pipeline.ts";
import { damaged, refused } from "./source.ts";
import type { StringList } from "./string_list.ts";
import { SPACE, TOKENIZER_JSON, type TokenizerJson } from "./tokenizer_json.ts";
import { TOKEN_TYPE, type Vocabulary } from "./vocabulary.ts";

/** Below the score of any merge. */
const UNMERGED_SCORE = -1e9;
const ONE_CHARACTER = /^\P{Cs}$/u;
/** Bounds the time for one token. SentencePiece makes pieces of 16 characters at most, by default. */
const LONGEST_PART = 256;

/** The value of `tokenizer.ggml.merges`. */
export function encodeMerges(merges: StringList): Uint8Array {
  const builder = new ValueBuilder("string", { expectedBytes: 8 * merges.length + merges.byteLength });
  for (let rank = 0; rank < merges.length; rank++) {
    builder.addUtf8(merges.bytes, merges.startOf(rank), merges.endOf(rank));
  }
  return builder.finish();
}

/**
 * Sets the scores of a tokenizer of SentencePiece's kind. Of all neighbours that would make a token, llama.cpp joins
 * those whose token has the highest score, so a token's score is minus the rank of the first merge that makes it.
 */
export function scoreByMerges({ vocabulary, merges }: TokenizerJson, { splitsAtSpaces }: MarkPipeline): void {
  const { bytes } = merges;
  const joined = new Uint8Array(merges.byteLength);
  vocabulary.scores.fill(UNMERGED_SCORE);
  for (let rank = merges.length - 1; rank >= 0; rank--) {
    const end = merges.endOf(rank);
    let length = 0;
    for (let i = merges.startOf(rank); i < end; i++) if (bytes[i] !== SPACE) joined[length++] = bytes[i];
    // A part with a space in it never occurs, since spaces become marks.
    if (length < end - merges.startOf(rank) - 1) continue;
    const id = vocabulary.find(joined, 0, length);
    if (id === undefined && vocabulary.surplus.size > 0) continue;
    if (id === undefined) throw damaged(TOKENIZER_JSON, `the merge ${quote(merges.textOf(rank))} makes no token`);
    if (splitsAtSpaces && vocabulary.textOf(id)!.includes(SPACE_MARK, 1)) {
      const token = quote(vocabulary.textOf(id)!);
      throw refused(`its tokenizer cuts text at each space, but llama.cpp would join across one to make ${token}`);
    }
    vocabulary.scores[id] = -rank - 1;
  }
}

/** Throws a `Fault` if llama.cpp would join two tokens into one that no merge makes. Call it after `scoreByMerges`. */
export function checkUnmerged(vocabulary: Vocabulary): void {
  const isMade = (part: string) => {
    if (ONE_CHARACTER.test(part)) return true;
    const id = vocabulary.idOf(part);
    return id !== undefined && vocabulary.scores[id] !== UNMERGED_SCORE;
  };
  const hasParts = (text: string) => {
    for (let cut = 1; cut < Math.min(text.length, LONGEST_PART); cut++) {
      if (isMade(text.slice(0, cut)) && isMade(text.slice(cut))) return true;
    }
    return false;
  };
  const stray: string[] = [];
  for (let id = 0; id < vocabulary.size; id++) {
    if (vocabulary.scores[id] !== UNMERGED_SCORE || vocabulary.types[id] !== TOKEN_TYPE.normal) continue;
    const text = vocabulary.textOf(id)!;
    if (!ONE_CHARACTER.test(text) && hasParts(text)) stray.push(text);
  }
  if (stray.length === 0) return;
  throw refused(`no merge of its tokenizer makes ${quoteSome(stray, 3)}, but llama.cpp would split text into them`);
}
