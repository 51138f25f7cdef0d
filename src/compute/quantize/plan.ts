// What each way of choosing layers gives to the quantizer.

import type { Resolved } from "../../engine/source.ts";
import type { Choice, ChosenLayers } from "./layers.ts";
import type { Preset, SchemeName, Targeting } from "./schemes.ts";

/** A program that loads compressed-tensors. */
export type Loader = "transformers" | "vllm";

/** A job's options, once they are checked. */
export interface QuantizeRequest extends Choice {
  readonly name: SchemeName;
  readonly scheme: Preset;
  /** The one loader that the result is for. Absent if it is for both. */
  readonly loader?: Loader;
}

/** The layers of a job, and what a loader must be told of them. */
export interface QuantizePlan extends ChosenLayers {
  /** The stored stacks of experts that are written expert by expert. */
  readonly unstacked: ReadonlyMap<string, ReadonlyMap<string, Resolved>>;
  readonly targeting: Targeting;
  /** The same key for the layers that must share a scale for the whole tensor. */
  scaleKeyOf(name: string): string;
  /** Whether another scheme is worth naming as one that takes more layers. */
  allows(name: SchemeName): boolean;
  /** Whether the files around the input would be wrong beside the result. */
  readonly isAlone?: boolean;
  readonly notes: readonly string[];
}
