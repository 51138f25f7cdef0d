import type { Resolved } from "../engine/source.ts";
import { type Description, frozenShape } from "../format/shape.ts";
import { simplify } from "../tensor/evaluate.ts";
import { bytesAt, type Expression, firstLeafOf, mapInputs, type Operation } from "../tensor/expression.ts";
import { composeRegions, type Region, wholeRegion } from "../tensor/region.ts";
import { currentBytes, isDetached, type Tensor } from "../tensor/tensor.ts";
import type { Stored } from "./listing.ts";

/** What the header says of a tensor. */
export interface TensorInfo extends Description {
  /** Its name in this model or selection. */
  readonly name: string;
  /** The size of its bytes. */
  readonly byteLength: number;
  /** The file that holds it, if there is one. */
  readonly path?: string;
  /** Where it starts, counted from the start of that file. Absent once it is sliced or cast. */
  readonly byteOffset?: number;
}

/** One tensor of a model or a selection. Its first leaf is the stored tensor that it stands for. */
export type Part = Expression<Stored>;

/** Whether the axes of an operation are its own, and not those of its first input. */
export function isNewShape({ kind }: Part): boolean {
  return kind === "apply" || kind === "view" || kind === "literal";
}

/** The region that `part` covers of its stored tensor, or of the values that were decoded from that. */
export function regionOf(part: Part): Region {
  if (part.kind === undefined || isNewShape(part)) return wholeRegion(part.shape);
  const outer = regionOf(part.inputs[0]);
  return part.kind === "slice" ? composeRegions(outer, part.region) : outer;
}

/** Whether `part` gives the values of a quantized weight, and no longer its codes. */
export function isDecoded(part: Part): boolean {
  return part.kind !== undefined &&
    (part.kind === "apply" || (part.kind === "cast" && part.isDecoded) ||
      isDecoded(part.inputs[0]));
}

/** What `Stored.tensor` is to a stored tensor. It is kept apart, because an operation must stay plain data. */
const editable = new WeakMap<Operation<Stored>, Tensor>();

/** What a user has been given of `part` and may have edited. Edits leave with a buffer that is transferred. */
export function handedOut(part: Part): Tensor | undefined {
  const tensor = part.kind === undefined ? part.tensor : editable.get(part);
  return tensor && !isDetached(tensor) ? tensor : undefined;
}

/** Makes `tensor` the source of `part` from now on. */
export function setHandedOut(part: Part, tensor: Tensor): void {
  if (part.kind === undefined) part.tensor = tensor;
  else editable.set(part, tensor);
}

/** Binds `part` to its sources as of now. */
export function resolve(part: Part): Resolved {
  return simplify(withSources(part));
}

function withSources(part: Part): Resolved {
  const tensor = handedOut(part);
  if (tensor) return bytesAt(currentBytes(tensor), 0, part);
  return part.kind === undefined ? part.expression ?? part : mapInputs(part, withSources);
}

/** `part` with other stored tensors as its leaves, and with the edits that were made to it. */
export function movedTo(part: Part, storedFor: (stored: Stored) => Stored): Part {
  const moved = part.kind === undefined ? storedFor(part) : mapInputs(part, (input) => movedTo(input, storedFor));
  const tensor = handedOut(part);
  if (tensor) setHandedOut(moved, tensor);
  return moved;
}

/** The public description of `part`. */
export function infoOf(name: string, part: Part): TensorInfo {
  const { dtype, byteLength } = part;
  const shape = frozenShape(part.shape);
  const { path } = firstLeafOf(part).listing;
  const byteOffset = part.kind === undefined && !part.expression ? part.byteOffset : undefined;
  return { name, dtype, shape, byteLength, path, byteOffset };
}
