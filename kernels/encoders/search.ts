// The search for the scale and the minimum of a group of values, which are to become `scale * code - minimum`.
//
// Four groups are searched at once, one in each lane. Their values are first made integers of 16 bits, two to a lane, so
// that one instruction takes eight. A trial rounds them to some grid, and adds up three sums over the codes. The weighted
// squared error of those codes follows from the sums, for any scale and minimum, and so does the pair with the least.
import { splat16, splat32 } from "../constants";
import { clamped, inverses, MAGIC, transposeGroups } from "./vectors";

// The state of four groups. Each vector up to `SCALES` has a lane for each group.
/** A value is `origin + unit * integer`. */
const ORIGINS: usize = 0;
const UNITS: usize = 16;
/** The sums of the weights, and of the weighted integers. */
const WEIGHT_SUMS: usize = 32;
const INTEGER_SUMS: usize = 48;
/** The best that has been found. */
export const SCALES: usize = 64;
export const MINIMA: usize = 80;
/** Vectors of integers, each followed by one of their weights. */
const PAIRS: usize = 96;
export const STATE_BYTES: usize = PAIRS + 512;

const LARGEST_INTEGER: f32 = 32767;
/** The sums of a group fit their lanes with weights up to this. */
const LARGEST_WEIGHT: f32 = 63;
/** A smaller group is taken to be this large. That is far below the least step that a block can have. */
const LEAST_EXTENT: f32 = 1e-12;
/** A group is taken to be at least this share of its largest magnitude wide, which bounds the integer for zero. */
const LEAST_SHARE: f32 = 1 / 1024.0;

/** The grids that are tried for a group. Twice as many lower the error by another 0.3%. */
const TRIALS: f32 = 12;
/** In codes. */
const REACH: f32 = 0.8;

// The sums of the last trial, over the weight times: the code, its square, and the code times the integer.
let codeSums = f32x4.splat(0);
let squareSums = f32x4.splat(0);
let productSums = f32x4.splat(0);

/** The low halves of the lanes of `a` and `b`, side by side in each lane. */
function paired(a: v128, b: v128): v128 {
  return v128.shuffle<u16>(a, b, 0, 8, 2, 10, 4, 12, 6, 14);
}

/**
 * Takes four groups of `count` F32 values. With a minimum, the integers go from 0 for the least value, or for zero if that
 * is less. Without one, they are proportional to the values, and the one of the largest magnitude is negative.
 * A value's weight is its magnitude plus the group's root mean square, since large weights matter more to a model.
 */
export function prepare(state: usize, from: usize, count: usize, hasMinimum: bool): void {
  const start = state + PAIRS;
  const end = start + count * 16;
  transposeGroups(start, from, count * 4);
  const zero = splat32(0);
  let least = zero;
  let greatest = v128.load(start);
  let squares = zero;
  for (let at = start; at < end; at += 32) {
    const a = v128.load(at);
    const b = v128.load(at, 16);
    least = f32x4.pmin(least, f32x4.pmin(a, b));
    greatest = f32x4.pmax(greatest, f32x4.pmax(a, b));
    squares = f32x4.add(squares, f32x4.add(f32x4.mul(a, a), f32x4.mul(b, b)));
  }
  const leastExtent = f32x4.splat(LEAST_EXTENT);
  const largest = f32x4.pmax(leastExtent, f32x4.pmax(f32x4.neg(least), greatest));
  const origins = hasMinimum ? least : zero;
  const extents = hasMinimum
    ? f32x4.pmax(f32x4.mul(largest, f32x4.splat(LEAST_SHARE)), f32x4.sub(greatest, least))
    : v128.bitselect(f32x4.neg(largest), largest, f32x4.eq(greatest, largest));
  const factors = f32x4.div(f32x4.splat(LARGEST_INTEGER), extents);
  const typical = f32x4.pmax(leastExtent, f32x4.sqrt(f32x4.div(squares, f32x4.splat(count as f32))));
  const weighing = f32x4.div(f32x4.splat(LARGEST_WEIGHT), f32x4.add(largest, typical));
  const magic = splat32(MAGIC);
  const ones = splat16(1);
  let weightSums = zero;
  let integerSums = zero;
  for (let at = start; at < end; at += 32) {
    const a = v128.load(at);
    const b = v128.load(at, 16);
    const integers = paired(
      f32x4.add(f32x4.mul(f32x4.sub(a, origins), factors), magic),
      f32x4.add(f32x4.mul(f32x4.sub(b, origins), factors), magic),
    );
    const weights = paired(
      f32x4.add(f32x4.mul(f32x4.add(f32x4.abs(a), typical), weighing), magic),
      f32x4.add(f32x4.mul(f32x4.add(f32x4.abs(b), typical), weighing), magic),
    );
    v128.store(at, integers);
    v128.store(at, weights, 16);
    weightSums = i32x4.add(weightSums, i32x4.dot_i16x8_s(weights, ones));
    integerSums = i32x4.add(integerSums, i32x4.dot_i16x8_s(weights, integers));
  }
  v128.store(state, origins, ORIGINS);
  v128.store(state, f32x4.div(extents, f32x4.splat(LARGEST_INTEGER)), UNITS);
  v128.store(state, f32x4.convert_i32x4_s(weightSums), WEIGHT_SUMS);
  v128.store(state, f32x4.convert_i32x4_s(integerSums), INTEGER_SUMS);
}

