// Which matrices are quantized, given what a loader allows and what the user asks for.

import type { LayerKind } from "../../architectures/row.ts";
import { isWideFloat } from "../../format/dtype.ts";
import type { Unresolved } from "../../listing/part.ts";
import { MAX_ROW_LENGTH } from "../../quantized/formats/table.ts";
import type { SchemePreset } from "./schemes.ts";

/** The caller's choice of layers, beyond the default one. */
export interface LayerFilters {
  /** Takes these weights too. */
  readonly include?: (name: string) => boolean;
  /** Leaves these as they are. */
  readonly keep?: (name: string) => boolean;
}

/** A tensor of two axes or more, or one expert's part of a stack. */
export interface LayerCandidate {
  /** Its name in the result. */
  readonly name: string;
  /** The input's tensor that it is, or that it is a part of. */
  readonly stored: string;
  readonly expression: Unresolved;
  /** Absent if the loader's model is not known to have it. */
  readonly kind: LayerKind | undefined;
  /** The names of its layers after loading. */
  readonly loaded: readonly string[];
  /** Shared by the layers that a loader needs either all quantized or all unquantized. */
  readonly group: string;
  /** Why the loader does not take it quantized, beyond its kind. */
  readonly obstacle?: string;
}

/** The candidates to quantize, and the others with the reason for leaving each. */
export interface ChosenLayers {
  readonly chosen: readonly LayerCandidate[];
  readonly left: ReadonlyMap<LayerCandidate, string>;
}

export const KEPT = "kept as asked";
export const MISFIT = "widths that do not fit the scheme";

const NEVER_TAKEN: Partial<Record<LayerKind, string>> = {
  embedding: "embeddings",
  other: "no linear layers",
  transposed: "stored transposed, as GPT-2's layers are, which no loader takes quantized",
  tied: "shared between layers",
  head: "heads that were not tried",
};
/** The kinds that are left unless the user includes them. */
const OPTIONAL: Partial<Record<LayerKind, string>> = {
  router: "routers",
  tower: "vision and audio towers",
  outer: "outside the numbered blocks",
};

/** The tensors that may be layers. A buffer of integers, such as `position_ids`, is not one. */
export function matricesAmong(tensors: ReadonlyMap<string, Unresolved>): [string, Unresolved][] {
  return [...tensors].filter(([name, { dtype, shape }]) =>
    shape.length >= 2 && (isWideFloat(dtype) || name.endsWith(".weight"))
  );
}

/** Including one layer of a group takes all of it, and leaving one leaves all of it. */
export function chooseLayers(
  candidates: readonly LayerCandidate[],
  scheme: SchemePreset,
  { include, keep }: LayerFilters,
): ChosenLayers {
  const matches = (test: LayerFilters["keep"], { name, stored }: LayerCandidate): boolean =>
    test !== undefined && (test(name) || (stored !== name && test(stored)));
  const included = new Set(candidates.filter((candidate) => matches(include, candidate)).map(({ group }) => group));
  const left = new Map<LayerCandidate, string>();
  for (const candidate of candidates) {
    const reason = matches(keep, candidate) ? KEPT : whyLeft(candidate, scheme, included.has(candidate.group));
    if (reason) left.set(candidate, reason);
  }
  const leftGroups = new Set(left.keys().map(({ group }) => group));
  for (const candidate of candidates) {
    if (left.has(candidate) || !leftGroups.has(candidate.group)) continue;
    left.set(candidate, "a loader joins them with a layer that is left");
  }
  return { chosen: candidates.filter((candidate) => !left.has(candidate)), left };
}

function whyLeft(candidate: LayerCandidate, scheme: SchemePreset, isIncluded: boolean): string | undefined {
  const { name, kind, expression: { dtype, shape, byteLength }, obstacle } = candidate;
  if (kind === undefined) return shape.length > 2 ? NEVER_TAKEN.other : "not known as layers of this type";
  const reason = NEVER_TAKEN[kind] ?? (isIncluded ? undefined : OPTIONAL[kind]) ?? obstacle;
  if (reason) return reason;
  if (shape.length > 2 || !name.endsWith(".weight") || !isWideFloat(dtype) || byteLength === 0) {
    return NEVER_TAKEN.other;
  }
  return fitsWidth(candidate, scheme) ? undefined : MISFIT;
}

/** Whether a matrix's rows are whole groups of the scheme. */
export function fitsWidth({ expression: { shape } }: LayerCandidate, scheme: SchemePreset): boolean {
  const group = scheme.group ?? scheme.rotationSizes?.at(-1) ?? 1;
  return shape[1] % group === 0 && shape[1] <= MAX_ROW_LENGTH;
}
