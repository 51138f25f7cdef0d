// Conversions that round. Each has a vector pass that is right for values in range and notes the largest magnitude,
// and a scalar pass that mends the rare block with an overflow, an infinity or a NaN.
import { splat16, splat32 } from "./constants";
import { bf16ToF32 } from "./decode";

const F32_INFINITY: u32 = 0x7f800000;
const F32_LARGEST: u32 = 0x7f7fffff;

function anyAtLeast(magnitudes: v128, limit: u32): bool {
  return v128.any_true(i32x4.ge_u(magnitudes, i32x4.splat(limit)));
}

/** The least F32 magnitude that rounds past the code `largest`. A tie goes to the even code. */
function overflowLimit(mantissaBits: u32, bias: u32, largest: u32): u32 {
  const shift = 23 - mantissaBits;
  return (largest << shift) + ((127 - bias) << 23) + (1 << (shift - 1)) + (~largest & 1);
}

/** `infinity` is 0 for a type without one. An infinity then becomes NaN, or the largest value if saturating. */
function mend(
  from: usize,
  to: usize,
  count: usize,
  bytes: usize,
  limit: u32,
  largest: u32,
  infinity: u32,
  nan: u32,
  saturate: bool,
): bool {
  let overflow = false;
  for (let i: usize = 0; i < count; i++) {
    const bits = load<u32>(from + i * 4);
    const magnitude = bits & 0x7fffffff;
    if (magnitude < limit) continue;
    const sign = (bits >> 31) << (bytes as u32 * 8 - 1);
    let code = nan;
    if (magnitude < F32_INFINITY) overflow = true;
    if (magnitude == F32_INFINITY && infinity != 0) code = infinity | sign;
    else if (magnitude <= F32_INFINITY && saturate) code = largest | sign;
    if (bytes == 2) store<u16>(to + i * 2, code);
    else store<u8>(to + i, code);
  }
  return overflow && !saturate;
}

function roundToBf16(bits: v128, one: v128, belowHalf: v128): v128 {
  return i32x4.shr_s(i32x4.add(i32x4.add(bits, belowHalf), v128.and(i32x4.shr_u(bits, 16), one)), 16);
}

export function f32ToBf16(from: usize, to: usize, count: usize, saturate: bool): bool {
  const one = splat32(1);
  const belowHalf = splat32(0x7fff);
  // Signed and unsigned maxima find the largest positive and negative values without masking each.
  let signedMost = splat32(0);
  let unsignedMost = signedMost;
  let target = to;
  const end = from + count * 4;
  for (let source = from; source < end; source += 32) {
    const a = v128.load(source);
    const b = v128.load(source, 16);
    signedMost = i32x4.max_s(signedMost, i32x4.max_s(a, b));
    unsignedMost = i32x4.max_u(unsignedMost, i32x4.max_u(a, b));
    v128.store(target, i16x8.narrow_i32x4_s(roundToBf16(a, one, belowHalf), roundToBf16(b, one, belowHalf)));
    target += 16;
  }
  const most = i32x4.max_u(signedMost, v128.and(unsignedMost, splat32(0x7fffffff)));
  const limit = overflowLimit(7, 127, 0x7f7f);
  return anyAtLeast(most, limit) && mend(from, to, count, 2, limit, 0x7f7f, 0x7f80, 0x7fc0, saturate);
}

/**
 * Rounds a magnitude to a narrower float. Adding a power of two whose last place is the target's makes the processor do
 * the rounding, for subnormal results too. That leaves the exponent in the high half of the sum and the mantissa in the
 * low half, and a dot product with `weights` puts them together.
 */
function roundMagnitude(magnitude: v128, exponentMask: v128, lift: v128, leastAnchor: v128, weights: v128): v128 {
  const anchor = i32x4.max_u(i32x4.add(v128.and(magnitude, exponentMask), lift), leastAnchor);
  return i32x4.dot_i16x8_s(i32x4.sub(f32x4.add(magnitude, anchor), leastAnchor), weights);
}

