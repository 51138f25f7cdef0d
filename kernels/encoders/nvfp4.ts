// NVFP4: E2M1 codes, with a scale in FP8 for each 16 values. A value is `code * scale / tensorScale`.
//
// The codes have a gap between 4 and 6, so the scale that takes a group's largest magnitude to 6 is often not the best.
// The FP8 values around it are tried, for four groups at once, one in each lane. Both kernels refuse what is not finite.
import { splat32 } from "../constants";
import { packNibbles } from "./quantize";
import { roundStochastically } from "./stochastic";
import { clamped, F32_INFINITY, reaches, transposeGroups } from "./vectors";

const GROUP_BYTES: usize = 64;
const LARGEST_CODE: f32 = 6;
const LARGEST_SCALE: f32 = 448;
const LEAST_NORMAL_SCALE: f32 = 1 / 64.0;
const LEAST_SCALE: f32 = 1 / 512.0;
/** So many FP8 values further, the largest magnitude goes to the code 4 or below. */
const LARGER_SCALES = 5;

/** The distance from each positive value to the next one of FP8. */
function spacingsAt(values: v128): v128 {
  const powers = f32x4.pmax(v128.and(values, i32x4.splat(F32_INFINITY)), f32x4.splat(LEAST_NORMAL_SCALE));
  return f32x4.mul(powers, f32x4.splat(0.125));
}

function bounded(scales: v128): v128 {
  return clamped(scales, f32x4.splat(LEAST_SCALE), f32x4.splat(LARGEST_SCALE));
}

/** The square of the distance to the nearest code. Taking a multiple away again leaves two bits, or halves below 1. */
function squaredMiss(magnitudes: v128, factors: v128, splitter: v128, largestCode: v128): v128 {
  const values = f32x4.mul(magnitudes, factors);
  const multiples = f32x4.pmax(f32x4.mul(values, splitter), splitter);
  const misses = f32x4.sub(values, f32x4.pmin(f32x4.sub(multiples, f32x4.sub(multiples, values)), largestCode));
  return f32x4.mul(misses, misses);
}

/** The squared error of each group at `lanes` with its scale. */
function errorsOf(lanes: usize, scales: v128, splitter: v128, largestCode: v128): v128 {
  const factors = f32x4.div(f32x4.splat(1), scales);
  let sums = f32x4.splat(0);
  for (const end = lanes + 4 * GROUP_BYTES; lanes < end; lanes += 64) {
    const a = squaredMiss(v128.load(lanes), factors, splitter, largestCode);
    const b = squaredMiss(v128.load(lanes, 16), factors, splitter, largestCode);
    const c = squaredMiss(v128.load(lanes, 32), factors, splitter, largestCode);
    const d = squaredMiss(v128.load(lanes, 48), factors, splitter, largestCode);
    sums = f32x4.add(sums, f32x4.add(f32x4.add(a, b), f32x4.add(c, d)));
  }
  return f32x4.mul(sums, f32x4.mul(scales, scales));
}

/**
 * The best scales of the four groups at `from`, or of the first alone if fewer are left before `end`.
 *
 * Decoded values get their old scales again, since those leave no error, as long as the tensor's scale is the same. It
 * is, because the tensor's largest magnitude keeps the largest scale and code, and no other value can exceed that.
 */
function bestScales(from: usize, end: usize, tensorScale: f32, isStochastic: bool, lanes: usize): v128 {
  transposeGroups(lanes, from, GROUP_BYTES, from + 4 * GROUP_BYTES <= end ? GROUP_BYTES : 0);
  const mask = splat32(0x7fffffff);
  const tensorScales = f32x4.splat(tensorScale);
  let largest = f32x4.splat(0);
  for (let at = lanes; at < lanes + 4 * GROUP_BYTES; at += 32) {
    const a = f32x4.mul(v128.and(v128.load(at), mask), tensorScales);
    const b = f32x4.mul(v128.and(v128.load(at, 16), mask), tensorScales);
    v128.store(at, a);
    v128.store(at, b, 16);
    largest = i32x4.max_s(largest, i32x4.max_s(a, b));
  }
  const exact = bounded(f32x4.div(largest, f32x4.splat(LARGEST_CODE)));
  const anchors = f32x4.mul(spacingsAt(exact), f32x4.splat(8388608));
  const plain = f32x4.sub(f32x4.add(exact, anchors), anchors);
  // A smaller scale clips the largest magnitude, which stochastic rounding could not make up for.
  const mayShrink = f32x4.lt(plain, f32x4.splat(isStochastic ? 0 : LARGEST_SCALE));
  const smaller = bounded(f32x4.sub(plain, v128.and(spacingsAt(f32x4.mul(plain, f32x4.splat(0.99))), mayShrink)));

  const splitter = splat32(reinterpret<u32>(4194305 as f32));
  const largestCode = splat32(reinterpret<u32>(LARGEST_CODE));
  let best = plain;
  let leastErrors = f32x4.splat(Infinity);
  let larger = plain;
  for (let i = 0; i < LARGER_SCALES + 2; i++) {
    const scales = i > LARGER_SCALES ? smaller : larger;
    const errors = errorsOf(lanes, scales, splitter, largestCode);
    best = v128.bitselect(scales, best, f32x4.lt(errors, leastErrors));
    leastErrors = f32x4.pmin(leastErrors, errors);
    larger = f32x4.pmin(f32x4.add(larger, spacingsAt(larger)), f32x4.splat(LARGEST_SCALE));
  }
  return best;
}

/** A unit is a row, and gives the scale of each group in F32. `spare` has room for four groups. */
export function nvfp4Scales(
  to: usize,
  units: usize,
  columns: usize,
  tensorScale: f32,
  isStochastic: bool,
  from: usize,
  spare: usize,
): bool {
  const end = from + units * columns * 4;
  if (reaches(from, end - from, F32_INFINITY)) return true;
  for (; from + 4 * GROUP_BYTES <= end; from += 4 * GROUP_BYTES) {
    v128.store(to, bestScales(from, end, tensorScale, isStochastic, spare));
    to += 16;
  }
  for (; from < end; from += GROUP_BYTES) {
    v128.store32_lane(to, bestScales(from, end, tensorScale, isStochastic, spare), 0);
    to += 4;
  }
  return false;
}

/** A unit is a row, and gives its codes for those scales. The input is divided in place. */
export function nvfp4Codes(
  to: usize,
  units: usize,
  columns: usize,
  tensorScale: f32,
  isStochastic: bool,
  from: usize,
  spare: usize,
): bool {
  const end = from + units * columns * 4;
  if (reaches(from, end - from, F32_INFINITY)) return true;
  for (let at = from; at < end;) {
    v128.store(spare, f32x4.div(bestScales(at, end, tensorScale, isStochastic, spare), f32x4.splat(tensorScale)));
    const groups: usize = at + 4 * GROUP_BYTES <= end ? 4 : 1;
    for (let group: usize = 0; group < groups; group++) {
      const divisors = v128.load32_splat(spare + group * 4);
      v128.store(at, f32x4.div(v128.load(at), divisors));
      v128.store(at, f32x4.div(v128.load(at, 16), divisors), 16);
      v128.store(at, f32x4.div(v128.load(at, 32), divisors), 32);
      v128.store(at, f32x4.div(v128.load(at, 48), divisors), 48);
      at += GROUP_BYTES;
    }
  }
  if (isStochastic) {
    for (let row = from; row < end; row += columns * 4) roundStochastically(row, columns, 1, 1);
  }
  packNibbles(from, to, units * columns, false);
  return false;
}
