// What the names of tensors usually mean. This serves only where no configuration names a type that the table has.

import type { Description } from "../format/shape.ts";
import { type LayerKind, templateOf } from "./row.ts";

/** What transformers calls the layer that gives the logits, and the one that it may be tied to. */
export const HEAD_NAME: RegExp =
  /(?:^|\.)(?:lm_head(?:\.decoder)?|embed_out|proj_out|predictions\.decoder|vocab_projector)\.weight$/;
export const EMBEDDINGS_NAME: RegExp =
  /(?:^|\.)(?:embed_tokens|wte|word_embeddings|shared|embed_in|tok_embeddings|backbone\.embeddings?)\.weight$/;
/** The usual name of the layer that gives the logits. */
export const USUAL_HEAD = "lm_head";
/** Heads that a tied model does not store. */
export const UNSTORED_HEADS: readonly string[] = [
  "proj_out",
  "embed_out",
  "vocab_projector",
  "predictions.decoder",
  "lm_head.decoder",
];

const TABLE =
  /(?:^|\.)(?:\w*(?:embed(?:dings?|_tokens|_positions)|relative_attention_bias)|embed|wte|wpe|shared|embed_in)\.weight$/;
const TOWER = /(?:^|[._])(?:vision|visual|audio|image_encoder|multi_modal_projector|mm_projector)(?:[._]|$)/;
const ROUTER = /(?:^|\.)(?:gate|router|shared_expert_gate|gate\.wg|router\.\w+)\.weight$/;
const NORM = /norm\w*\.weight$/i;
const TRANSPOSED = /\.c_(?:attn|fc|proj)\.weight$/;

/** Whether a tensor lies in a numbered block. */
export function isInBlock(name: string): boolean {
  return templateOf(name).includes("#");
}

/** The likely kind of a tensor of two axes or more. */
export function guessKind(name: string, shape: readonly number[]): LayerKind {
  if (shape.length > 2 || !name.endsWith(".weight") || NORM.test(name)) return "other";
  if (TABLE.test(name)) return "embedding";
  if (!isInBlock(name)) return "outer";
  if (TOWER.test(name)) return "tower";
  return ROUTER.test(name) ? "router" : "linear";
}

/** A layer that is stored as inputs by outputs, as GPT-2's are. Its bias shows that, by having a value for each column. */
export function findTransposed(tensors: ReadonlyMap<string, Pick<Description, "shape">>): string | undefined {
  return tensors.keys().find((name) => {
    if (!TRANSPOSED.test(name)) return false;
    const { shape } = tensors.get(name)!;
    const bias = tensors.get(name.replace(/weight$/, "bias"));
    return shape.length === 2 && shape[0] !== shape[1] && bias?.shape[0] === shape[1];
  });
}

/** Whether a layer has one of the names of GPT-2's transposed layers. */
export function hasTransposedName(name: string): boolean {
  return TRANSPOSED.test(name);
}

/** Whether a class of transformers generates text. */
export function isGenerative(className: string): boolean {
  return /ForCausalLM|ForConditionalGeneration|LMHeadModel/.test(className);
}

/** The bias that BART and its kin add to the logits. It is one row, with a value for each token. */
export const LOGITS_BIAS = "final_logits_bias";
/** The matrix of PyTorch's own attention layer, which holds q, k and v. */
export const ATTENTION_WEIGHT = "in_proj_weight";

/** The steps before the blocks of a language model, which vary with the class and the tool that holds it. */
const HOLDER_STEPS = ["model", "language_model", "transformer"];

/**
 * A name without the steps that lead to its language model, and with today's names for a norm's parameters. `prefix`
 * is the type's own such step.
 */
export function coreNameOf(name: string, prefix: string | undefined): string {
  const steps = name.replace(/LayerNorm\.gamma$/, "LayerNorm.weight").replace(/LayerNorm\.beta$/, "LayerNorm.bias")
    .split(".");
  const first = steps.findIndex((step) => step !== prefix && !HOLDER_STEPS.includes(step));
  return steps.slice(Math.max(first, 0)).join(".");
}
