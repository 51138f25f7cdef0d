// Chooses the layers to quantize from the tensors' names alone, where no configuration gives a model type.

import { findTransposed, guessKind, HEAD_NAME, UNSTORED_HEADS, USUAL_HEAD } from "../../architectures/conventions.ts";
import { comfyObstacles } from "../../architectures/image_models.ts";
import { layerOf } from "../../architectures/row.ts";
import { fusedPositionOf } from "../../architectures/vllm.ts";
import { Fault } from "../../format/errors.ts";
import { quote } from "../../format/text.ts";
import type { Unresolved } from "../../listing/part.ts";
import { chooseLayers, type LayerCandidate, matricesAmong } from "./layers.ts";
import type { QuantizePlan, QuantizeRequest } from "./plan.ts";
import { LOADER_SCHEMES } from "./schemes.ts";
import { targetingOf } from "./targeting.ts";

type ResolvedTensors = ReadonlyMap<string, Unresolved>;

/** For a model with no configuration. No loader is promised. Throws a `Fault`. */
export function planByNames(tensors: ResolvedTensors, request: QuantizeRequest): QuantizePlan {
  const { chosen, left } = chooseLayers(candidatesOf(tensors), request.scheme, request);
  const scaleKeyOf = (name: string): string => fusedPositionOf(name).key;
  const quantized = chosen.map(({ name }) => layerOf(name));
  const hasHead = tensors.keys().some((name) => HEAD_NAME.test(name));
  const heads = [USUAL_HEAD, ...hasHead ? [] : UNSTORED_HEADS].filter((head) => !quantized.includes(head));
  const weights = left.keys().map(({ name }) => name).filter((name) => name.endsWith(".weight")).toArray();
  const fusions = new Set(chosen.map(({ name }) => scaleKeyOf(name)));
  const parted = weights.find((name) => fusions.has(scaleKeyOf(name)));
  return {
    chosen,
    left,
    unstacked: new Map(),
    targeting: targetingOf(quantized, [...heads, ...weights.map(layerOf)]),
    scaleKeyOf,
    allows: (name) => LOADER_SCHEMES.includes(name),
    notes: [
      "No configuration names its type, so the layers were chosen by their names, and no loader is promised.",
      ...parted ? [`A server that fuses ${quote(parted)} with its quantized neighbours will refuse the model.`] : [],
    ],
  };
}

/** For ComfyUI, which fuses no layers and needs no list of those that are left. Throws a `Fault`. */
export function planForComfy(tensors: ResolvedTensors, request: QuantizeRequest): QuantizePlan {
  const layers = chooseLayers(candidatesOf(tensors, comfyObstacles(tensors)), request.scheme, request);
  return {
    ...layers,
    unstacked: new Map(),
    targeting: targetingOf([], []),
    scaleKeyOf: (name) => name,
    allows: (name) => !LOADER_SCHEMES.includes(name),
    notes: [],
  };
}

function candidatesOf(tensors: ResolvedTensors, obstacleOf?: (name: string) => string | undefined): LayerCandidate[] {
  const turned = findTransposed(tensors);
  if (turned !== undefined) {
    const detail = `it stores layers such as ${
      quote(turned)
    } transposed, as GPT-2 does, and no loader takes those quantized.`;
    throw new Fault("unsupported-job", detail, turned);
  }
  return matricesAmong(tensors).map(([name, expression]) => ({
    name,
    stored: name,
    expression,
    kind: guessKind(name, expression.shape),
    loaded: [layerOf(name)],
    group: name,
    obstacle: obstacleOf?.(name),
  }));
}
