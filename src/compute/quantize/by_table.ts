// Chooses the layers to quantize for a model whose type is in the table of model types.

import { type Architecture, expertLayerOf } from "../../architectures/architecture.ts";
import {
  exceptionsIn,
  type LayerKind,
  layerOf,
  type LoadTrials,
  type ModelTypeRow,
  parentOf,
  templateOf,
} from "../../architectures/row.ts";
import { unstack } from "../../architectures/stacks.ts";
import { fusedPositionOf, isRestrictedInVllm, vllmNamesOf } from "../../architectures/vllm.ts";
import { Fault } from "../../format/errors.ts";
import { quote } from "../../format/text.ts";
import type { Unresolved } from "../../listing/part.ts";
import type { LayerTargets } from "./config_section.ts";
import { chooseLayers, type ChosenLayers, KEPT, type LayerCandidate, matricesAmong, MISFIT } from "./layers.ts";
import type { QuantizePlan, QuantizeRequest } from "./plan.ts";
import { fitAdvice } from "./report.ts";
import { SCHEME_NAMES, type SchemeName } from "./schemes.ts";
import { targetingOf } from "./targeting.ts";

/** The linear layers that a loaded model may have although the checkpoint does not store them. */
const UNSTORED_KINDS: readonly LayerKind[] = ["outer", "head", "tied", "tower"];

const VLLM_ADVICE = 'For vLLM alone, add { for: "vllm" }.';

/** Throws a `Fault` if the result would not load. */
export function planByTable(
  tensors: ReadonlyMap<string, Unresolved>,
  architecture: Architecture,
  request: QuantizeRequest,
): QuantizePlan {
  const { row, type } = architecture;
  const allows = (name: SchemeName): boolean => loadsWhole(architecture, { ...request, name });
  checkScheme(architecture, request);
  const splits = row.expertLayout !== "stacked" || request.loader === "vllm";
  const stacks = splits ? unstack(tensors, architecture) : new Map<string, Map<string, Unresolved>>();
  const candidates = matricesAmong(tensors).flatMap(([stored, tensor]) =>
    Array.from(
      stacks.get(stored) ?? [[stored, tensor] as const],
      ([name, part]) => candidateOf({ name, stored, expression: part }, architecture, request),
    )
  );
  const layers = chooseLayers(withBlockRule(candidates, type, request), request.scheme, request);
  if (request.loader !== "vllm") {
    checkExperts(layers, architecture, request);
    checkConvertedWeights(layers, architecture, request);
  }

  const chosenStacks = new Set(layers.chosen.map(({ stored }) => stored));
  const isUnstacked = (stored: string): boolean => row.expertLayout === "apart" || chosenStacks.has(stored);
  return {
    ...layers,
    unstacked: new Map(stacks.entries().filter(([stored]) => isUnstacked(stored))),
    targeting: targetingFor(layers, architecture),
    scaleKeyOf: (name) => fusedPositionOf(name, type).key,
    allows,
    notes: notesOf(layers, architecture, request),
  };
}

/** A key that is shared by the layers which the loader needs either all quantized or all unquantized. */
export function groupOf(name: string, architecture: Architecture, { loader }: Pick<QuantizeRequest, "loader">): string {
  const { kind, layers: [loaded] } = architecture.find(name);
  if (kind === "experts") return parentOf(loaded);
  if (loader === "transformers") return loaded;
  return expertLayerOf(name)?.parent ?? fusedPositionOf(name, architecture.type).key;
}

function candidateOf(
  matrix: Pick<LayerCandidate, "name" | "stored" | "expression">,
  architecture: Architecture,
  request: QuantizeRequest,
): LayerCandidate {
  const { name, expression } = matrix;
  const { kind, layers: loaded, template } = architecture.find(name);
  const candidate = { ...matrix, kind, loaded, group: groupOf(name, architecture, request) };
  const isStack = expression.shape.length > 2 ||
    (architecture.row.expertLayout === "stacked" && request.loader !== "vllm");
  if (kind === "experts" && isStack) return { ...candidate, obstacle: "experts that the loader reads only as stacks" };
  const loader = loaderRefusing({ name, template }, architecture, request);
  return loader ? { ...candidate, obstacle: `not known to load in ${loader} as ${request.name}` } : candidate;
}

