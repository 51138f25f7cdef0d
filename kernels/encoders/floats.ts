// GGUF's types that need no scale to be chosen.
import { splat32 } from "../constants";
import { f32ToBf16, f32ToF16, f64ToF32 } from "../encode";
import { field, firstPairs, lastPairs } from "../lanes";
import { F32_INFINITY, reaches } from "./vectors";

/** A unit is 64 bytes of floats, which are copied. `exponents` has the bits of the exponents in a word. Refuses what is not finite. */
export function keepFiniteFloats(to: usize, units: usize, exponents: u32, from: usize): bool {
  const mask = splat32(exponents);
  let most = splat32(0);
  for (const end = from + units * 64; from < end; from += 32) {
    const a = v128.load(from);
    const b = v128.load(from, 16);
    most = i16x8.max_s(most, i16x8.max_s(v128.and(a, mask), v128.and(b, mask)));
    v128.store(to, a);
    v128.store(to, b, 16);
    to += 32;
  }
  return v128.any_true(v128.and(i16x8.eq(most, mask), mask));
}

/** A unit is 32 values in F32 or F64, and gives them in F16 or BF16. Refuses what is not finite, before or after. */
export function encodeFloats(to: usize, units: usize, isFromF64: bool, isToF16: bool, from: usize): bool {
  const count = units * 32;
  // Rounding to odd, here in place, keeps the second rounding from adding an error.
  if (isFromF64 && f64ToF32(from, from, count, false, true)) return true;
  if (reaches(from, count * 4, F32_INFINITY)) return true;
  return isToF16 ? f32ToF16(from, to, count, false) : f32ToBf16(from, to, count, false);
}

/** A unit is one block of MXFP4. Its nibbles come as neighbours, and go as halves. Refuses the scale that is NaN. */
export function repackMxfp4(to: usize, units: usize, blocks: usize, scales: usize): bool {
  for (let unit: usize = 0; unit < units; unit++) {
    const scale = load<u8>(scales + unit);
    if (scale == 255) return true;
    const pairs = v128.load(blocks + unit * 16);
    const even = field(pairs, 0, 15);
    const odd = field(pairs, 4, 15);
    store<u8>(to, scale);
    v128.store(to, v128.or(firstPairs(even, odd), i16x8.shl(lastPairs(even, odd), 4)), 1);
    to += 17;
  }
  return false;
}