export function f32ToF16(from: usize, to: usize, count: usize, saturate: bool): bool {
  const magnitudeMask = splat32(0x7fffffff);
  const exponentMask = splat32(F32_INFINITY);
  const signMask = splat16(0x8000);
  const lift = splat32(13 << 23);
  const leastAnchor = splat32((113 + 13) << 23);
  const weights = splat32(8 << 16 | 1);
  let most = splat32(0);
  let target = to;
  const end = from + count * 4;
  for (let source = from; source < end; source += 32) {
    const a = v128.load(source);
    const b = v128.load(source, 16);
    const magnitudeA = v128.and(a, magnitudeMask);
    const magnitudeB = v128.and(b, magnitudeMask);
    most = i32x4.max_u(most, i32x4.max_u(magnitudeA, magnitudeB));
    const codes = i16x8.narrow_i32x4_u(
      roundMagnitude(magnitudeA, exponentMask, lift, leastAnchor, weights),
      roundMagnitude(magnitudeB, exponentMask, lift, leastAnchor, weights),
    );
    v128.store(target, v128.or(codes, v128.and(i16x8.narrow_i32x4_s(a, b), signMask)));
    target += 16;
  }
  const limit = overflowLimit(10, 15, 0x7bff);
  return anyAtLeast(most, limit) && mend(from, to, count, 2, limit, 0x7bff, 0x7c00, 0x7fff, saturate);
}

/** A `nan` of 0x80 means that the type has no negative zero. */
export function f32ToFp8(
  from: usize,
  to: usize,
  count: usize,
  saturate: bool,
  mantissaBits: u32,
  bias: u32,
  largest: u32,
  infinity: u32,
  nan: u32,
): bool {
  const shift = 23 - mantissaBits;
  const magnitudeMask = splat32(0x7fffffff);
  const exponentMask = splat32(F32_INFINITY);
  const lift = splat32(shift << 23);
  const leastAnchor = splat32((128 - bias + shift) << 23);
  // These weights give 128 times the code.
  const weights = splat32(1 << mantissaBits << 16 | 128);
  const signMask = splat16(0x8080);
  // The code that takes no sign: zero, or else one that never occurs.
  const unsigned = splat16(nan == 0x80 ? 0 : 0x8080);
  let most = splat32(0);
  let target = to;
  const end = from + count * 4;
  for (let source = from; source < end; source += 64) {
    const a = v128.load(source);
    const b = v128.load(source, 16);
    const magnitudeA = v128.and(a, magnitudeMask);
    const magnitudeB = v128.and(b, magnitudeMask);
    most = i32x4.max_u(most, i32x4.max_u(magnitudeA, magnitudeB));
    const lowSigns = i16x8.narrow_i32x4_s(a, b);
    const low = i16x8.narrow_i32x4_u(
      roundMagnitude(magnitudeA, exponentMask, lift, leastAnchor, weights),
      roundMagnitude(magnitudeB, exponentMask, lift, leastAnchor, weights),
    );
    const c = v128.load(source, 32);
    const d = v128.load(source, 48);
    const magnitudeC = v128.and(c, magnitudeMask);
    const magnitudeD = v128.and(d, magnitudeMask);
    most = i32x4.max_u(most, i32x4.max_u(magnitudeC, magnitudeD));
    const signs = v128.and(i8x16.narrow_i16x8_s(lowSigns, i16x8.narrow_i32x4_s(c, d)), signMask);
    const high = i16x8.narrow_i32x4_u(
      roundMagnitude(magnitudeC, exponentMask, lift, leastAnchor, weights),
      roundMagnitude(magnitudeD, exponentMask, lift, leastAnchor, weights),
    );
    const codes = i8x16.narrow_i16x8_u(i16x8.shr_u(low, 7), i16x8.shr_u(high, 7));
    v128.store(target, v128.or(codes, v128.andnot(signs, i8x16.eq(codes, unsigned))));
    target += 16;
  }
  const limit = overflowLimit(mantissaBits, bias, largest);
  return anyAtLeast(most, limit) && mend(from, to, count, 1, limit, largest, infinity, nan, saturate);
}

