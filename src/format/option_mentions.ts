// The library's messages name options as `{ overwrite: true }`, or as `the option like` when no value is suggested.
// Such advice is a sentence of its own, so that a program can respell it for its users, or drop it.

/** An option that a message names. */
export interface OptionMention {
  /** As the library spells it, such as `groupSize`. */
  readonly name: string;
  /** The suggested value, if there is one. */
  readonly value?: unknown;
}

/** How the reader of a message sets an option, or `undefined` if they cannot. */
export type OptionSpelling = (mention: OptionMention) => string | undefined;

const QUOTED = String.raw`"(?:[^"\\]|\\.)*"`;
const SCALAR = String.raw`(?:${QUOTED}|true|false|null|-?\d[\d.e+-]*)`;
const VALUE = String.raw`${SCALAR}|\[(?:${SCALAR}(?:, ?${SCALAR})*)?\]`;

/** Quoted text comes from a file or a user. Matching it as one token hides whatever is inside it. */
const TOKENS = [
  QUOTED,
  String.raw`\{ (?<key>\w+): (?<json>${VALUE}) \}`,
  String.raw`\b[Tt]he option (?<bare>[a-z]\w*)`,
  String.raw`(?<end>[.?] +|\n)`,
].join("|");

interface Sentence {
  text: string;
  /** Whether its reader can set every option that it names. */
  isUsable: boolean;
}

function mentionOf({ key, json, bare }: Record<string, string | undefined>): OptionMention | undefined {
  if (bare !== undefined) return { name: bare };
  if (key === undefined) return undefined;
  try {
    return { name: key, value: JSON.parse(json!) };
  } catch {
    return undefined;
  }
}

function sentencesOf(text: string, spell: OptionSpelling): Sentence[] {
  const sentences: Sentence[] = [{ text: "", isUsable: true }];
  let done = 0;
  for (const { 0: token, index, groups } of text.matchAll(new RegExp(TOKENS, "g"))) {
    const sentence = sentences.at(-1)!;
    const mention = mentionOf(groups!);
    const spelled = mention ? spell(mention) : token;
    if (spelled === undefined) sentence.isUsable = false;
    sentence.text += text.slice(done, index) + (spelled ?? token);
    done = index + token.length;
    if (groups!.end) sentences.push({ text: "", isUsable: true });
  }
  sentences.at(-1)!.text += text.slice(done);
  return sentences;
}

function joinUsable(sentences: readonly Sentence[]): string {
  return sentences.filter(({ isUsable }) => isUsable).map(({ text }) => text).join("").trimEnd();
}

/**
 * An error's message with its options respelled, and without the advice that its reader cannot follow. The first
 * sentence says what failed, so it always stays.
 */
export function respellMessage(message: string, spell: OptionSpelling): string {
  const sentences = sentencesOf(message, spell);
  sentences[0].isUsable = true;
  return joinUsable(sentences);
}

/** Notes with their options respelled. A note that is only advice which its reader cannot follow is left out. */
export function respellNotes(notes: readonly string[], spell: OptionSpelling): string[] {
  return notes.map((note) => joinUsable(sentencesOf(note, spell))).filter((note) => note !== "");
}

/**
 * The message of an error, or the text of a note, without the sentences that advise setting an option. It is for a
 * page, whose user cannot set one. A note that is only such advice becomes empty.
 */
export function withoutOptionAdvice(message: Error | string): string {
  const spell: OptionSpelling = () => undefined;
  return typeof message === "string" ? joinUsable(sentencesOf(message, spell)) : respellMessage(message.message, spell);
}
