// Rounding to codes, with one scale for each group of a row.
import { splat16, splat32 } from "../constants";
import { f32ToFp8 } from "../encode";
import { roundStochastically } from "./stochastic";
import { F32_INFINITY, MAGIC, narrowed, whole } from "./vectors";

/** The encodings, as src/compute/quantize/schemes.ts numbers them. nvfp4.ts has the kernels for 3. */
const FP8 = 0;
const INT8 = 1;
const INT4 = 2;
const MXFP4 = 4;
/** INT8 that leaves out -128, as ComfyUI's does. */
const BALANCED_INT8 = 5;

/** The bits of the largest magnitude. Those of a NaN are above an infinity's. */
function largestIn(from: usize, end: usize, mask: v128): u32 {
  let most = i32x4.splat(0);
  for (; from + 64 <= end; from += 64) {
    const first = i32x4.max_u(v128.and(v128.load(from), mask), v128.and(v128.load(from, 16), mask));
    const second = i32x4.max_u(v128.and(v128.load(from, 32), mask), v128.and(v128.load(from, 48), mask));
    most = i32x4.max_u(most, i32x4.max_u(first, second));
  }
  for (; from < end; from += 4) most = i32x4.max_u(most, v128.and(v128.load32_zero(from), mask));
  most = i32x4.max_u(most, v128.shuffle<u32>(most, most, 2, 3, 0, 1));
  return i32x4.extract_lane(i32x4.max_u(most, v128.shuffle<u32>(most, most, 1, 0, 3, 2)), 0);
}

/** A unit is a row, and gives the largest magnitude of each `group` of its columns. Refuses what is not finite. */
export function groupMaxima(to: usize, units: usize, columns: usize, group: usize, from: usize): bool {
  const mask = splat32(0x7fffffff);
  for (let row: usize = 0; row < units; row++) {
    for (let first: usize = 0; first < columns; first += group) {
      const largest = largestIn(from + first * 4, from + min(columns, first + group) * 4, mask);
      if (largest >= F32_INFINITY) return true;
      store<u32>(to, largest);
      to += 4;
    }
    from += columns * 4;
  }
  return false;
}

/** A unit is `rows` rows of magnitudes, and gives the largest of each column. */
export function columnMaxima(to: usize, units: usize, columns: usize, rows: usize, from: usize): bool {
  for (let i: usize = 0; i < units * columns; i++) {
    let most: u32 = 0;
    for (let row: usize = 0; row < rows; row++) {
      most = max(most, load<u32>(from + ((i / columns * rows + row) * columns + i % columns) * 4));
    }
    store<u32>(to + i * 4, most);
  }
  return false;
}

/** Rounds a positive value to a float with `shift` fewer bits than F32, and no normal value below `leastNormal`. */
function rounded(value: f32, shift: u32, leastNormal: f32): f32 {
  const bits = reinterpret<u32>(value);
  const anchor = reinterpret<f32>(reinterpret<u32>(leastNormal) + (shift << 23));
  if (shift == 0) return value;
  if (value < leastNormal) return value + anchor - anchor;
  return reinterpret<f32>((bits + (1 << (shift - 1)) - 1 + ((bits >> shift) & 1)) >> shift << shift);
}

/** The code that the largest magnitude of a group is mapped to. */
function limitOf(encoding: u32): f32 {
  if (encoding == FP8) return 448;
  if (encoding == INT8) return 127.5;
  return encoding == INT4 ? 7.5 : 127;
}

/** The scale as it is stored, which is never zero. For MXFP4 it is the byte of the exponent. */
function scaleOf(largest: u32, encoding: u32, shift: u32, leastNormal: f32): f32 {
  // A significand of 1.75 or more counts as the next power of two.
  if (encoding == MXFP4) return max(1, ((largest + 0x200000) >> 23) as i32 - 2) as f32;
  const scale = rounded(reinterpret<f32>(largest) / limitOf(encoding), shift, leastNormal);
  return scale > 0 ? scale : leastNormal;
}

/**
 * The magnitude from which the scale of a group is computed when it is rounded stochastically to integers. Integers
 * reach one step further below zero than above it, so the two signs are weighted differently. No value is then clipped,
 * and quantizing decoded values again gives the same scale.
 */
function integerReach(from: usize, end: usize, encoding: u32): u32 {
  let lows = f32x4.splat(0);
  let highs = lows;
  for (let at = from; at < end; at += 16) {
    const values = at + 16 <= end ? v128.load(at) : lastValues(at, end);
    lows = f32x4.pmin(lows, values);
    highs = f32x4.pmax(highs, values);
  }
  const limit = limitOf(encoding);
  const below = f32x4.mul(f32x4.abs(lows), f32x4.splat(limit / (limit + 0.5)));
  let most = f32x4.pmax(below, f32x4.mul(highs, f32x4.splat(limit / (limit - 0.5))));
  most = f32x4.pmax(most, v128.shuffle<u32>(most, most, 2, 3, 0, 1));
  return i32x4.extract_lane(f32x4.pmax(most, v128.shuffle<u32>(most, most, 1, 0, 3, 2)), 0);
}

/** Fewer than four values, with zeros after them. */
function lastValues(from: usize, end: usize): v128 {
  return v128.and(v128.load(from), i32x4.lt_s(i32x4(0, 4, 8, 12), i32x4.splat((end - from) as i32)));
}

