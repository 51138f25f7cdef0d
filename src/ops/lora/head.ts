// What adapters mean for a model's head: whether it stays tied to the embeddings, and how many tokens both have.

import { EMBEDDINGS_NAME, HEAD_NAME, tiesHead } from "../../folders/ties.ts";
import { Fault } from "../../format/errors.ts";
import { quote } from "../../format/text.ts";
import type { Catalog } from "../../model/listing.ts";
import type { ModelSource } from "../../model/model_source.ts";
import type { Computed } from "../derive.ts";
import type { Change } from "./change.ts";

/** The name of the head that a tied model does not store. */
export const TIED_HEAD = "lm_head.weight";

/** One change of one adapter. */
export interface Amendment {
  readonly change: Change;
  readonly strength: number;
  readonly adapter: Catalog;
  /** Whether that adapter has PEFT's `ensure_weight_tying`. */
  readonly isTying: boolean;
}

/** A head that is tied to the embeddings. */
export interface Tie {
  readonly embeddings: string;
  /** Whether the head is known to be called `TIED_HEAD`. */
  readonly isNamed: boolean;
}

/** The tie of a model with tensors of these `names`, by its configuration or because it stores no head. */
export function tieOf(names: readonly string[], config: ReadonlyMap<string, unknown>): Tie | undefined {
  const [embeddings, other] = names.filter((name) => EMBEDDINGS_NAME.test(name)),
    architecture = String(config.get("architectures"));
  const isStored = names.includes(TIED_HEAD);
  const lacksHead = /For(?:CausalLM|MaskedLM|ConditionalGeneration)|LMHeadModel/.test(architecture) &&
    !names.some((name) => HEAD_NAME.test(name));
  if (embeddings === undefined || other !== undefined || !(lacksHead || (isStored && tiesHead(config)))) {
    return undefined;
  }
  return {
    embeddings,
    isNamed: isStored || (/ForCausalLM|GPT2LMHeadModel/.test(architecture) && !/Whisper|NeoX|bert/i.test(architecture)),
  };
}

/** `steps` for a model whose head starts as a copy of its embeddings, and whether the two then differ. Throws a `Fault`. */
export function followTie(
  steps: readonly Amendment[],
  { embeddings, isNamed }: Tie,
): { steps: Amendment[]; isUntied: boolean } {
  // PEFT changes both together only where it is told to, where it trains tokens, or where it replaces the tensor that they share.
  const isJoint = ({ change, isTying }: Amendment): boolean =>
    isTying || "rows" in change || change.from.includes(".base_layer.");
  const kindOf = ({ change }: Amendment): string => Object.keys(change).join();
  const leads = steps.filter((step) => step.change.target === embeddings && isJoint(step));
  const repeatsLead = (step: Amendment): boolean =>
    step.change.target === TIED_HEAD && isJoint(step) &&
    leads.some((lead) => lead.adapter === step.adapter && kindOf(lead) === kindOf(step));
  const own = steps.filter((step) => !repeatsLead(step));
  const isUntied = own.some((step) => [embeddings, TIED_HEAD].includes(step.change.target) && !leads.includes(step));
  if (isUntied && !isNamed) {
    const detail = `they change ${quote(embeddings)} apart from the head that is tied to it.`;
    throw new Fault(
      "unsupported-job",
      `${detail} Only the model's code knows that head's name, so merge with PEFT.`,
      embeddings,
    );
  }
  return {
    steps: own.flatMap((step) =>
      leads.includes(step) ? [step, { ...step, change: { ...step.change, target: TIED_HEAD } }] : step
    ),
    isUntied,
  };
}

/** The number of rows that the embeddings and the head have now, if that has changed. Throws a `Fault`. */
export function vocabularyOf(values: ReadonlyMap<string, Computed>, base: ModelSource): number | undefined {
  const tables = [...values].filter(([name]) =>
    EMBEDDINGS_NAME.test(name) || HEAD_NAME.test(name.replace(/bias$/, "weight"))
  );
  const [grown, value] =
    tables.find(([name, { expression }]) => base.has(name) && base.info(name).shape[0] !== expression.shape[0]) ?? [];
  const rows = value?.expression.shape[0],
    [odd] = tables.find(([, { expression }]) => expression.shape[0] !== rows) ?? [];
  if (grown === undefined || odd === undefined) return rows;
  throw new Fault("unsupported-job", `${quote(grown)} would have ${rows} rows, and ${quote(odd)} would not.`, odd);
}
