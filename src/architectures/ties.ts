// Weight tying: which tensors of a model a loader takes for copies of others.

import { membersOf } from "../format/json.ts";
import type { Architecture } from "./architecture.ts";
import { EMBEDDINGS_NAME, HEAD_NAME, USUAL_HEAD } from "./conventions.ts";
import type { Config } from "./lookup.ts";
import { layerOf } from "./row.ts";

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

/** Embeddings that other layers of a model share. */
export interface HeadTie {
  /** Their stored name. */
  readonly embeddings: string;
  /** The name of the head, if it is the only such layer, so that storing it unties the model. */
  readonly head?: string;
  /** That head, and any other of those layers that the checkpoint stores too. */
  readonly copies: readonly string[];
}

/** The classes that have a head for logits. */
const LOGITS_CLASS = /For(?:CausalLM|MaskedLM|PreTraining|ConditionalGeneration)|(?:LMHead|DoubleHeads)Model/;

/** The tie of a model with tensors of these `names`, if it has one. */
export function headTieOf(
  names: readonly string[],
  config: Config,
  architecture: Architecture | undefined,
): HeadTie | undefined {
  return architecture?.row.modelClass ? tieByTable(names, config, architecture) : tieByNames(names, config);
}

function tieByTable(names: readonly string[], config: Config, architecture: Architecture): HeadTie | undefined {
  const classes = String(config.get("architectures") ?? architecture.row.modelClass);
  const isTriedClass = classes === architecture.row.modelClass;
  if (!isTriedClass && !LOGITS_CLASS.test(classes)) return undefined;
  const tied = [...new Set(Object.entries(architecture.row.ties).flat())];
  const stored = new Map(names.map((name) => [architecture.find(name).layers[0], name]));
  const storedNameOf = (loaded: string): string | undefined => stored.get(layerOf(loaded));
  // A model that does not store its head can only mean it to be tied.
  const isTied = statedTie(config) ?? (architecture.row.isTiedByDefault || !tied.every(storedNameOf));
  if (!isTied) return undefined;
  const isTable = (loaded: string): boolean => architecture.find(loaded).kind === "embedding";
  const table = tied.find((loaded) => isTable(loaded) && storedNameOf(loaded));
  if (table === undefined) return undefined;
  const embeddings = storedNameOf(table)!;
  const others = tied.filter((loaded) => loaded !== table && loaded.endsWith(".weight"));
  if (!isTriedClass || tied.length !== 2) {
    return {
      embeddings,
      copies: others.flatMap((name) => storedNameOf(name) ?? []),
    };
  }
  const head = storedNameOf(others[0]) ?? others[0];
  return { embeddings, head, copies: [head] };
}

/** For a type that the table lacks. It is tied if the configuration says so, or its class needs a head and none is stored. */
function tieByNames(names: readonly string[], config: Config): HeadTie | undefined {
  const head = `${USUAL_HEAD}.weight`;
  const classes = String(config.get("architectures"));
  const tables = names.filter((name) => EMBEDDINGS_NAME.test(name));
  const isStored = names.includes(head);
  const lacksHead = LOGITS_CLASS.test(classes) && !names.some((name) => HEAD_NAME.test(name));
  if (tables.length !== 1 || !(lacksHead || (isStored && statedTie(config)))) return undefined;
  const isNamed = isStored || (/ForCausalLM|GPT2LMHeadModel/.test(classes) && !/Whisper|NeoX|bert/i.test(classes));
  return isNamed ? { embeddings: tables[0], head, copies: [head] } : { embeddings: tables[0], copies: [] };
}