/** A unit is a row, and gives the scale of each group. The scale's dtype has `shift` fewer bits than F32. */
export function quantizeScales(
  to: usize,
  units: usize,
  columns: usize,
  group: usize,
  encoding: u32,
  shift: u32,
  leastNormal: f32,
  isStochastic: bool,
  from: usize,
): bool {
  if (groupMaxima(to, units, columns, group, from)) return true;
  if (isStochastic && (encoding == INT8 || encoding == INT4)) {
    for (let i: usize = 0; i < units * columns / group; i++) {
      store<u32>(to + i * 4, integerReach(from + i * group * 4, from + (i + 1) * group * 4, encoding));
    }
  }
  for (const end = to + units * ((columns + group - 1) / group) * 4; to < end; to += 4) {
    store<f32>(to, scaleOf(load<u32>(to), encoding, shift, leastNormal));
  }
  return false;
}

/** A unit is a row, and gives its codes. Unless the rows share their `scales`, each has those of `quantizeScales`. */
export function quantizeCodes(
  to: usize,
  units: usize,
  columns: usize,
  group: usize,
  encoding: u32,
  shift: u32,
  leastNormal: f32,
  isStochastic: bool,
  from: usize,
  scales: usize,
): bool {
  const isInteger = encoding == INT8 || encoding == INT4;
  const mask = splat32(0x7fffffff);
  // The input is divided in place.
  const stop = from + units * columns * 4;
  for (let row = from; row < stop; row += columns * 4) {
    let index: usize = 0;
    for (let first: usize = 0; first < columns; first += group) {
      let at = row + first * 4;
      const end = row + min(columns, first + group) * 4;
      const largest: u32 = scales ? 0 : largestIn(at, end, mask);
      if (largest >= F32_INFINITY) return true;
      const reach = isStochastic && isInteger ? integerReach(at, end, encoding) : largest;
      const scale = scales ? load<f32>(scales + index) : scaleOf(reach, encoding, shift, leastNormal);
      const divisor = encoding == MXFP4 ? reinterpret<f32>((scale as u32) << 23) : scale;
      const divisors = f32x4.splat(divisor);
      for (; at + 64 <= end; at += 64) {
        v128.store(at, f32x4.div(v128.load(at), divisors));
        v128.store(at, f32x4.div(v128.load(at, 16), divisors), 16);
        v128.store(at, f32x4.div(v128.load(at, 32), divisors), 32);
        v128.store(at, f32x4.div(v128.load(at, 48), divisors), 48);
      }
      for (; at < end; at += 4) store<f32>(at, load<f32>(at) / divisor);
      index += 4;
    }
    if (!isStochastic) continue;
    // Integers are the subnormals of a float whose least normal is 2^23. After this, the encoders round nothing more.
    if (isInteger || encoding == BALANCED_INT8) roundStochastically(row, columns, 23, 8388608);
    else if (encoding == FP8) roundStochastically(row, columns, 3, 0.015625);
    else roundStochastically(row, columns, 1, 1);
  }
  if (encoding == FP8) {
    f32ToFp8(from, to, units * columns, true, 3, 7, 0x7e, 0, 0x7f);
  } else if (encoding == INT8 || encoding == BALANCED_INT8) {
    const magic = splat32(MAGIC);
    for (const end = to + units * columns; to < end; to += 16) {
      v128.store(to, integersAt(from, magic));
      from += 64;
    }
  } else packNibbles(from, to, units * columns, encoding == INT4);
  return false;
}

/** Sixteen values as signed bytes, saturated. */
function integersAt(from: usize, magic: v128): v128 {
  return narrowed(
    whole(v128.load(from), magic),
    whole(v128.load(from, 16), magic),
    whole(v128.load(from, 32), magic),
    whole(v128.load(from, 48), magic),
  );
}

/** The codes of E2M1 rise along three lines, by 2, 1 and 1/2 for each unit of the magnitude. */
function floatCode(values: v128, mask: v128, two: v128, half: v128, magic: v128): v128 {
  const magnitude = v128.and(values, mask);
  const middle = f32x4.add(magnitude, two);
  const upper = f32x4.add(f32x4.mul(magnitude, half), f32x4.add(two, two));
  return whole(f32x4.pmin(f32x4.pmin(f32x4.add(magnitude, magnitude), middle), upper), magic);
}

/** Rounds to INT4 or E2M1, two codes to a byte. */
export function packNibbles(from: usize, to: usize, count: usize, isInteger: bool): void {
  const magic = splat32(MAGIC);
  const mask = splat32(0x7fffffff);
  const two = splat32(0x40000000);
  const half = splat32(0x3f000000);
  const seven = splat16(0x0707);
  const eight = splat16(0x0808);
  const zero = splat32(0);
  const lowByte = splat16(0xff);
  for (const end = from + count * 4; from < end; from += 64) {
    let codes: v128;
    if (isInteger) codes = i8x16.max_s(i8x16.add(i8x16.min_s(integersAt(from, magic), seven), eight), zero);
    else {
      const a = v128.load(from);
      const b = v128.load(from, 16);
      const c = v128.load(from, 32);
      const d = v128.load(from, 48);
      const magnitudes = narrowed(
        floatCode(a, mask, two, half, magic),
        floatCode(b, mask, two, half, magic),
        floatCode(c, mask, two, half, magic),
        floatCode(d, mask, two, half, magic),
      );
      const signs = i8x16.lt_s(narrowed(a, b, c, d), zero);
      codes = v128.or(i8x16.min_s(magnitudes, seven), v128.and(signs, eight));
    }
    const pairs = v128.and(v128.or(codes, i16x8.shr_u(codes, 4)), lowByte);
    v128.store64_lane(to, i8x16.narrow_i16x8_u(pairs, pairs), 0);
    to += 8;
  }
}
