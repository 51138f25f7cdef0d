// Reductions. Results are stored as F64 at `out`.
import { splat32 } from "./constants";

function sumOf(lanes: v128): f64 {
  return f64x2.extract_lane(lanes, 0) + f64x2.extract_lane(lanes, 1);
}

function countOf(lanes: v128): f64 {
  return (i64x2.extract_lane(lanes, 0) + i64x2.extract_lane(lanes, 1)) as f64;
}

/**
 * Stores the minimum, maximum, mean, sum of squared deviations and number of zeros of at least one F64 value. A NaN or
 * an infinity among them shows as a mean that is not finite.
 */
export function moments(from: usize, count: usize, out: usize): void {
  // Sums are taken about the first value, which keeps the variance exact enough when the mean is far from zero.
  const first = load<f64>(from);
  const origin = f64x2.splat(first);
  const zero = splat32(0);
  const padding: usize = (4 - count % 4) % 4;
  for (let i: usize = 0; i < padding; i++) store<f64>(from + (count + i) * 8, first);
  let least = origin;
  let most = origin;
  let sum = zero;
  let squares = zero;
  let zeros = zero;
  for (const end = from + count * 8; from < end; from += 32) {
    const a = v128.load(from);
    const b = v128.load(from, 16);
    least = f64x2.pmin(least, f64x2.pmin(a, b));
    most = f64x2.pmax(most, f64x2.pmax(a, b));
    zeros = i64x2.sub(zeros, i64x2.add(f64x2.eq(a, zero), f64x2.eq(b, zero)));
    const offA = f64x2.sub(a, origin);
    const offB = f64x2.sub(b, origin);
    sum = f64x2.add(sum, f64x2.add(offA, offB));
    squares = f64x2.add(squares, f64x2.add(f64x2.mul(offA, offA), f64x2.mul(offB, offB)));
  }
  const meanOffset = sumOf(sum) / (count as f64);
  const total = sumOf(squares);
  store<f64>(out, min(f64x2.extract_lane(least, 0), f64x2.extract_lane(least, 1)));
  store<f64>(out, max(f64x2.extract_lane(most, 0), f64x2.extract_lane(most, 1)), 8);
  store<f64>(out, first + meanOffset, 16);
  store<f64>(out, isFinite(total) ? max(0, total - meanOffset * sumOf(sum)) : total, 24);
  store<f64>(out, countOf(zeros) - (first == 0 ? padding as f64 : 0), 32);
}

/** Moves the finite F64 values to the front and returns their number. Stores the number of NaNs. */
export function keepFinite(from: usize, count: usize, out: usize): usize {
  let kept: usize = 0;
  let nans: usize = 0;
  for (let i: usize = 0; i < count; i++) {
    const value = load<f64>(from + i * 8);
    store<f64>(from + kept * 8, value);
    kept += isFinite(value) as usize;
    nans += isNaN(value) as usize;
  }
  store<f64>(out, nans as f64);
  return kept;
}

export function sameBytes(left: usize, right: usize, byteLength: usize): bool {
  for (let at: usize = 0; at < byteLength;) {
    let differences = i32x4.splat(0);
    for (const end = min(byteLength, at + 1024); at < end; at += 16) {
      differences = v128.or(differences, v128.xor(v128.load(left + at), v128.load(right + at)));
    }
    if (v128.any_true(differences)) return false;
  }
  return true;
}

/**
 * Compares F64 values, with NaN equal to NaN. Stores the largest and the sum of the finite differences, then how many
 * values differ, how many differences are not finite, and how many exceed `absolute + relative * |right|`. Last come
 * the sums of squares of the left values, the right ones and the differences, all where the difference is finite.
 */
export function differences(left: usize, right: usize, count: usize, absolute: f64, relative: f64, out: usize): void {
  // The second lane of an odd last element.
  store<f64>(left + count * 8, 0);
  store<f64>(right + count * 8, 0);
  // Nearly always every difference is finite, which spares half the work. Their sum shows if one was not.
  inline.always(sumDifferences(left, right, count, absolute, relative, out, false));
  if (!isFinite(load<f64>(out, 8))) inline.always(sumDifferences(left, right, count, absolute, relative, out, true));
}

function sumDifferences(
  left: usize,
  right: usize,
  count: usize,
  absolute: f64,
  relative: f64,
  out: usize,
  isCareful: bool,
): void {
  const zero = splat32(0);
  const infinity = v128.or(zero, f64x2.splat(Infinity));
  const magnitude = v128.or(zero, i64x2.splat(i64.MAX_VALUE));
  const absolutes = f64x2.splat(absolute);
  const relatives = f64x2.splat(relative);
  let most = zero;
  let sum = zero;
  let differing = zero;
  let notFinite = zero;
  let beyond = zero;
  let lefts = zero;
  let rights = zero;
  let squares = zero;
  for (let at: usize = 0; at < count * 8; at += 16) {
    let a = v128.load(left + at);
    let b = v128.load(right + at);
    let differs = f64x2.ne(a, b);
    let distance = v128.and(f64x2.sub(a, b), magnitude);
    let within = f64x2.le(distance, f64x2.add(absolutes, f64x2.mul(relatives, v128.and(b, magnitude))));
    if (isCareful) {
      const finite = f64x2.lt(distance, infinity);
      differs = v128.and(differs, v128.or(f64x2.eq(a, a), f64x2.eq(b, b)));
      within = v128.and(within, finite);
      notFinite = i64x2.sub(notFinite, v128.andnot(differs, finite));
      distance = v128.and(distance, finite);
      a = v128.and(a, finite);
      b = v128.and(b, finite);
    }
    most = f64x2.pmax(most, distance);
    sum = f64x2.add(sum, distance);
    lefts = f64x2.add(lefts, f64x2.mul(a, a));
    rights = f64x2.add(rights, f64x2.mul(b, b));
    squares = f64x2.add(squares, f64x2.mul(distance, distance));
    differing = i64x2.sub(differing, differs);
    beyond = i64x2.sub(beyond, v128.andnot(differs, within));
  }
  store<f64>(out, max(f64x2.extract_lane(most, 0), f64x2.extract_lane(most, 1)));
  store<f64>(out, sumOf(sum), 8);
  store<f64>(out, countOf(differing), 16);
  store<f64>(out, countOf(notFinite), 24);
  store<f64>(out, countOf(beyond), 32);
  store<f64>(out, sumOf(lefts), 40);
  store<f64>(out, sumOf(rights), 48);
  store<f64>(out, sumOf(squares), 56);
}
