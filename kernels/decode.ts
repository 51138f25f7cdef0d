// Exact conversions to a wider type.
import { splat16, splat32 } from "./constants";
import { firstPairs, lastPairs } from "./lanes";

export function bf16ToF32(from: usize, to: usize, count: usize): bool {
  const zero = splat16(0);
  for (const end = from + count * 2; from < end; from += 32) {
    const a = v128.load(from);
    const b = v128.load(from, 16);
    v128.store(to, v128.shuffle<u16>(zero, a, 0, 8, 1, 9, 2, 10, 3, 11));
    v128.store(to, v128.shuffle<u16>(zero, a, 4, 12, 5, 13, 6, 14, 7, 15), 16);
    v128.store(to, v128.shuffle<u16>(zero, b, 0, 8, 1, 9, 2, 10, 3, 11), 32);
    v128.store(to, v128.shuffle<u16>(zero, b, 4, 12, 5, 13, 6, 14, 7, 15), 48);
    to += 64;
  }
  return false;
}

export function f16ToF32(from: usize, to: usize, count: usize): bool {
  const magnitudeMask = splat32(0x7fff);
  const signMask = splat32(0x80000000);
  const rebias = splat32(112 << 23);
  const leastNormal = splat32(113 << 23);
  const largest = splat32(0x7bff);
  const infinity = splat32(0x7f800000);
  for (const end = from + count * 2; from < end; from += 8) {
    const half = v128.load16x4_s(from);
    const magnitude = v128.and(half, magnitudeMask);
    const normal = i32x4.add(i32x4.shl(magnitude, 13), rebias);
    // Right for subnormals, and never below `normal` for the rest.
    const subnormal = f32x4.sub(f32x4.add(normal, normal), leastNormal);
    const special = v128.and(i32x4.gt_s(magnitude, largest), infinity);
    v128.store(to, v128.or(v128.or(f32x4.pmin(normal, subnormal), special), v128.and(half, signMask)));
    to += 16;
  }
  return false;
}

/**
 * Widens FP8 to BF16, which holds all its values. Most codes need only a shift and a new bias. The four largest
 * magnitudes and the twelve least are corrected from `table`: 16 low bytes, then 16 high ones. The code `nan` is NaN.
 */
export function fp8ToBf16(
  from: usize,
  to: usize,
  count: usize,
  mask: u32,
  shift: u32,
  rebias: u32,
  nan: u32,
  table: usize,
): bool {
  const magnitudeMask = splat16(mask * 0x101);
  const four = splat16(0x404);
  const nans = splat16(nan * 0x101);
  const zero = splat16(0);
  const rebiases = splat16(rebias);
  const factor = splat16(1 << shift);
  const lows = v128.load(table);
  const highs = v128.load(table, 16);
  for (const end = from + count; from < end; from += 16) {
    const codes = v128.load(from);
    const magnitudes = v128.and(codes, magnitudeMask);
    const isNan = i8x16.eq(codes, nans);
    const places = v128.and(i8x16.add(magnitudes, four), magnitudeMask);
    const low = i8x16.swizzle(lows, places);
    const high = i8x16.add(i8x16.swizzle(highs, places), v128.xor(codes, magnitudes));
    const first = i16x8.add(i16x8.mul(firstPairs(magnitudes, zero), factor), rebiases);
    const last = i16x8.add(i16x8.mul(lastPairs(magnitudes, zero), factor), rebiases);
    v128.store(to, v128.or(i16x8.add(first, firstPairs(low, high)), firstPairs(isNan, isNan)));
    v128.store(to, v128.or(i16x8.add(last, lastPairs(low, high)), lastPairs(isNan, isNan)), 16);
    to += 32;
  }
  return false;
}

/** Decodes any one-byte type through a table of its 256 values. */
export function bytesToF32(from: usize, to: usize, count: usize, table: usize): bool {
  for (const end = from + count; from < end; from += 4) {
    const codes = load<u32>(from);
    store<u32>(to, load<u32>(table + ((codes & 255) << 2)));
    store<u32>(to, load<u32>(table + (((codes >> 8) & 255) << 2)), 4);
    store<u32>(to, load<u32>(table + (((codes >> 16) & 255) << 2)), 8);
    store<u32>(to, load<u32>(table + ((codes >> 24) << 2)), 12);
    to += 16;
  }
  return false;
}

/** Gives each element of 4 or 6 bits its own byte. The first element is in the lowest bits. */
export function unpack(from: usize, to: usize, count: usize, bits: u32): bool {
  const mask: u32 = (1 << bits) - 1;
  for (const end = to + count; to < end; to += 4) {
    const word = load<u32>(from);
    const low = (word & mask) | (((word >> bits) & mask) << 8);
    store<u32>(to, low | (((word >> (2 * bits)) & mask) << 16) | (((word >> (3 * bits)) & mask) << 24));
    from += bits / 2;
  }
  return false;
}

export function f32ToF64(from: usize, to: usize, count: usize): bool {
  for (const end = from + count * 4; from < end; from += 16) {
    v128.store(to, f64x2.promote_low_f32x4(v128.load64_zero(from)));
    v128.store(to, f64x2.promote_low_f32x4(v128.load64_zero(from, 8)), 16);
    to += 32;
  }
  return false;
}