/** Numbers of codes, with 8 bits after the point, in both halves of each lane. */
function fixedPoint(codes: v128): v128 {
  const bound = f32x4.splat(LARGEST_INTEGER);
  const bits = f32x4.add(clamped(f32x4.mul(codes, f32x4.splat(256)), f32x4.neg(bound), bound), splat32(MAGIC));
  return paired(bits, bits);
}

/** Sets the sums for a grid on which the integer 0 lies at the code `starts`, and the largest `spans` codes further. */
function trial(state: usize, count: usize, spans: v128, starts: v128, lowest: v128, highest: v128): void {
  const factors = fixedPoint(spans);
  const offsets = fixedPoint(f32x4.add(starts, f32x4.splat(0.5)));
  let sums = i32x4.splat(0);
  let squares = sums;
  let products = sums;
  for (const end = state + count * 16; state < end; state += 64) {
    const first = v128.load(state, PAIRS);
    const second = v128.load(state, PAIRS + 32);
    const a = codesOf(first, factors, offsets, lowest, highest);
    const b = codesOf(second, factors, offsets, lowest, highest);
    const weightedA = i16x8.mul(a, v128.load(state, PAIRS + 16));
    const weightedB = i16x8.mul(b, v128.load(state, PAIRS + 48));
    sums = i16x8.add(sums, i16x8.add(weightedA, weightedB));
    squares = i32x4.add(squares, i32x4.add(i32x4.dot_i16x8_s(weightedA, a), i32x4.dot_i16x8_s(weightedB, b)));
    products = i32x4.add(
      products,
      i32x4.add(i32x4.dot_i16x8_s(weightedA, first), i32x4.dot_i16x8_s(weightedB, second)),
    );
  }
  codeSums = f32x4.convert_i32x4_s(i32x4.extadd_pairwise_i16x8_s(sums));
  squareSums = f32x4.convert_i32x4_s(squares);
  productSums = f32x4.convert_i32x4_s(products);
}

function codesOf(integers: v128, factors: v128, offsets: v128, lowest: v128, highest: v128): v128 {
  const codes = i16x8.shr_s(i16x8.add_sat_s(i16x8.q15mulr_sat_s(integers, factors), offsets), 8);
  return i16x8.min_s(i16x8.max_s(codes, lowest), highest);
}

/** By how much the error of the last trial's codes, as `step * code + base`, is less than that of zeros. In integers. */
function gainOf(state: usize, steps: v128, bases: v128): v128 {
  const crossed = f32x4.mul(bases, codeSums);
  const products = f32x4.sub(productSums, crossed);
  const ofSteps = f32x4.sub(f32x4.add(products, products), f32x4.mul(steps, squareSums));
  const integers = v128.load(state, INTEGER_SUMS);
  const ofBases = f32x4.sub(f32x4.add(integers, integers), f32x4.mul(bases, v128.load(state, WEIGHT_SUMS)));
  return f32x4.add(f32x4.mul(steps, ofSteps), f32x4.mul(bases, ofBases));
}

/** The base that suits `steps` best, for the last trial's codes. */
function basesFor(state: usize, steps: v128): v128 {
  return f32x4.div(
    f32x4.sub(v128.load(state, INTEGER_SUMS), f32x4.mul(steps, codeSums)),
    v128.load(state, WEIGHT_SUMS),
  );
}

