// Finds the quantized blocks that a decoded tensor still stands for, so that they can be written without decoding.

import { repackedMxfp4 } from "../../formats/gguf/encode.ts";
import { GGML_TYPES } from "../../formats/gguf/types.ts";
import {
  type Deferred,
  forEachStored,
  handedOut,
  isCut,
  isDecoded,
  type Part,
  type Stored,
  type Unresolved,
} from "../../listing/part.ts";
import { isGptOssCodes } from "../../quantized/formats/floats.ts";
import { sliceOf } from "../../tensor/expression.ts";
import { regionOfSpecs, type SliceSpec } from "../../tensor/region.ts";
import type { PlannedTensor } from "./plan.ts";

/** `values` without the references and the casts around it. It stops at a weight that a selection has decoded. */
function innermost(values: Unresolved): Unresolved {
  // F16 lacks the range of the scales.
  if (values.kind === "cast") return values.dtype === "F16" ? values : innermost(values.inputs[0]);
  if (values.kind !== undefined) return values;
  const reference = values as Partial<Deferred>;
  const isWhole = !("origin" in values) || !(isCut(values as Part) || isDecoded(values as Part));
  return reference.expression && isWhole && !handedOut(reference) ? innermost(reference.expression) : values;
}

/** For a stack of gpt-oss that has been decoded and not changed: its `outputs` in GGUF's MXFP4. */
export function mxfp4Behind(values: Unresolved, outputs: SliceSpec): PlannedTensor["blocks"] {
  const part = innermost(values) as Part;
  if (!("origin" in part) || !isDecoded(part) || isCut(part) || handedOut(part)) return undefined;
  const { origin: codes } = part;
  if (!isGptOssCodes(codes)) return undefined;
  const members = new Set<Stored>();
  forEachStored(part, (stored) => members.add(stored));
  const scales = members.values().find((stored) => stored !== codes)!;
  const taken = (tensor: Unresolved): Unresolved => sliceOf(tensor, regionOfSpecs(tensor.shape, [null, outputs]));
  return { type: "MXFP4", data: repackedMxfp4(taken(codes), taken(scales), scales.name) };
}

/** For a tensor of a GGUF file that is decoded as it is read: its blocks. */
export function ggufBlocksBehind(values: Unresolved): PlannedTensor["blocks"] {
  const decoding = innermost(values);
  if (decoding.kind !== "apply") return undefined;
  const settings = String([decoding.kernel, ...decoding.numbers]);
  const type = GGML_TYPES.values().find(({ decoder }) => String(decoder) === settings);
  // The one type that takes a further step is NVFP4, for the scale of the whole tensor.
  return type ? { type: type.name, data: decoding.inputs[0] } : { type: "NVFP4", data: decoding };
}