/** The loader that does not take a layer in the scheme, if there is one. */
function loaderRefusing(
  { name, template }: { name: string; template: string },
  { row }: Architecture,
  { name: scheme, loader }: QuantizeRequest,
): string | undefined {
  if (loader !== "vllm" && exceptionsIn(row.transformers, scheme)?.includes(template)) return "transformers";
  if (loader === "transformers") return undefined;
  const hasFailed = exceptionsIn(row.vllm, scheme)?.includes(template);
  // If vLLM fails on most layers, the result is for transformers alone, so vLLM's failures exclude no layer.
  const counts = hasFailed && (loader === "vllm" || takesMost(row, row.vllm, scheme));
  return counts || isRestrictedInVllm(name, scheme) ? "vLLM" : undefined;
}

/** In vLLM, each part of a fused layer but the last must be whole blocks. */
function withBlockRule(
  candidates: LayerCandidate[],
  type: string,
  { scheme, loader }: QuantizeRequest,
): LayerCandidate[] {
  if (!scheme.isBlock || loader === "transformers") return candidates;
  const lastPositions = new Map<string, number>();
  for (const { name } of candidates) {
    const { key, position } = fusedPositionOf(name, type);
    lastPositions.set(key, Math.max(position, lastPositions.get(key) ?? 0));
  }
  return candidates.map((candidate) => {
    const { key, position } = fusedPositionOf(candidate.name, type);
    const fits = position === lastPositions.get(key) || candidate.expression.shape[0] % scheme.group! === 0;
    const obstacle = `vLLM fuses them, which takes a multiple of ${scheme.group} rows`;
    return fits ? candidate : { obstacle, ...candidate };
  });
}

/** Whether a scheme was seen to load with most of the layers that are taken by default. */
function takesMost({ linear }: ModelTypeRow, trials: LoadTrials | null, scheme: SchemeName): boolean {
  const exceptions = exceptionsIn(trials, scheme);
  return exceptions !== undefined &&
    2 * linear.filter((template) => exceptions.includes(template)).length <= linear.length;
}

/** Whether a scheme was seen to load with most linear layers, and with all experts that the loader can take quantized. */
function loadsWhole({ row }: Architecture, { name, loader }: Pick<QuantizeRequest, "name" | "loader">): boolean {
  const trials = loader === "vllm" ? row.vllm : row.transformers;
  const experts = loader !== "vllm" && row.expertLayout === "stacked" ? [] : row.experts;
  return takesMost(row, trials, name) && !experts.some((template) => exceptionsIn(trials, name)!.includes(template));
}

/** Sentences on what would load instead. */
function alternatives(architecture: Architecture, { name, loader }: QuantizeRequest): string {
  const others = SCHEME_NAMES.filter((other) => other !== name && loadsWhole(architecture, { name: other, loader }));
  const onlyVllm = loader !== "vllm" && loadsWhole(architecture, { name, loader: "vllm" });
  return (onlyVllm ? ` vLLM loads that. ${VLLM_ADVICE}` : "") +
    (others.length > 0 ? ` These schemes load: ${others.join(", ")}.` : "");
}

function checkScheme(architecture: Architecture, request: QuantizeRequest): void {
  const { row, type } = architecture;
  const [loader, trials] = request.loader === "vllm" ? ["vLLM", row.vllm] : ["transformers", row.transformers];
  if (exceptionsIn(trials, request.name)) return;
  const detail = `${loader} was not seen to load a ${type} model as ${request.name}.`;
  throw new Fault("unsupported-job", detail + alternatives(architecture, request));
}

