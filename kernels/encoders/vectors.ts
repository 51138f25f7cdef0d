// Small steps that the encoders share.

export const F32_INFINITY: u32 = 0x7f800000;

/** Adding 1.5 * 2^23 rounds to a whole number, which the low bits then hold. */
export const MAGIC: u32 = 0x4b400000;

export function whole(values: v128, magic: v128): v128 {
  return i32x4.sub(f32x4.add(values, magic), magic);
}

/** Sixteen integers as signed bytes, saturated. */
export function narrowed(a: v128, b: v128, c: v128, d: v128): v128 {
  return i8x16.narrow_i16x8_s(i16x8.narrow_i32x4_s(a, b), i16x8.narrow_i32x4_s(c, d));
}

/** Each lane within its bounds. A NaN becomes `least`. */
export function clamped(values: v128, least: v128, most: v128): v128 {
  return f32x4.pmin(most, f32x4.pmax(least, values));
}

/** The inverse of each lane, or 0 where that is not finite. */
export function inverses(values: v128): v128 {
  const quotients = f32x4.div(f32x4.splat(1), values);
  return v128.and(quotients, f32x4.lt(f32x4.abs(quotients), f32x4.splat(Infinity)));
}

/** Copies four groups of `groupBytes` each, so that vector i at `to` has word i of every group. */
export function transposeGroups(to: usize, from: usize, groupBytes: usize): void {
  for (const end = from + groupBytes; from < end; from += 16) {
    const a = v128.load(from);
    const b = v128.load(from + groupBytes);
    const c = v128.load(from + 2 * groupBytes);
    const d = v128.load(from + 3 * groupBytes);
    const firstOfAb = v128.shuffle<u32>(a, b, 0, 4, 1, 5);
    const firstOfCd = v128.shuffle<u32>(c, d, 0, 4, 1, 5);
    const lastOfAb = v128.shuffle<u32>(a, b, 2, 6, 3, 7);
    const lastOfCd = v128.shuffle<u32>(c, d, 2, 6, 3, 7);
    v128.store(to, v128.shuffle<u64>(firstOfAb, firstOfCd, 0, 2));
    v128.store(to, v128.shuffle<u64>(firstOfAb, firstOfCd, 1, 3), 16);
    v128.store(to, v128.shuffle<u64>(lastOfAb, lastOfCd, 0, 2), 32);
    v128.store(to, v128.shuffle<u64>(lastOfAb, lastOfCd, 1, 3), 48);
    to += 64;
  }
}

/** The bits of the largest magnitude in each lane of 16 values. Those of a NaN are above an infinity's. */
export function magnitudesAt(from: usize, mask: v128): v128 {
  const first = i32x4.max_s(v128.and(v128.load(from), mask), v128.and(v128.load(from, 16), mask));
  return i32x4.max_s(first, i32x4.max_s(v128.and(v128.load(from, 32), mask), v128.and(v128.load(from, 48), mask)));
}

/** The larger of each two neighbouring lanes, first for `a` and then for `b`. */
export function largerOfPairs(a: v128, b: v128): v128 {
  return i32x4.max_s(v128.shuffle<u32>(a, b, 0, 2, 4, 6), v128.shuffle<u32>(a, b, 1, 3, 5, 7));
}

/** Whether any of the F32 values has a magnitude whose bits are `limit` or more. */
export function reaches(from: usize, bytes: usize, limit: u32): bool {
  // Signed and unsigned maxima find the largest positive and negative values without masking each.
  let signedMost = i32x4.splat(0);
  let unsignedMost = signedMost;
  for (const end = from + bytes; from < end; from += 32) {
    const a = v128.load(from);
    const b = v128.load(from, 16);
    signedMost = i32x4.max_s(signedMost, i32x4.max_s(a, b));
    unsignedMost = i32x4.max_u(unsignedMost, i32x4.max_u(a, b));
  }
  return v128.any_true(i32x4.ge_u(i32x4.max_u(signedMost, f32x4.abs(unsignedMost)), i32x4.splat(limit)));
}

/** The bits of 2^40. No block with a scale in F16 can hold such a value, and no sum of smaller ones overflows F32. */
export const TOO_LARGE: u32 = 0x53800000;
