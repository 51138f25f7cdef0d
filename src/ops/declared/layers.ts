// The layers that a loader would build for a model, each with what the checkpoint has for it.

import type { Architecture } from "../../architectures/architecture.ts";
import type { Config } from "../../architectures/lookup.ts";
import { type LayerKind, layerOf, templateOf } from "../../architectures/row.ts";
import { tiesOf } from "../../architectures/ties.ts";
import { contentsOf, type ModelSource } from "../../model/model_source.ts";
import { groupingOf } from "../../model/weights.ts";
import { decodedNameOf } from "../../quantized/names.ts";

/** One layer, or one stack of experts. */
export interface DeclaredLayer {
  /** Its stored name. */
  readonly name: string;
  /** Its weight or its codes. Absent if it is tied to another layer. */
  readonly tensor?: string;
  readonly kind: LayerKind | undefined;
  /** Its names after loading. A weight that is split has several. */
  readonly loaded: readonly string[];
  /** The step before those names that the model's class may lack, with its dot. */
  readonly optionalPrefix?: string;
  readonly isQuantized: boolean;
  /** Set for experts that are stored as a stack: whether any loader takes them that way in a quantized model. */
  readonly mayBeStacked?: boolean;
}

/** Without an architecture, a matrix counts as a linear layer only if the same layer of some block is quantized. */
export function layersOf(model: ModelSource, config: Config, architecture: Architecture | undefined): DeclaredLayer[] {
  const { catalog } = contentsOf(model);
  const { weights, parameters } = groupingOf(catalog);
  const quantizedTemplates = new Set(weights.keys().map(({ name }) => templateOf(decodedNameOf(name))));
  const isTriedClass = String(config.get("architectures")) === architecture?.row.modelClass;
  const optionalPrefix = architecture && !isTriedClass ? `${architecture.row.prefix}.` : undefined;
  const matrices = catalog.tensors.values().filter((stored) => stored.shape.length >= 2 && !parameters.has(stored));
  const layers = Array.from(matrices, (stored): DeclaredLayer => {
    const weight = decodedNameOf(stored.name);
    const name = layerOf(weight);
    const guessed = quantizedTemplates.has(templateOf(name)) ? "linear" : undefined;
    const { kind, layers: loaded } = architecture?.find(weight) ?? { kind: guessed, layers: [name] };
    const isStack = kind === "experts" && stored.shape.length > 2;
    const mayBeStacked = isStack ? architecture!.row.expertLayout !== "apart" : undefined;
    return { name, tensor: stored.name, kind, loaded, optionalPrefix, isQuantized: weights.has(stored), mayBeStacked };
  });
  if (!isTriedClass) return layers;
  const stored = new Set(layers.flatMap(({ loaded }) => loaded));
  const tied = new Set([...tiesOf(architecture!, config)].flat().map(layerOf));
  const heads = [...tied].filter((name) => !stored.has(name) && architecture!.row.outer.includes(name));
  return [...layers, ...heads.map((name) => ({ name, kind: "outer" as const, loaded: [name], isQuantized: false }))];
}
