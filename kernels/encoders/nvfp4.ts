// NVFP4: E2M1 codes, with a scale in FP8 for each 16 values. A value is `code * scale / tensorScale`.
//
// The codes have a gap between 4 and 6, so the scale that takes a group's largest magnitude to 6 is often not the best.
// Five are tried, for four groups at once, one in each lane. They are judged on magnitudes that are rounded to 8 bits, so
// that one instruction takes eight. Both kernels refuse what is not finite.
import { splat16, splat32 } from "../constants";
import { packNibbles } from "./quantize";
import { roundStochastically } from "./stochastic";
import { clamped, F32_INFINITY, largerOfPairs, magnitudesAt, transposeGroups } from "./vectors";

const GROUP_BYTES: usize = 64;
const LARGEST_SCALE: f32 = 448;
const LEAST_NORMAL_SCALE: f32 = 1 / 64.0;
const LEAST_SCALE: f32 = 1 / 512.0;
/** Adding 2^23 rounds a magnitude to a whole number, which the low bits then hold. */
const WHOLE: u32 = 0x4b000000;

/** Each step goes over so many groups, since the processor would wait for results if it did all steps for four. */
const BATCH_GROUPS: usize = 64;
const BATCH_BYTES: usize = BATCH_GROUPS * GROUP_BYTES;

// In the spare memory, with four bytes for each group of a batch.
/** The largest magnitude, times the tensor's scale. */
const LARGEST: usize = 0;
/** The best scale so far, and its error. */
const SCALES: usize = 256;
const LEAST_ERRORS: usize = 512;
/** The scale on trial, the whole number that stands for its inverse, and the sum of its squared misses. */
const TRIED: usize = 768;
const FACTORS: usize = 1024;
const SUMS: usize = 1280;
/** 32 bytes for each group: its magnitudes, from 0 to 255 for the largest. First as they come, then one group in each lane. */
const ROWS: usize = 1536;
const LANES: usize = ROWS + 32 * BATCH_GROUPS;

/** The magnitudes of eight values as integers of 16 bits. */
function integersAt(at: usize, factors: v128, mask: v128, whole: v128): v128 {
  const first = f32x4.add(f32x4.mul(v128.and(v128.load(at), mask), factors), whole);
  const second = f32x4.add(f32x4.mul(v128.and(v128.load(at, 16), mask), factors), whole);
  return i32x4.add(i32x4.sub(first, whole), i32x4.shl(second, 16));
}

/**
 * The squared distances to the nearest codes, in which 1 is 1024, added up in pairs. The high byte of a magnitude counts
 * its quarters. Above 2 every other quarter is skipped, so that a table of 16 has the code for each.
 */
function missesAt(at: usize, factors: v128, two: v128, lastEntry: v128, codes: v128): v128 {
  const magnitudes = i16x8.shr_u(i16x8.mul(v128.load(at), factors), 3);
  const entries = i8x16.min_u(i8x16.min_u(i16x8.avgr_u(magnitudes, two), magnitudes), lastEntry);
  const misses = i16x8.sub(magnitudes, i8x16.swizzle(codes, entries));
  return i32x4.dot_i16x8_s(misses, misses);
}

function fourMissesAt(at: usize, factors: v128, two: v128, lastEntry: v128, codes: v128): v128 {
  return i32x4.add(
    i32x4.add(missesAt(at, factors, two, lastEntry, codes), missesAt(at + 16, factors, two, lastEntry, codes)),
    i32x4.add(missesAt(at + 32, factors, two, lastEntry, codes), missesAt(at + 48, factors, two, lastEntry, codes)),
  );
}

/** Fills `LARGEST` and `LANES`. Returns whether a value is not finite. */
function prepare(spare: usize, from: usize, groups: usize, tensorScale: f32): bool {
  const mask = splat32(0x7fffffff);
  const whole = splat32(WHOLE);
  const leastScale = splat32(reinterpret<u32>(LEAST_SCALE));
  const tensorScales = f32x4.splat(tensorScale);
  // The last group stands in for those that are lacking from a four.
  const last = from + (groups - 1) * GROUP_BYTES;
  let most = i32x4.splat(0);
  for (let group: usize = 0; group < groups; group += 4) {
    const at = from + group * GROUP_BYTES;
    const bits = largerOfPairs(
      largerOfPairs(magnitudesAt(at, mask), magnitudesAt(min(last, at + GROUP_BYTES), mask)),
      largerOfPairs(
        magnitudesAt(min(last, at + 2 * GROUP_BYTES), mask),
        magnitudesAt(min(last, at + 3 * GROUP_BYTES), mask),
      ),
    );
    const largest = f32x4.pmax(f32x4.mul(bits, tensorScales), leastScale);
    most = i32x4.max_s(most, bits);
    v128.store(spare + group * 4, largest, LARGEST);
    v128.store(spare + group * 4, f32x4.mul(f32x4.div(tensorScales, largest), f32x4.splat(255)), FACTORS);
    v128.store(spare + group * 4, f32x4.splat(Infinity), LEAST_ERRORS);
  }
  for (let group: usize = 0; group < groups; group++) {
    const factors = v128.load32_splat(spare + group * 4, FACTORS);
    v128.store(spare + group * 32, integersAt(from + group * GROUP_BYTES, factors, mask, whole), ROWS);
    v128.store(spare + group * 32, integersAt(from + group * GROUP_BYTES + 32, factors, mask, whole), ROWS + 16);
  }
  for (let at = spare; at < spare + groups * 32; at += 128) transposeGroups(at + LANES, at + ROWS, 32);
  return v128.any_true(i32x4.ge_s(most, i32x4.splat(F32_INFINITY)));
}

