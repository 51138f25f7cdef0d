// The tokens that have a role, such as to begin a text, and whether a text gets them without being asked.
import { quote } from "../../../format/text.ts";
import { stepsOf, unknown } from "./pipeline.ts";
import { isTokenId, itemsOf, refused, type Settings, settingsOf } from "./source.ts";
import type { TokenizerJson } from "./tokenizer_json.ts";
import { TOKEN_TYPE, type Vocabulary } from "./vocabulary.ts";

/** transformers' name for each role, and GGUF's, with GGUF's spelling. */
export const ROLES: ReadonlyMap<string, string> = new Map([
  ["bos", "bos"],
  ["eos", "eos"],
  ["unk", "unknown"],
  ["sep", "seperator"],
  ["pad", "padding"],
  ["mask", "mask"],
]);

/** What is put around a text. */
export interface Framing {
  /** The tokens before and after it. */
  readonly bos?: string;
  readonly eos?: string;
  /** By role, whether the token is added, where a file says so. */
  readonly adds: ReadonlyMap<string, boolean>;
}

/** A token is given as its text, or as an object that has the text. */
function tokenTextOf(value: unknown): string | undefined {
  const text = typeof value === "string" ? value : settingsOf(value).get("content");
  return typeof text === "string" ? text : undefined;
}

/** The token that the tokenizer's settings name for a role. */
export function tokenFor(config: Settings, role: string): string | undefined {
  return tokenTextOf(config.get(`${role}_token`));
}

/** Makes a control token of each that the settings name, since transformers makes it special. */
export function markNamedTokens(vocabulary: Vocabulary, config: Settings): void {
  const lists = ["additional_special_tokens", "extra_special_tokens"].map((key) => settingsOf(config.get(key)));
  const texts = [
    ...ROLES.keys().map((role) => tokenFor(config, role)),
    ...lists.flatMap((list) => Array.from(list.values(), tokenTextOf)),
  ];
  for (const id of texts.map((text) => vocabulary.idOf(text))) {
    if (id === undefined) continue;
    const type = vocabulary.types[id];
    if (type === TOKEN_TYPE.normal || type === TOKEN_TYPE.userDefined) vocabulary.types[id] = TOKEN_TYPE.control;
  }
}

/** The post-processor of tokenizer.json decides, and `config` says what that leaves open. Throws a `Fault`. */
export function framingOf(json: TokenizerJson | undefined, config: Settings): Framing {
  const adds = new Map<string, boolean>();
  for (const role of ["bos", "eos", "sep"]) {
    const value = config.get(`add_${role}_token`);
    if (typeof value === "boolean") adds.set(role, value);
  }
  const steps = stepsOf(json?.members.get("post_processor"));
  const templates = steps.filter((step) => step.get("type") !== "ByteLevel");
  if (templates.length < steps.length) adds.set("bos", false).set("eos", false);
  if (!json || templates.length === 0) return { adds };

  const [template] = templates;
  const single = templateTokensOf(template, "single");
  const textAt = single.indexOf(undefined);
  const isPlain = single.length - textAt <= 2 && textAt <= 1 && single.lastIndexOf(undefined) === textAt;
  if (templates.length > 1 || textAt < 0 || !isPlain) throw unknown(json, "post_processor");
  const bos = single[textAt - 1];
  const eos = single[textAt + 1];
  if (bos !== undefined) adds.set("bos", true);
  if (eos !== undefined) adds.set("eos", true);

  const pair = templateTokensOf(template, "pair");
  const between = pair.slice(pair.indexOf(undefined) + 1, pair.lastIndexOf(undefined));
  const separators = [tokenFor(config, "sep"), tokenFor(config, "eos")];
  // The token that ends the first text is no separator.
  const candidates = between.slice(eos === undefined ? 0 : 1);
  if (between.length > 0) adds.set("sep", candidates.some((text) => separators.includes(text)));
  return { bos, eos, adds };
}

/** The tokens of a `TemplateProcessing`, with `undefined` in the place of each text. */
function templateTokensOf(step: Settings, key: string): (string | undefined)[] {
  return itemsOf(step.get(key)).flatMap((item) => {
    const name = settingsOf(settingsOf(item).get("SpecialToken")).get("id");
    if (typeof name !== "string") return [undefined];
    const tokens = settingsOf(settingsOf(step.get("special_tokens")).get(name)).get("tokens") ?? [name];
    return itemsOf(tokens).map(tokenTextOf);
  });
}

/** What `specialIdsOf` chooses from. */
export interface RoleSources {
  readonly framing: Framing;
  /** The tokenizer's settings. */
  readonly config: Settings;
  /** The model's config.json. */
  readonly model: Settings;
  /** Without a tokenizer.json, the model's ids come before the tokenizer's names. */
  readonly hasJson: boolean;
}

/** The id of the token for each role, by transformers' name for the role. Throws a `Fault`. */
export function specialIdsOf(vocabulary: Vocabulary, sources: RoleSources): Map<string, number> {
  const { framing, config, model, hasJson } = sources;
  const ids = new Map<string, number>();
  for (const role of ROLES.keys()) {
    const named = vocabulary.idOf(tokenFor(config, role));
    const numbered = model.get(`${role}_token_id`);
    const isFraming = role === "bos" || role === "eos";
    // A token that is added to each text must be the one that the tokenizer adds.
    const choices = [hasJson || framing.adds.get(role) ? named : undefined, numbered, isFraming ? named : undefined];
    const framed = isFraming ? framing[role] : undefined;
    const id = framed === undefined
      ? choices.find((id): id is number => isTokenId(id) && id < vocabulary.size)
      : vocabulary.idOf(framed);
    if (id !== undefined) ids.set(role, id);
    else if (framed !== undefined) throw refused(`its tokenizer adds ${quote(framed)} to each text, which is no token`);
  }
  return ids;
}
