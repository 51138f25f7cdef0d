// The form of the table of families that are written as GGUF. families.ts has its rows.

/** A length that follows from a model's configuration. */
export type SizeName =
  | "vocabulary"
  | "hidden"
  | "inner"
  | "doubleInner"
  | "head"
  | "heads"
  | "queries"
  | "keys"
  | "queriesKeysValues"
  | "experts"
  | "expertInner";

/**
 * What is done to a tensor on its way.
 *
 * - `pairRows`: transformers rotates the two halves of a head against each other, and llama.cpp neighbouring rows.
 * - `addOne`: the norm multiplies by one plus its weight, and llama.cpp by its weight.
 * - `addOneToQueries`: the same, times the ratio of the model's scale of attention to the one that llama.cpp assumes.
 * - `evenOutputs`, `oddOutputs`: takes every other output of a layer that interleaves two.
 */
export type TensorTransform = "pairRows" | "addOne" | "addOneToQueries" | "evenOutputs" | "oddOutputs";

/** Where one tensor of a GGUF file comes from. */
export interface TensorRule {
  /** Its name after transformers has loaded it, from its block or from the language model on. */
  readonly from: string;
  /** Outermost axis first. A tensor of three axes is a stack of experts. */
  readonly shape: readonly SizeName[];
  /** For a stack that holds several projections one after another: the place of this one. */
  readonly projection?: number;
  readonly transform?: TensorTransform;
  readonly isOptional?: boolean;
}

/** By the names in GGUF, without `blk.N.`. */
export type TensorRules = Readonly<Record<string, TensorRule>>;

/** The ways of scaling rotary positions, by their `rope_type` in transformers. */
export type RopeType = "default" | "dynamic" | "linear" | "yarn" | "llama3" | "longrope";

/** The keys that only some architectures have, without the architecture's name before them. */
export type OptionalKey =
  | "vocab_size"
  | "rope.dimension_count"
  | "rope.dimension_sections"
  | "rope.scaling.original_context_length"
  | "attention.sliding_window"
  | "attention.rope_pattern"
  | "final_logit_softcapping"
  | "expert_feed_forward_length"
  | "n_deepstack_layers";

/** How llama.cpp runs one model type. */
export interface GgufFamily {
  /** Its `general.architecture`. */
  readonly architecture: string;
  /** The tensors of each block. */
  readonly block: TensorRules;
  /** The tensors outside the blocks, where they differ from the usual ones. */
  readonly outer?: TensorRules;
  /** What transformers takes for the settings that a configuration leaves out. */
  readonly defaults: Readonly<Record<string, unknown>>;
  /** The values that llama.cpp takes for granted. A model with another is refused. */
  readonly assumes: Readonly<Record<string, unknown>>;
  readonly ropeTypes: readonly RopeType[];
  readonly keys: readonly OptionalKey[];
  /** When the file states the size of a head. With `never`, llama.cpp needs the heads to fill the hidden size. */
  readonly statesHeadSize: "always" | "ifGiven" | "never";
  /** If llama.cpp applies the sliding window: every how many blocks it attends to everything. */
  readonly windowPeriod?: number;
  /** Every how many blocks llama.cpp leaves rotary positions out. */
  readonly noRopePeriod?: number;
  /** The number of blocks at which llama.cpp scales attention by the hidden size per head, and not by the size of a head. */
  readonly blocksScaledByWidth?: number;
  /** Whether llama.cpp needs an output layer even if it is tied to the embeddings. */
  readonly needsOutput?: boolean;
}
