// The other files that a trainer saves beside a PEFT adapter.

import { isTrainingState, isWeightsName } from "../../format/file_kinds.ts";
import { quoteSome } from "../../format/text.ts";
import type { Catalog } from "../../model/catalog.ts";
import type { Home, HomeAmendment, HomeFile } from "../../model/home.ts";
import { configOf, folderBeside } from "../../open/home/beside.ts";
import { listHome, textIn } from "../../open/home/home.ts";

const TOKENIZER_CONFIG = "tokenizer_config.json";
/**
 * The files that define a vocabulary. SentencePiece's model does not count, because transformers 5 no longer saves it.
 */
const VOCABULARY = /^(?:tokenizer\.json|vocab\.(?:json|txt)|merges\.txt|tekken\.json)$/;
/** The files that are only valid for the vocabulary that they were saved with. */
const TOKENS = /^(?:added_tokens|special_tokens_map|tokenizer_config)\.json$/;
const CHAT_TEMPLATE = /^(?:chat_template\.(?:jinja|json)|additional_chat_templates\/[^/]+)$/;
const OTHER_TUNED =
  /^(?:(?:tokenizer|spiece|sentencepiece\.bpe)\.model|(?:generation|(?:pre)?processor)_config\.json)$/;

/** Why a file of the base's tokenizer is left behind. */
export const REPLACED_BY_ADAPTER = "the adapter's tokenizer replaces it";

/** What the folder of an adapter means for the merged model. */
export interface AdapterFolder {
  readonly hasTokenizer: boolean;
  readonly notes: readonly string[];
  /** Replaces the base's tokenizer and chat template with the adapter's. */
  readonly amendHome?: HomeAmendment;
}

function isTuned({ name }: HomeFile): boolean {
  return [VOCABULARY, TOKENS, CHAT_TEMPLATE, OTHER_TUNED].some((pattern) => pattern.test(name));
}

/** Finds the tokenizer, the chat template and any further weights in the folder of `adapter`. */
export async function adapterFolderOf(adapter: Catalog, signal?: AbortSignal): Promise<AdapterFolder> {
  const folder = folderBeside(adapter)!;
  using home = await listHome(folder, adapter.files, signal);
  if (!home) {
    const note = `The server does not list the folder of ${adapter.label}, so no tokenizer was taken from there.`;
    return { hasTokenizer: false, notes: [note] };
  }
  const isFurtherWeights = (name: string): boolean =>
    isWeightsName(name) && !isTrainingState(name) && !/^adapter_model\.|^\.|\//.test(name);
  const weights = home.files.map(({ name }) => name).filter(isFurtherWeights);
  const note = `Did not merge ${quoteSome(weights)} beside ${adapter.label}. Weights that were trained with the ` +
    "adapter and saved there are missing from the result.";
  return {
    hasTokenizer: home.files.some(({ name }) => VOCABULARY.test(name) || name === "added_tokens.json"),
    notes: weights.length > 0 ? [note] : [],
    amendHome: !home.files.some(isTuned) ? undefined : async (base, { stack, signal }) => {
      const own = stack.use(await listHome(folder, adapter.files, signal));
      return own ? await withTokenizerOf(own, base, adapter.label) : base;
    },
  };
}

/**
 * The base's files with the adapter's tokenizer. All the base's files of a kind are dropped, because a loader could
 * prefer one that is left over to the adapter's.
 */
async function withTokenizerOf(adapter: Home, base: Home, label: string): Promise<Home> {
  const tuned = adapter.files.filter(isTuned);
  const names = tuned.map(({ name }) => name);
  const has = (pattern: RegExp): boolean => names.some((name) => pattern.test(name));
  const hasTemplate = has(CHAT_TEMPLATE) || configOf(await textIn(adapter, TOKENIZER_CONFIG)).has("chat_template");
  const replaced = [...has(VOCABULARY) ? [VOCABULARY, TOKENS] : [], ...hasTemplate ? [CHAT_TEMPLATE] : []];
  const own = base.files.filter(({ name }) => !names.includes(name)).map((file): HomeFile => {
    if (!replaced.some((pattern) => pattern.test(file.name))) return file;
    return {
      ...file,
      locate: () => Promise.resolve({ name: file.name, reason: REPLACED_BY_ADAPTER }),
    };
  });
  const note = `Took ${quoteSome(names)} from beside ${label}.`;
  return { ...base, files: [...own, ...tuned], notes: [...base.notes ?? [], note] };
}
