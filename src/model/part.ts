import { type Description, frozenShape } from "../format/shape.ts";
import type { Cast } from "../tensor/cast.ts";
import type { Region } from "../tensor/region.ts";
import type { Stored } from "./source.ts";
import type { Blocks } from "./weights/blocks.ts";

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

/** A scale tensor, and how it covers its weight. */
export interface ScaleLink extends Blocks {
  readonly stored: Stored;
}

/** A stored tensor that is sliced, scaled or cast as it is read. */
export interface Derived extends Description {
  readonly byteLength: number;
  readonly stored: Stored;
  readonly region: Region | undefined;
  readonly scale: ScaleLink | undefined;
  /** Whether it was a quantized weight's codes, and now gives the values. */
  readonly isDecoded: boolean;
  readonly casts: readonly Cast[];
}

/** One tensor of a model or a selection. */
export type Part = Stored | Derived;

/** `part` in the form that can be changed further. */
export function toDerived(part: Part): Derived {
  if ("stored" in part) return part;
  const { dtype, shape, byteLength } = part;
  return { dtype, shape, byteLength, stored: part, region: undefined, scale: undefined, isDecoded: false, casts: [] };
}

/** The stored tensor behind `part`. */
export function storedOf(part: Part): Stored {
  return "stored" in part ? part.stored : part;
}

/** The public description of `part`. */
export function infoOf(name: string, part: Part): TensorInfo {
  const { dtype, byteLength } = part, shape = frozenShape(part.shape), { path } = storedOf(part).store;
  return {
    name,
    dtype,
    shape,
    byteLength,
    path,
    byteOffset: "stored" in part || part.source ? undefined : part.byteOffset,
  };
}