/** The lanes in which a gain is higher than the best by more than the noise of rounding, so that a tie keeps the first. */
function beats(gains: v128, best: v128): v128 {
  return f32x4.gt(gains, f32x4.mul(best, f32x4.splat(1.000001)));
}

/** Finds the scale and the minimum of each group, for codes from 0 to `top`. No minimum is negative. */
export function searchWithMinima(state: usize, top: u32): void {
  const zero = splat32(0);
  const highest = splat16(top);
  const weightSums = v128.load(state, WEIGHT_SUMS);
  const integerSums = v128.load(state, INTEGER_SUMS);
  const origins = v128.load(state, ORIGINS);
  const units = v128.load(state, UNITS);
  const highestBases = f32x4.div(f32x4.neg(origins), units);
  let bestGains = zero;
  let bestSteps = zero;
  let bestBases = zero;
  // The first trial puts the extremes on the first and the last code. The others move each of them by up to `REACH`, in
  // pairs that are spread evenly by the golden ratio. The best grids are a little wider than the values, on average.
  const inset = (top as f32) / 75;
  for (let i: f32 = 0; i < TRIALS; i++) {
    const turn = i * 0.618034;
    const start: f32 = i == 0 ? 0 : inset + REACH * ((2 * i - 1) / (TRIALS - 1) - 1);
    const end: f32 = (top as f32) + (i == 0 ? 0 : REACH * (2 * (turn - floor(turn)) - 1) - inset);
    trial(state, 32, f32x4.splat(end - start), f32x4.splat(start), zero, highest);
    const moment = f32x4.mul(weightSums, squareSums);
    const spread = f32x4.sub(moment, f32x4.mul(codeSums, codeSums));
    const shared = f32x4.sub(f32x4.mul(weightSums, productSums), f32x4.mul(integerSums, codeSums));
    // If all codes are equal, the spread is only what rounding has left of it.
    const isSpread = f32x4.gt(spread, f32x4.mul(moment, f32x4.splat(1e-6)));
    let steps = v128.and(f32x4.pmax(zero, f32x4.div(shared, spread)), isSpread);
    let bases = basesFor(state, steps);
    const isAboveZero = f32x4.gt(bases, highestBases);
    if (v128.any_true(isAboveZero)) {
      const products = f32x4.sub(productSums, f32x4.mul(highestBases, codeSums));
      steps = v128.bitselect(f32x4.pmax(zero, f32x4.mul(products, inverses(squareSums))), steps, isAboveZero);
      bases = f32x4.pmin(bases, highestBases);
    }
    const gains = gainOf(state, steps, bases);
    const isBetter = beats(gains, bestGains);
    bestGains = v128.bitselect(gains, bestGains, isBetter);
    bestSteps = v128.bitselect(steps, bestSteps, isBetter);
    bestBases = v128.bitselect(bases, bestBases, isBetter);
  }
  v128.store(state, f32x4.mul(bestSteps, units), SCALES);
  const minima = f32x4.neg(f32x4.add(origins, f32x4.mul(bestBases, units)));
  // A minimum of less than one integer is noise.
  v128.store(state, v128.and(minima, f32x4.gt(minima, units)), MINIMA);
}

/** Finds the scale of each group of 16, for codes from -32 to 31. The largest magnitude goes to -32, then from -32.8 to -28. */
export function searchScales(state: usize): void {
  const zero = splat32(0);
  const lowest = splat16(0xffe0);
  const highest = splat16(31);
  let bestGains = zero;
  let bestSteps = zero;
  for (let i: f32 = 0; i < TRIALS; i++) {
    trial(state, 16, f32x4.splat(i == 0 ? 32 : 33.3 - i * 0.47), zero, lowest, highest);
    const steps = f32x4.div(productSums, f32x4.pmax(f32x4.splat(1), squareSums));
    const gains = f32x4.mul(steps, productSums);
    const isBetter = beats(gains, bestGains);
    bestGains = v128.bitselect(gains, bestGains, isBetter);
    bestSteps = v128.bitselect(steps, bestSteps, isBetter);
  }
  v128.store(state, f32x4.mul(bestSteps, v128.load(state, UNITS)), SCALES);
}

