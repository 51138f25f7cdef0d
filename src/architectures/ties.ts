// Weight tying: which tensors of a model a loader takes for copies of others.

import { membersOf } from "../format/json.ts";
import type { Architecture } from "./architecture.ts";
import { classNamed, statedClass } from "./classes.ts";
import { EMBEDDINGS_NAME, HEAD_NAME, USUAL_HEAD } from "./conventions.ts";
import type { Config } from "./lookup.ts";

/** What a configuration says of tying the head to the embeddings, if anything. */
export function statedTie(config: Config): boolean | undefined {
  const key = "tie_word_embeddings";
  const value = config.get(key) ?? membersOf(config.get("text_config")).get(key);
  return typeof value === "boolean" ? value : undefined;
}

/** The tensors that transformers makes copies of others, each with its source, by their names after loading. */
export function tiesOf({ row }: Architecture, config: Config): Map<string, string> {
  return new Map(statedTie(config) ?? row.isTiedByDefault ? Object.entries(row.ties) : []);
}

/** A tensor that several layers of a model share. */
export interface TiedGroup {
  /** The names under which the checkpoint stores it. Embeddings come first. */
  readonly stored: readonly string[];
  /** The names that it would need for the other layers if they were not tied. */
  readonly unstored: readonly string[];
  /** The stored or unstored names of the layers that are embeddings. */
  readonly embeddings: readonly string[];
  /** Whether the loader may tie layers to it whose names are not known. */
  readonly isIncomplete?: boolean;
}

/** The classes that have a head for logits. */
const LOGITS_CLASS = /For(?:CausalLM|MaskedLM|PreTraining|ConditionalGeneration)|(?:LMHead|DoubleHeads)Model/;
/**
 * The types for which `tie_word_embeddings` also scales the input of the head, so that it must not be changed.
 * transformers 5 leaves their tensors untied if the checkpoint has other values for each.
 */
const SCALED_WHEN_TIED: readonly unknown[] = ["t5", "longt5", "pop2piano", "switch_transformers", "udop", "umt5"];

/** Whether a model is untied by setting `tie_word_embeddings` to false. */
export function isUntiedBySetting(config: Config): boolean {
  return !SCALED_WHEN_TIED.includes(config.get("model_type"));
}

/** The ties of a model with tensors of these `names`. */
export function tiedGroupsOf(
  names: readonly string[],
  config: Config,
  architecture: Architecture | undefined,
): TiedGroup[] {
  return architecture?.row.modelClass ? groupsByTable(names, config, architecture) : groupsByNames(names, config);
}

function groupsByTable(names: readonly string[], config: Config, architecture: Architecture): TiedGroup[] {
  const { row } = architecture;
  const className = statedClass(config) ?? row.modelClass;
  const modelClass = classNamed(architecture, className);
  const start = `${row.prefix}.`;
  const bare = (name: string): string => name.startsWith(start) ? name.slice(start.length) : name;
  const loaded = names.map((name) => architecture.rename(name).names[0]);
  const storedNames = new Map(loaded.map((name, i) => [bare(name), names[i]]));
  const hasPrefix = loaded.some((name) => name.startsWith(start));
  const isEmbeddings = (name: string): boolean => architecture.find(name).kind === "embedding";
  const isTied = statedTie(config) ?? row.isTiedByDefault;

  function unstoredNameOf(name: string): string[] {
    const isInClass = modelClass ? !modelClass.lacks(name) : LOGITS_CLASS.test(className);
    if (!isInClass) return [];
    if (!hasPrefix) return [bare(name)];
    return [isEmbeddings(name) ? start + bare(name) : name];
  }

  const bySource = Map.groupBy(Object.keys(row.ties), (copy) => row.ties[copy]);
  return Array.from(bySource).flatMap(([source, copies]) => {
    const members = [source, ...copies].sort((a, b) => Number(isEmbeddings(b)) - Number(isEmbeddings(a)));
    // A layer that is not stored can only be meant to be tied. So can the embeddings of an encoder and its decoder.
    const stored = members.filter((name) => isTied || isEmbeddings(name))
      .flatMap((name) => storedNames.get(bare(name)) ?? []);
    const unstored = members.filter((name) => !storedNames.has(bare(name))).flatMap(unstoredNameOf);
    const all = [...stored, ...unstored];
    return stored.length > 0 && all.length > 1 ? { stored, unstored, embeddings: all.filter(isEmbeddings) } : [];
  });
}

/** For a type that the table lacks. It is tied if the configuration says so, or its class needs a head and none is stored. */
function groupsByNames(names: readonly string[], config: Config): TiedGroup[] {
  const head = `${USUAL_HEAD}.weight`;
  const className = statedClass(config) ?? "";
  const embeddings = names.filter((name) => EMBEDDINGS_NAME.test(name));
  if (embeddings.length !== 1) return [];
  if (names.includes(head)) {
    return statedTie(config) ? [{ stored: [...embeddings, head], unstored: [], embeddings }] : [];
  }
  if (!LOGITS_CLASS.test(className) || names.some((name) => HEAD_NAME.test(name))) return [];
  const isNamed = /ForCausalLM|GPT2LMHeadModel/.test(className) && !/Whisper|NeoX|bert/i.test(className);
  return [{ stored: embeddings, unstored: isNamed ? [head] : [], embeddings, isIncomplete: !isNamed }];
}
