// The input and the output of the step that chooses which layers to quantize.

import type { Unresolved } from "../../listing/part.ts";
import type { LayerTargets } from "./config_section.ts";
import type { ChosenLayers, LayerFilters } from "./layers.ts";
import type { SchemeName, SchemePreset } from "./schemes.ts";

/** A program that loads compressed-tensors. */
export type Loader = "transformers" | "vllm";

/** A job's options, once they are checked. */
export interface QuantizeRequest extends LayerFilters {
  readonly name: SchemeName;
  readonly scheme: SchemePreset;
  /** The one loader that the result is for. Absent if it is for both. */
  readonly loader?: Loader;
}

/** The layers of a job, and what a loader must be told of them. */
export interface QuantizePlan extends ChosenLayers {
  /** The stored stacks of experts that are written expert by expert. */
  readonly unstacked: ReadonlyMap<string, ReadonlyMap<string, Unresolved>>;
  readonly targeting: LayerTargets;
  /** The same key for the layers that must share a scale for the whole tensor. */
  scaleKeyOf(name: string): string;
  /** Whether the scheme `name` would load for this model, so that a message may suggest it. */
  allows(name: SchemeName): boolean;
  /** Whether the files around the input would be wrong beside the result. */
  readonly isAlone?: boolean;
  readonly notes: readonly string[];
}