/**
 * Replaces each scale by a multiple of `scaleUnit`, and each minimum by one of `minimumUnit`, as the number of those.
 * It tries the multiples on both sides, since the nearest may clip values or suit the minimum badly.
 */
export function settleWithMinima(state: usize, top: u32, scaleUnit: f32, minimumUnit: f32): void {
  const zero = splat32(0);
  const highest = splat16(top);
  const most = f32x4.splat(63);
  const units = v128.load(state, UNITS);
  const stepUnits = f32x4.div(f32x4.splat(scaleUnit), units);
  const baseUnits = f32x4.div(f32x4.splat(minimumUnit), units);
  const zeroAt = f32x4.div(f32x4.neg(v128.load(state, ORIGINS)), units);
  const exactScales = f32x4.mul(v128.load(state, SCALES), inverses(f32x4.splat(scaleUnit)));
  const exactMinima = f32x4.mul(v128.load(state, MINIMA), inverses(f32x4.splat(minimumUnit)));
  // A change of the scale turns the grid about its middle if the minimum changes by this much for each unit.
  const lever = f32x4.mul(f32x4.splat(scaleUnit * (top as f32) / 2), inverses(f32x4.splat(minimumUnit)));
  let bestGains = f32x4.splat(-Infinity);
  for (let i = 0; i < 4; i++) {
    const scales = clamped(f32x4.add(f32x4.floor(exactScales), f32x4.splat((i >> 1) as f32)), zero, most);
    const centered = f32x4.add(exactMinima, f32x4.mul(f32x4.sub(scales, exactScales), lever));
    const minima = clamped(f32x4.add(f32x4.floor(centered), f32x4.splat((i & 1) as f32)), zero, most);
    const steps = f32x4.mul(scales, stepUnits);
    const bases = f32x4.sub(zeroAt, f32x4.mul(minima, baseUnits));
    const perInteger = inverses(steps);
    const spans = f32x4.mul(perInteger, f32x4.splat(LARGEST_INTEGER + 1));
    trial(state, 32, spans, f32x4.mul(f32x4.neg(bases), perInteger), zero, highest);
    const gains = gainOf(state, steps, bases);
    const isBetter = f32x4.gt(gains, bestGains);
    bestGains = v128.bitselect(gains, bestGains, isBetter);
    v128.store(state, v128.bitselect(scales, v128.load(state, SCALES), isBetter), SCALES);
    v128.store(state, v128.bitselect(minima, v128.load(state, MINIMA), isBetter), MINIMA);
  }
}

/** The same for groups of 16 without a minimum, whose scales are from -128 to 127 units. */
export function settleScales(state: usize, scaleUnit: f32): void {
  const zero = splat32(0);
  const stepUnits = f32x4.div(f32x4.splat(scaleUnit), v128.load(state, UNITS));
  const exact = f32x4.mul(v128.load(state, SCALES), inverses(f32x4.splat(scaleUnit)));
  const outwards = v128.bitselect(exact, f32x4.splat(1), i32x4.splat(0x80000000));
  // Values that are nearly equal lose most by this rounding, and may do far better with a larger scale and smaller codes.
  const flat = f32x4.mul(v128.load(state, WEIGHT_SUMS), f32x4.splat(-0.9 * LARGEST_INTEGER));
  const trials: f32 = v128.any_true(f32x4.lt(v128.load(state, INTEGER_SUMS), flat)) ? TRIALS : 2;
  let bestGains = f32x4.splat(-Infinity);
  for (let i: f32 = 0; i < trials; i++) {
    const multiples = f32x4.add(f32x4.trunc(exact), f32x4.mul(outwards, f32x4.splat(i)));
    const scales = clamped(multiples, f32x4.splat(-128), f32x4.splat(127));
    const steps = f32x4.mul(scales, stepUnits);
    trial(state, 16, f32x4.mul(inverses(steps), f32x4.splat(LARGEST_INTEGER + 1)), zero, splat16(0xffe0), splat16(31));
    const gains = gainOf(state, steps, zero);
    const isBetter = f32x4.gt(gains, bestGains);
    bestGains = v128.bitselect(gains, bestGains, isBetter);
    v128.store(state, v128.bitselect(scales, v128.load(state, SCALES), isBetter), SCALES);
  }
}
