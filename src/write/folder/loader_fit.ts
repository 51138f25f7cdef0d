// Adjusts a cast or dequantized model to what transformers expects of its architecture, which a selection does not
// know.

import type { Architecture } from "../../architectures/architecture.ts";
import { architectureOf } from "../../architectures/lookup.ts";
import { restack } from "../../architectures/stacks.ts";
import { type Dtype, FACTS } from "../../format/dtype.ts";
import type { ByName } from "../../format/entries.ts";
import { explain } from "../../format/errors.ts";
import {
  handedOut,
  isDecoded,
  isStored,
  originOf,
  type Part,
  partFrom,
  resolve,
  storedOf,
} from "../../listing/part.ts";
import { contentsOf, ModelSource } from "../../model/model_source.ts";
import { groupingOf, weightOf } from "../../model/weights.ts";
import { readConfig } from "../../open/home/beside.ts";
import { SECTION_KEY } from "../../quantized/settings.ts";
import { castOf, firstLeafOf } from "../../tensor/expression.ts";
import { editOf } from "./changes.ts";

/** An adjusted model, with the names of the tensors that were changed. */
export interface AdjustedModel {
  readonly model: ModelSource;
  readonly names: readonly string[];
}

async function architectureBeside(model: ModelSource, signal?: AbortSignal): Promise<Architecture | undefined> {
  return await architectureOf(await readConfig(contentsOf(model).catalog, signal));
}

/**
 * Undoes the cast of the tensors that transformers keeps in F32 whatever the model's dtype, such as a router's bias.
 */
export async function withF32Kept(model: ModelSource, signal?: AbortSignal): Promise<AdjustedModel> {
  const { catalog, parts } = contentsOf(model);
  const isNarrowed = parts.values().some((part) => unroundedOf(part));
  const architecture = isNarrowed ? await architectureBeside(model, signal) : undefined;
  if (!architecture) return { model, names: [] };
  const grouping = groupingOf(catalog);
  const tests = new Map<Dtype, (name: string) => boolean>();
  const kept = new Map<string, Part>();
  for (const [name, part] of parts) {
    if (!tests.has(part.dtype)) tests.set(part.dtype, architecture.keepsInF32(part.dtype));
    const isQuantized = weightOf(part, grouping) || grouping.parameters.has(originOf(part));
    const unrounded = !isQuantized && tests.get(part.dtype)!(name) && unroundedOf(part);
    if (unrounded) kept.set(name, unrounded);
  }
  if (kept.size === 0) return { model, names: [] };
  return { model: new ModelSource(catalog, new Map([...parts, ...kept])), names: [...kept.keys()] };
}

/** If `part` is narrowed from F32 or F64, or is decoded to a narrow float: the same part in F32. */
function unroundedOf(part: Part): Part | undefined {
  const isWide = ({ dtype }: { dtype: Dtype }): boolean => dtype === "F32" || dtype === "F64";
  if (FACTS[part.dtype].kind !== "float" || isWide(part) || handedOut(part)) return undefined;
  if (isStored(part)) {
    // A computed model has its cast inside the stored tensor.
    const computed = part.expression && resolve(part);
    if (computed?.kind !== "cast" || !isWide(firstLeafOf(computed))) return undefined;
    return storedOf(part.name, castOf(computed.inputs[0], "F32", computed), part.listing);
  }
  const cast = part.expression;
  if (cast.kind !== "cast") return undefined;
  const [input] = cast.inputs;
  const before = input as Part;
  if (before.dtype === "F32") return before;
  const isDecodedHere = isDecoded(part) && !isDecoded(before);
  return isWide(before) || isDecodedHere ? partFrom(part, castOf(before, "F32", cast)) : unroundedOf(before);
}

/**
 * Stacks the experts of a dequantized model, for architectures that store them separately only when they are quantized.
 */
export async function withExpertsStacked(model: ModelSource, signal?: AbortSignal): Promise<AdjustedModel> {
  const { catalog, parts } = contentsOf(model);
  const edit = parts.keys().some((name) => name.includes(".experts.0.")) ? editOf(model, { notes: [] }) : {};
  const isPlain = edit.isDequantized && !edit.values?.[SECTION_KEY];
  const architecture = isPlain ? await architectureBeside(model, signal) : undefined;
  if (!architecture) return { model, names: [] };
  try {
    const stacked = restackParts(parts, architecture);
    const names = stacked.keys().filter((name) => !parts.has(name)).toArray();
    return { model: names.length > 0 ? new ModelSource(catalog, stacked) : model, names };
  } catch (error) {
    throw explain("dequantize", error, catalog);
  }
}

/** `parts` with the experts of each stack as one part. Throws a `Fault`. */
export function restackParts(parts: ByName<Part>, architecture: Architecture): Map<string, Part> {
  return new Map(
    Array.from(
      restack<Part>(new Map(parts), architecture),
      ([name, stack]) => [name, stack.kind === undefined ? stack : partFrom(firstLeafOf(stack), stack)],
    ),
  );
}
