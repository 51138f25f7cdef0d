// Added tokens that take the white space beside them, which llama.cpp knows of only by the model's name.
import { STRIPPING_BY_NAME } from "../../../architectures/gguf/tokenizers.ts";
import { quoteSome } from "../../../format/text.ts";
import type { AddedToken } from "./added_tokens.ts";
import type { Vocabulary } from "./vocabulary.ts";

/** `name`, changed where llama.cpp would otherwise keep or drop other white space than the tokenizer does. */
export function nameForStripping(
  name: string | undefined,
  { vocabulary, added }: { vocabulary: Vocabulary; added: readonly AddedToken[] },
  notes: string[],
): string | undefined {
  const { pattern, exceptions, required } = STRIPPING_BY_NAME;
  const affected = added.filter(({ text }) => !exceptions.includes(text));
  const canStrip = [required, ...exceptions].every((text) => vocabulary.idOf(text) !== undefined);
  // A fine-tune adds a few tokens that keep their white space to the many that take it.
  const strips = canStrip && 2 * affected.filter(({ stripsRight }) => stripsRight).length > affected.length;
  const odd = added.filter(({ text, stripsLeft, stripsRight }) =>
    stripsLeft || stripsRight !== (strips && !exceptions.includes(text))
  );
  if (odd.length > 0) {
    const texts = quoteSome(odd.map(({ text }) => text), 3);
    notes.push(`llama.cpp does not follow lstrip and rstrip, so it treats white space beside ${texts} otherwise.`);
  }
  const plain = name?.replace(pattern, "$1 $2");
  if (!strips) return plain;
  if (plain !== name) return name;
  return name ? `${name} (${STRIPPING_BY_NAME.name})` : STRIPPING_BY_NAME.name;
}
