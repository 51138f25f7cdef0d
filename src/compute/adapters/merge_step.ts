import type { ModelClass } from "../../architectures/classes.ts";
import type { WeightedChange } from "./apply_steps.ts";
import type { AdapterChange } from "./change.ts";

/** What a change to a model of transformers means beyond its own layer. */
export interface ChangeContext {
  /** Whether it was made to the tensor that tied layers share, and not to one layer's own. */
  readonly isShared?: boolean;
  /** The class that the adapter was trained with. */
  readonly trainedAs?: ModelClass;
  /** Whether it belongs to the head of that class. */
  readonly isOfHead?: boolean;
}

/** A change, with that context if its reader knows any. */
export type ContextualChange = AdapterChange & ChangeContext;

/** One change of one adapter. */
export interface MergeStep extends WeightedChange {
  readonly change: ContextualChange;
  /** The component of an image model that it changes. */
  readonly component?: string;
}

/** The names of the base's tensors that a step changes. */
export function targetsOf({ change }: MergeStep): string[] {
  return change.pieces.map(({ target }) => target);
}
