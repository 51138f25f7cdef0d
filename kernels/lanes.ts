// Moving bytes between lanes.

/** The first eight bytes of `low`, each with its partner in `high` above it. */
export function firstPairs(low: v128, high: v128): v128 {
  return v128.shuffle<u8>(low, high, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
}

/** The same for the last eight. */
export function lastPairs(low: v128, high: v128): v128 {
  return v128.shuffle<u8>(low, high, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31);
}

/** The bits of each byte that `mask` keeps after a shift to the right. */
export function field(bytes: v128, shift: u32, mask: u32): v128 {
  return v128.and(i16x8.shr_u(bytes, shift), i8x16.splat(mask as i8));
}
