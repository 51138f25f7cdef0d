import { alignmentOf, type Dtype } from "../../format/dtype.ts";
import type { ErrorCode } from "../../format/errors.ts";
import type { Extent } from "./extent.ts";
import { corrupt, LIMITS, overLimit } from "./faults.ts";
import type { Value } from "./values.ts";

/** How a checkpoint stores a tensor. Sizes count elements, and a pair of F4 values is one. */
export interface StoredArray {
  readonly extent: Extent;
  readonly dtype: Dtype;
  readonly shape: readonly number[];
  readonly strides: readonly number[];
  readonly offset: number;
  readonly bigEndian: boolean;
  /** PyTorch's lazy negation and conjugation. */
  readonly negated?: boolean;
  readonly conjugated?: boolean;
  /** What it is cast to on loading, for devices that save through another dtype. */
  readonly finalDtype?: Dtype;
}

/** A tensor that safetensors cannot represent. */
export interface Unsupported {
  readonly code: ErrorCode;
  /** Completes "it is". */
  readonly reason: string;
}

/** A tensor of a checkpoint. */
export type Found = StoredArray | Unsupported;

export function unsupportedDtype(what: string): Unsupported {
  return { code: "unsupported-dtype", reason: `of ${what}, for which safetensors has no dtype` };
}

/** Checks that a pickled value is a size, an offset or a stride. */
export function toSize(value: Value | undefined): number {
  if (typeof value === "number" && Number.isSafeInteger(value) && value >= 0) return value;
  throw corrupt("a tensor's size, stride or offset is not a whole number from 0 to 2^53 - 1");
}

/** Checks that a pickled value is a shape or strides. */
export function toSizes(value: Value | undefined): number[] {
  if (!Array.isArray(value)) throw corrupt("a tensor's shape or strides are not a tuple");
  if (value.length > LIMITS.axes) throw overLimit("the axes of a tensor", LIMITS.axes);
  return value.map(toSize);
}

/** The strides of dense elements whose axes lie in `order`, outermost first. */
export function denseStrides(shape: readonly number[], order: readonly number[]): number[] {
  const strides = shape.map(() => 0);
  order.reduceRight((stride, axis) => (strides[axis] = stride) * shape[axis], 1);
  return strides;
}

/** Checks that every element of `array` lies in its extent. */
export function checkBounds<T extends StoredArray>(array: T): T {
  const { extent, dtype, shape, strides, offset } = array;
  if (strides.length !== shape.length) throw corrupt("a tensor's shape and strides differ in length");
  const end = shape.reduce((last, length, axis) => last + (length - 1) * strides[axis], offset + 1) *
    alignmentOf(dtype);
  if (shape.includes(0) || end <= extent.byteLength) return array;
  throw corrupt(`a tensor needs ${end} bytes of a storage that has ${extent.byteLength}`);
}
