import type { Resolved } from "../engine/source.ts";
import { alignmentOf, type Dtype } from "../format/dtype.ts";
import type { ErrorCode } from "../format/errors.ts";
import { byteLengthOf, type Description } from "../format/shape.ts";
import { bytesAt, castOf } from "../tensor/expression.ts";
import { stridedAt } from "../tensor/strides.ts";
import type { Extent } from "./extent.ts";
import { corrupt, LIMITS, overLimit } from "./faults.ts";
import { PickleCall, type PickleValue } from "./pytorch/values.ts";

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
export interface UnsupportedTensor {
  readonly code: ErrorCode;
  /** Why, as words that follow "it is" in a message. */
  readonly reason: string;
  /** Set for blocks of quantized values. */
  readonly packed?: Packed;
  /** The values of those blocks, if we can decode them. */
  readonly decoded?: CompositeTensor;
  /** Set for one rank's part of a DTensor, with the whole tensor's shape and the pickled `DTensorSpec`. */
  readonly distributed?: {
    readonly local: CheckpointTensor;
    readonly shape: readonly number[];
    readonly spec: PickleValue;
  };
}

/** A tensor that is stored in blocks of quantized values. */
export interface Packed {
  /** The format's name for the blocks, such as `Q4_K`. */
  readonly type: string;
  /** The shape of the values. */
  readonly shape: readonly number[];
  /** The size of the blocks. */
  readonly byteLength: number;
}

/** A tensor that is not one strided range of a file: it is joined from several parts, or decoded from blocks. */
export interface CompositeTensor extends Description {
  /** Builds its expression. That finds and checks the parts, which may read the files. Throws a `Fault`. */
  join(): Resolved;
}

/** A tensor as the reader of a format describes it. */
export type CheckpointTensor = StoredArray | CompositeTensor | UnsupportedTensor;

export function unsupportedDtype(what: string): UnsupportedTensor {
  return { code: "unsupported-dtype", reason: `of ${what}, for which safetensors has no dtype` };
}

/** Checks that a pickled value is a size, an offset or a stride. */
export function toSize(value: PickleValue | undefined): number {
  if (typeof value === "number" && Number.isSafeInteger(value) && value >= 0) return value;
  throw corrupt("a tensor's size, stride or offset is not a whole number from 0 to 2^53 - 1");
}

/** Checks that a pickled value is a shape or strides. */
export function toSizes(given: PickleValue | undefined): number[] {
  const value = given instanceof PickleCall && given.name === "torch.Size" ? given.args[0] : given;
  if (!Array.isArray(value)) throw corrupt("a tensor's shape or strides are not a tuple");
  if (value.length > LIMITS.axes) throw overLimit("the axes of a tensor", LIMITS.axes);
  value.forEach(toSize);
  return Object.isFrozen(value) ? value as number[] : [...value] as number[];
}

/** `array` as safetensors would store it: row-major and little-endian. */
export function expressionOf(array: StoredArray): Resolved {
  const { extent, dtype, finalDtype, negated, conjugated } = array;
  const elementBytes = alignmentOf(dtype);
  // PyTorch counts F4 values in pairs.
  const isPaired = dtype === "F4";
  const stored = isPaired && array.shape.length === 0 ? [1] : array.shape;
  const shape = isPaired ? stored.with(-1, 2 * stored.at(-1)!) : stored;
  const byteLength = byteLengthOf(dtype, shape);
  const { source } = extent;
  const byteOffset = byteLength && extent.byteOffset + array.offset * elementBytes;
  const strides = stored.map((_, axis) => (array.strides[axis] ?? 1) * elementBytes);
  const bytes = stridedAt(source, byteOffset, { dtype: isPaired ? "U8" : dtype, shape: stored, byteLength }, strides);
  const form = { dtype, shape, byteLength };
  const bigEndian = array.bigEndian && elementBytes > 1;
  let values: Resolved = bytes;
  if (bigEndian || negated || conjugated || (isPaired && bytes.strided)) {
    values = { kind: "reinterpret", ...form, inputs: [bytes], bigEndian, negated, conjugated };
  } else if (isPaired) {
    values = bytesAt(source, byteOffset, form);
  }
  return finalDtype ? castOf(values, finalDtype, { saturate: false }) : values;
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
