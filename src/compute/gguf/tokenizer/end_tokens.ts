// Makes llama.cpp stop at each token that ends a text or a turn.
import { KNOWN_END_TOKENS } from "../../../architectures/gguf/tokenizers.ts";
import { quoteSome } from "../../../format/text.ts";
import { isTokenId, itemsOf, refused } from "./source.ts";
import { TOKEN_TYPE, type Vocabulary } from "./vocabulary.ts";

/** What says where a text ends. */
export interface EndSources {
  /** The EOS token, if there is one. */
  readonly eos: number | undefined;
  /** The `eos_token_id` of each configuration: an id or a list. */
  readonly stated: readonly unknown[];
  /** Texts of tokens that end a text, where the vocabulary has them. */
  readonly named: readonly (string | undefined)[];
  readonly template: string | undefined;
}

/** The end of an expression for a message's content, up to the next text that a template writes. */
const AFTER_CONTENT = /\bcontent\b(?:[\s'"\])+~{}-]|\\n|\|\s*trim|\.strip\()+/g;

/**
 * The ids for GGUF's roles `eos`, `eot` and `eom`. The last two are given only to tokens that llama.cpp would not
 * stop at by itself. Throws a `Fault` if nothing ends a text.
 */
export function endIdsOf(vocabulary: Vocabulary, sources: EndSources, notes: string[]): Map<string, number> {
  const textsOf = (ids: number[]) => quoteSome(ids.map((id) => vocabulary.textOf(id)!));
  const idsOf = (values: readonly unknown[]) =>
    values.filter((id): id is number => isTokenId(id) && id < vocabulary.size);
  const known = idsOf(KNOWN_END_TOKENS.map((text) => vocabulary.idOf(text)));
  const lone = idsOf(sources.stated);
  const listed = idsOf([...sources.stated.flatMap(itemsOf), ...sources.named.map((text) => vocabulary.idOf(text))]);
  const eos = sources.eos ?? listed.at(0) ?? lone.at(0) ?? known.at(0);
  if (eos === undefined) {
    throw refused("its tokenizer has no token that ends a text. Set eos_token in tokenizer_config.json");
  }
  const stops = new Set([eos, ...known]);

  // A lone id of an ordinary token is the default of a configuration's class, which was never set for this tokenizer.
  const ordinary = [...new Set(lone)].filter((id) =>
    !isAdded(vocabulary, id) && !stops.has(id) && !listed.includes(id)
  );
  if (ordinary.length > 0) {
    notes.push(`eos_token_id names ${textsOf(ordinary)}, which is ordinary text. llama.cpp will not stop there.`);
  }
  const wanted = [...lone.filter((id) => !ordinary.includes(id)), ...listed];
  const turnEnds = turnEndsOf(vocabulary, sources.template ?? "", [...stops, ...wanted]);
  if (turnEnds.length === 1) wanted.unshift(turnEnds[0]);

  const [eot, eom, ...rest] = new Set(wanted).difference(stops);
  if (turnEnds.length > 1) rest.push(...turnEnds);
  if (rest.length > 0) {
    notes.push(`llama.cpp will not stop at ${textsOf(rest)}, which may end a turn. Give it those as stop strings.`);
  }
  return new Map(Object.entries({ eos, eot, eom }).filter(([, id]) => id !== undefined));
}

function isAdded({ types }: Vocabulary, id: number): boolean {
  return types[id] === TOKEN_TYPE.control || types[id] === TOKEN_TYPE.userDefined;
}

/** The added tokens that `template` writes right after a message, unless it writes one of `stops` anywhere. */
function turnEndsOf(vocabulary: Vocabulary, template: string, stops: readonly number[]): number[] {
  if (/\beos_token\b/.test(template) || stops.some((id) => template.includes(vocabulary.textOf(id)!))) return [];
  const places = Array.from(template.matchAll(AFTER_CONTENT), (match) => match.index + match[0].length);
  if (places.length === 0) return [];
  return Array.from(vocabulary.types.keys())
    .filter((id) => isAdded(vocabulary, id))
    .filter((id) => places.some((place) => template.startsWith(vocabulary.textOf(id)!, place)));
}
