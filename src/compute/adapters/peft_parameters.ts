// PEFT's `target_parameters`, which adapts tensors that are no layer's weight, above all stacks of experts. Its names
// do not say which of a module's parameters a pair of factors is for, nor which way round their product goes.

import { formatShape, quote } from "../../format/text.ts";
import type { Unresolved } from "../../listing/part.ts";
import { sliceOf } from "../../tensor/expression.ts";
import { regionOfSpecs } from "../../tensor/region.ts";
import { strided, transposed } from "../../tensor/view.ts";
import { type AdapterChange, adapterFault, type LayerPiece } from "./change.ts";
import type { BaseLayers, LayerFinder } from "./layer_finder.ts";
import { type LoraScale, settingListOf } from "./peft.ts";
import { preloadable } from "./preloading.ts";

/** The two factors of a LoRA, and the name of one of them. */
export interface FactorPair {
  readonly from: string;
  readonly up: Unresolved;
  readonly down: Unresolved;
}

/** What `parameterChanges` needs of the adapter and its base. */
export interface ParameterContext {
  readonly finder: LayerFinder;
  readonly base: BaseLayers;
  readonly settings: ReadonlyMap<string, unknown>;
  readonly scaleOf: (module: string) => LoraScale;
}

/** A parameter of the base that the adapter is for. */
interface TargetParameter extends LoraScale {
  readonly leaf: string;
  /** The pieces of each expert's matrix, or of the parameter's only one. */
  readonly matrices: readonly LayerPiece[][];
  readonly shape: readonly number[];
  readonly isStack: boolean;
}

/** One way to read the factors of a module. */
interface Assignment {
  readonly parameters: readonly TargetParameter[];
  /** Whether the product of an expert's factors is the transpose of its matrix. */
  readonly isFlipped: boolean;
}

/**
 * The changes that `pairs`, from the innermost wrapper on, make to the parameters of `module`. Gives `undefined` if
 * the settings name no parameter that the base has there. Throws a `Fault`.
 */
export function parameterChanges(
  module: string,
  pairs: readonly FactorPair[],
  context: ParameterContext,
): AdapterChange[] | undefined {
  const parameters = parametersOf(module, context);
  if (parameters.length === 0) return undefined;
  const fitting = assignmentsOf(parameters, context).filter((assignment) => fits(pairs, assignment));
  if (fitting.length === 0) {
    const shapes = parameters.map(({ leaf, matrices, shape, rank }) =>
      `${quote(leaf)} ${formatShape([matrices.length, ...shape])} at rank ${rank}`
    );
    throw adapterFault(pairs[0].from, `and the other factors of its module do not fit ${shapes.join(" and ")}`);
  }
  if (fitting.length > 1 && !context.base.architecture) {
    throw adapterFault(
      pairs[0].from,
      "fits its experts in more than one way, and the base has no known model_type to say which. Merge it with PEFT",
    );
  }
  const [{ parameters: ordered, isFlipped }] = fitting;
  return ordered.flatMap((parameter, i) => changesOf(pairs[i], parameter, isFlipped && parameter.isStack));
}

function parametersOf(module: string, { finder, settings, scaleOf }: ParameterContext): TargetParameter[] {
  const leaves = settingListOf(settings, "target_parameters").flatMap((target) => {
    const leaf = target.slice(target.lastIndexOf(".") + 1);
    return `.${module}.${leaf}`.endsWith(`.${target}`) ? leaf : [];
  });
  return [...new Set(leaves)].sort().flatMap((leaf) => {
    const name = `${module}.${leaf}`;
    const experts = finder.experts(name);
    const layer = experts ? undefined : finder.layer(name);
    const matrices = experts ?? (layer && [layer.map((piece) => ({ ...piece, isTransposed: false }))]);
    if (!matrices?.length) return [];
    return { leaf, matrices, shape: finder.shapeOf(matrices[0]), isStack: Boolean(experts), ...scaleOf(name) };
  });
}

/**
 * The ways to read the factors, with the one that PEFT usually writes first. It wraps parameters in the order in which
 * their module defines them, but in that of the alphabet if they are quantized.
 */
function assignmentsOf(sorted: readonly TargetParameter[], { base, settings }: ParameterContext): Assignment[] {
  const row = base.architecture?.row;
  const place = ({ leaf }: TargetParameter): number => row?.stackOrder.indexOf(leaf) ?? 0;
  const defined = row ? sorted.toSorted((a, b) => place(a) - place(b)) : sorted.toReversed();
  const orders = sorted.length > 1 ? [defined, sorted] : [sorted];
  // Before version 0.19, PEFT took every stack for experts by inputs by outputs. Before 0.18 it saved no version.
  const isOld = /^0\.1[0-8]\b/.test(String(settings.get("peft_version") ?? "0.17"));
  const isUsuallyFlipped = (isOld || row?.declaresTransposedStacks === true) !== (row?.isStackTransposed === true);
  const flips = sorted.some(({ isStack }) => isStack) ? [isUsuallyFlipped, !isUsuallyFlipped] : [false];
  return flips.flatMap((isFlipped) => orders.map((parameters) => ({ parameters, isFlipped })));
}

function fits(pairs: readonly FactorPair[], { parameters, isFlipped }: Assignment): boolean {
  return pairs.length === parameters.length && parameters.every(({ matrices, shape, rank, isStack }, i) => {
    const [outputs, inputs] = isFlipped && isStack ? shape.toReversed() : shape;
    const { up, down } = pairs[i];
    const width = rank * matrices.length;
    return shape.length === 2 && String([up.shape, down.shape]) === String([outputs, width, width, inputs]);
  });
}

/** PEFT holds `down` as experts by rank by inputs, and `up` as outputs by rank by experts. */
function changesOf({ from, up, down }: FactorPair, parameter: TargetParameter, isFlipped: boolean): AdapterChange[] {
  const { matrices, rank, scale } = parameter;
  const experts = matrices.length;
  const ups = preloadable(strided(up, [experts, up.shape[0], rank], [1, rank * experts, experts]));
  return matrices.map((pieces, expert) => {
    const ownUp = sliceOf(ups, regionOfSpecs(ups.shape, [expert]));
    const ownDown = sliceOf(down, regionOfSpecs(down.shape, [[expert * rank, (expert + 1) * rank]]));
    const factors = isFlipped ? { up: transposed(ownDown), down: transposed(ownUp) } : { up: ownUp, down: ownDown };
    return { from, pieces, delta: { kind: "lowRank", ...factors }, scale };
  });
}
