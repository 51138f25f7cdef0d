import { checkDtype, type Dtype, FACTS } from "./dtype.ts";
import { UsageRangeError } from "./errors.ts";
import { mustBe } from "./options.ts";
import { formatShape } from "./text.ts";

/** A tensor without its bytes. */
export interface Description<D extends Dtype = Dtype> {
  /** The element type. */
  readonly dtype: D;
  /** Elements per axis, outermost first. Empty for a scalar. */
  readonly shape: readonly number[];
}

/** The number of elements in `shape`. Infinite if the reference's 64-bit product would overflow on the way. */
export function elementCount(shape: readonly number[]): number {
  let count = 1;
  for (let axis = 0; axis < shape.length; axis++) {
    count *= shape[axis];
    if (count >= 2 ** 64) return Infinity;
  }
  return count;
}

/** The bytes that a tensor takes: a fraction if elements below one byte leave the last one partly filled. */
export function byteLengthOf(dtype: Dtype, shape: readonly number[]): number {
  return elementCount(shape) * (FACTS[dtype].bits / 8);
}

/** Throws unless a caller's `shape` is an array of numbers. */
export function checkLengths(shape: readonly number[], advice: string): void {
  if (!Array.isArray(shape)) throw mustBe("A shape", "an array of numbers", shape, advice);
  const odd = shape.findIndex((length) => typeof length !== "number");
  if (odd >= 0) throw mustBe("Each length of a shape", "a number", shape[odd]);
}

/** Checks a caller's dtype and shape, and returns the bytes that they take. */
export function checkDescription(dtype: Dtype, shape: readonly number[]): number {
  checkDtype(dtype);
  checkLengths(shape, "Write new Tensor(dtype, shape, data), or { dtype, shape, data }.");
  for (let axis = 0; axis < shape.length; axis++) {
    if (!Number.isSafeInteger(shape[axis]) || shape[axis] < 0) {
      throw new UsageRangeError(`The shape ${formatShape(shape)} must hold whole numbers from 0 to 2^53 - 1.`);
    }
  }
  const byteLength = byteLengthOf(dtype, shape);
  if (!Number.isSafeInteger(byteLength)) {
    const reason = byteLength > Number.MAX_SAFE_INTEGER ? "is too large" : "does not fill a whole number of bytes";
    throw new UsageRangeError(`${dtype} ${formatShape(shape)} ${reason}.`);
  }
  return byteLength;
}

/** `shape`, safe to hand out. Freezing an array of millions takes Bun gigabytes, so such a one is copied instead. */
export function frozenShape(shape: readonly number[]): readonly number[] {
  return shape.length <= 1024 ? Object.freeze(shape) : shape.slice();
}

/** The least multiple of `multiple` that is not below `value`. */
export function roundUp(value: number, multiple: number): number {
  return Math.ceil(value / multiple) * multiple;
}

/** The total of some sizes or counts. */
export function sumOf(values: readonly number[]): number {
  return values.reduce((sum, value) => sum + value, 0);
}