/**
 * Nearly all weights are zero or normal in both types, and need only a shift. Groups of eight with any other value are
 * collected, without a branch, and take the general path. `spare` has room for 7 bytes per element.
 */
export function bf16ToF16(from: usize, to: usize, count: usize, saturate: bool, spare: usize): bool {
  const magnitudeMask = splat16(0x7fff);
  const rebias = splat16(0x3800);
  const zero = splat16(0);
  const leastNormal = splat16(0x3880);
  const normalSpan = splat16(0x477f - 0x3880);
  let listEnd = spare;
  for (let at: usize = 0; at < count * 2; at += 16) {
    const bits = v128.load(from + at);
    const magnitude = v128.and(bits, magnitudeMask);
    const shifted = i16x8.shl(i16x8.sub_sat_u(magnitude, rebias), 3);
    v128.store(to + at, v128.or(shifted, v128.xor(bits, magnitude)));
    const outside = i16x8.sub_sat_u(i16x8.sub(magnitude, leastNormal), normalSpan);
    store<u32>(listEnd, at);
    listEnd += (v128.any_true(v128.andnot(outside, i16x8.eq(magnitude, zero))) as usize) << 2;
  }

  const groups = (listEnd - spare) / 4;
  const packed = (listEnd + 15) & ~15;
  const wide = packed + groups * 16;
  for (let i: usize = 0; i < groups; i++) v128.store(packed + i * 16, v128.load(from + load<u32>(spare + i * 4)));
  bf16ToF32(packed, wide, groups * 8);
  const overflow = f32ToF16(wide, packed, groups * 8, saturate);
  for (let i: usize = 0; i < groups; i++) v128.store(to + load<u32>(spare + i * 4), v128.load(packed + i * 16));
  return overflow;
}

function mendF32(bits: u32, exact: f64, to: usize): bool {
  if ((bits & 0x7fffffff) != F32_INFINITY || !isFinite(exact)) return false;
  store<u32>(to, (bits & 0x80000000) | F32_LARGEST);
  return true;
}

/**
 * With `toOdd`, the result has 13 significant bits, and is odd if it is inexact. Rounding that to F16, BF16 or FP8 equals
 * rounding once: F32 holds it exactly down to 2^-137, and anything smaller becomes zero in all of them.
 */
export function f64ToF32(from: usize, to: usize, count: usize, saturate: bool, toOdd: bool): bool {
  const magnitudeMask = splat32(0x7fffffff);
  const dropped = i64x2.splat(toOdd ? 0xffffffffff : 0);
  const kept = v128.not(dropped);
  let most = splat32(0);
  let target = to;
  const end = from + count * 8;
  for (let source = from; source < end; source += 32) {
    const a = v128.load(source);
    const b = v128.load(source, 16);
    const bits = v128.shuffle<u64>(
      f32x4.demote_f64x2_zero(v128.and(v128.or(a, i64x2.add(v128.and(a, dropped), dropped)), kept)),
      f32x4.demote_f64x2_zero(v128.and(v128.or(b, i64x2.add(v128.and(b, dropped), dropped)), kept)),
      0,
      2,
    );
    most = i32x4.max_u(most, v128.and(bits, magnitudeMask));
    v128.store(target, bits);
    target += 16;
  }
  if (!anyAtLeast(most, F32_INFINITY)) return false;
  let overflow = false;
  for (let i: usize = 0; i < count; i++) {
    if (mendF32(load<u32>(to + i * 4), load<f64>(from + i * 8), to + i * 4)) overflow = true;
  }
  return overflow && !saturate;
}