/** Experts are most of a model, so a scheme that transformers does not take them in is refused, unless they are kept. */
function checkExperts({ left }: ChosenLayers, architecture: Architecture, request: QuantizeRequest): void {
  const { row, type } = architecture;
  if (row.expertLayout !== "joined" || loadsWhole(architecture, request)) return;
  const [unfit] = left.entries().find(([{ kind, obstacle }, reason]) => kind === "experts" && reason === obstacle) ??
    [];
  if (!unfit) return;
  const keeping = row.strictSchemes.includes(request.name)
    ? ""
    : " To quantize only the rest, leave the experts out with the option keep.";
  const detail = `transformers does not load the experts of a ${type} model as ${request.name}.`;
  throw new Fault("unsupported-job", detail + alternatives(architecture, request) + keeping, unfit.stored);
}

function checkConvertedWeights({ left }: ChosenLayers, architecture: Architecture, request: QuantizeRequest): void {
  const { row } = architecture;
  if (!row.strictSchemes.includes(request.name)) return;
  const converted = [...left].filter(([{ stored }]) => architecture.find(stored).isConverted);
  if (converted.length === 0) return;
  const [{ name }, reason] = converted.find(([, reason]) => reason === KEPT || reason === MISFIT) ?? converted[0];
  const misfits = converted.filter(([, reason]) => reason === MISFIT).map(([candidate]) => candidate);
  const allows = (name: SchemeName): boolean => loadsWhole(architecture, { name });
  const lenient = SCHEME_NAMES.filter((name) => allows(name) && !row.strictSchemes.includes(name));
  const advice = [
    fitAdvice(misfits, request, allows),
    lenient.length > 0 ? ` It may be left with ${lenient.join(" or ")}.` : "",
    exceptionsIn(row.vllm, request.name) ? ` ${VLLM_ADVICE}` : "",
  ];
  throw new Fault(
    "unsupported-job",
    `${quote(name)} would be left (${reason}). transformers joins or splits that weight as it loads, and with ` +
      `${request.name} it can do so only if the weight is quantized.${advice.join("")}`,
    name,
  );
}

function targetingFor({ chosen, left }: ChosenLayers, { row }: Architecture): LayerTargets {
  // The experts of a block are all quantized or all left. Listing only expert 0 spares tens of thousands of names.
  const namesOf = ({ name, kind, loaded }: LayerCandidate): string[] =>
    kind === "experts" && expertLayerOf(name)?.index ? [] : [...loaded, layerOf(name), ...vllmNamesOf(layerOf(name))];
  const mayBeLinear = ({ name, kind }: LayerCandidate): boolean =>
    name.endsWith(".weight") || (kind ?? "other") !== "other";
  const quantized = chosen.flatMap(namesOf);
  const templates = new Set(quantized.map(templateOf));
  const unstored = UNSTORED_KINDS.flatMap((kind) => row[kind]).filter((template) => !templates.has(template));
  return targetingOf(quantized, [...unstored, ...left.keys().filter(mayBeLinear).flatMap(namesOf)], row.prefix);
}

function notesOf({ left }: ChosenLayers, architecture: Architecture, { name, loader }: QuantizeRequest): string[] {
  const { row } = architecture;
  if (loader === "vllm") {
    return ["The result is for vLLM alone. transformers may fail on it, or give it random weights."];
  }
  if (loader === undefined && row.vllm && !takesMost(row, row.vllm, name)) {
    return [`The result is for transformers alone: vLLM failed on a ${architecture.type} model as ${name}.`];
  }
  const hasStacks = row.expertLayout === "stacked" && left.keys().some(({ kind }) => kind === "experts");
  return hasStacks && loadsWhole(architecture, { name, loader: "vllm" })
    ? [`vLLM also loads the experts quantized, and transformers does not. ${VLLM_ADVICE}`]
    : [];
}
