// Stochastic rounding: a value goes to either neighbouring code, with the odds that make its mean exact.
import { splat32 } from "../constants";

/** Spreads the bits of each lane over all of it. */
function hashed(bits: v128, first: v128, second: v128): v128 {
  const mixed = i32x4.mul(v128.xor(bits, i32x4.shr_u(bits, 16)), first);
  return i32x4.mul(v128.xor(mixed, i32x4.shr_u(mixed, 15)), second);
}

/**
 * Rounds a row in place, to floats with `fractionBits` bits after the point, which are evenly spaced below `leastNormal`.
 * The odds come from a hash of the row and of the place in it, so the result does not depend on how a job is divided.
 * It may change up to three values past the row's end, and puts them back.
 */
export function roundStochastically(row: usize, columns: usize, fractionBits: u32, leastNormal: f32): void {
  const end = row + columns * 4;
  const beyond = v128.load(end);
  v128.store(end, i32x4.splat(0));
  const first = splat32(0x7feb352d);
  const second = splat32(0x846ca68b);
  let sums = i32x4(0, 0x40000000, 0x80000000, 0xc0000000);
  for (let at = row; at < end; at += 16) sums = i32x4.add(sums, v128.load(at));

  const exponents = splat32(0x7f800000);
  const least = f32x4.splat(leastNormal);
  const fraction = splat32(fractionBits << 23);
  const increment = splat32(0x9e3779b9);
  const unit = f32x4.splat(1 / 65536.0);
  const halfUnit = f32x4.splat(1 / 131072.0);
  let counters = hashed(sums, first, second);
  for (let at = row; at < end; at += 16) {
    const values = v128.load(at);
    counters = i32x4.add(counters, increment);
    const random = f32x4.convert_i32x4_s(i32x4.shr_u(hashed(counters, first, second), 16));
    const offsets = f32x4.add(f32x4.mul(random, unit), halfUnit);
    const spacings = i32x4.sub(f32x4.pmax(v128.and(values, exponents), least), fraction);
    v128.store(at, f32x4.mul(f32x4.floor(f32x4.add(f32x4.div(values, spacings), offsets)), spacings));
  }
  v128.store(end, beyond);
}