/** Tries the FP8 scales that take the largest magnitudes nearest to `target`, and keeps those that do better. */
function tryScales(spare: usize, groups: usize, target: f32): void {
  const end = spare + groups * 4;
  const whole = splat32(WHOLE);
  const exponents = splat32(F32_INFINITY);
  const least = splat32(reinterpret<u32>(LEAST_SCALE));
  const leastNormal = splat32(reinterpret<u32>(LEAST_NORMAL_SCALE));
  const most = splat32(reinterpret<u32>(LARGEST_SCALE));
  const lift = splat32(20 << 23);
  const stretch = splat32(reinterpret<u32>((8192 as f32) / 255));
  const inverse = f32x4.splat(1 / target);
  for (let at = spare; at < end; at += 16) {
    const largest = v128.load(at, LARGEST);
    const exact = clamped(f32x4.mul(largest, inverse), least, most);
    const anchors = i32x4.add(i32x4.max_s(v128.and(exact, exponents), leastNormal), lift);
    const scales = f32x4.sub(f32x4.add(exact, anchors), anchors);
    v128.store(at, scales, TRIED);
    v128.store(at, i32x4.sub(f32x4.add(f32x4.div(f32x4.mul(largest, stretch), scales), whole), whole), FACTORS);
  }

  const two = splat16(2048);
  const lastEntry = splat16(0x0f00);
  const codes = i8x16.add(i8x16(0, 2, 2, 4, 4, 6, 6, 8, 8, 12, 12, 16, 16, 16, 24, 24), splat32(0));
  let lanes = spare + LANES;
  for (let at = spare; at < end; at += 16) {
    const factors = v128.or(v128.load(at, FACTORS), i32x4.shl(v128.load(at, FACTORS), 16));
    const first = fourMissesAt(lanes, factors, two, lastEntry, codes);
    v128.store(at, i32x4.add(first, fourMissesAt(lanes + 64, factors, two, lastEntry, codes)), SUMS);
    lanes += 128;
  }

  // With such a factor, which only subnormal scales can have, a product has overflowed.
  const tooLarge = splat32(258);
  for (let at = spare; at < end; at += 16) {
    const factors = v128.load(at, FACTORS);
    const squares = f32x4.convert_i32x4_s(i32x4.dot_i16x8_s(factors, factors));
    const errors = f32x4.div(f32x4.convert_i32x4_s(v128.load(at, SUMS)), squares);
    const isBetter = v128.and(f32x4.lt(errors, v128.load(at, LEAST_ERRORS)), i32x4.lt_s(factors, tooLarge));
    v128.store(at, v128.bitselect(v128.load(at, TRIED), v128.load(at, SCALES), isBetter), SCALES);
    v128.store(at, v128.bitselect(errors, v128.load(at, LEAST_ERRORS), isBetter), LEAST_ERRORS);
  }
}

/**
 * Fills `SCALES` for a batch. Returns whether a value is not finite.
 *
 * Decoded values get their old scales again, since those leave no error, as long as the tensor's scale is the same. It
 * is, because the tensor's largest magnitude keeps the largest scale and code, and no other value can exceed that.
 */
function chooseScales(spare: usize, from: usize, groups: usize, tensorScale: f32, isStochastic: bool): bool {
  if (prepare(spare, from, groups, tensorScale)) return true;
  // These are the five that lower the error most, for normal and heavy-tailed values. The first wins a tie.
  tryScales(spare, groups, 6);
  tryScales(spare, groups, 4);
  tryScales(spare, groups, 5.6);
  tryScales(spare, groups, 4.3);
  // This one clips, which stochastic rounding could not make up for.
  if (!isStochastic) tryScales(spare, groups, 6.5);
  for (let at = spare; at < spare + groups * 4; at += 16) {
    const isTop = f32x4.gt(v128.load(at, LARGEST), f32x4.splat(5.99 * LARGEST_SCALE));
    v128.store(at, v128.bitselect(f32x4.splat(LARGEST_SCALE), v128.load(at, SCALES), isTop), SCALES);
  }
  return false;
}

/** A unit is a row, and gives the scale of each group in F32. */
export function nvfp4Scales(
  to: usize,
  units: usize,
  columns: usize,
  tensorScale: f32,
  isStochastic: bool,
  from: usize,
  spare: usize,
): bool {
  for (const end = from + units * columns * 4; from < end; from += BATCH_BYTES) {
    const groups = min(BATCH_BYTES, end - from) / GROUP_BYTES;
    if (chooseScales(spare, from, groups, tensorScale, isStochastic)) return true;
    for (let group: usize = 0; group < groups; group++) {
      store<f32>(to + group * 4, load<f32>(spare + group * 4, SCALES));
    }
    to += groups * 4;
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
  for (let at = from; at < end;) {
    const groups = min(BATCH_BYTES, end - at) / GROUP_BYTES;
    if (chooseScales(spare, at, groups, tensorScale, isStochastic)) return true;
    for (let group: usize = 0; group < groups; group++) {
      const divisors = f32x4.splat(load<f32>(spare + group * 4, SCALES) / tensorScale);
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
