// GGUF's blocks of 32 values. Their scales follow from the extremes, so the bytes are those that llama.cpp writes.
// A unit is eight blocks of F32 values. Both kernels refuse what is not finite, and a scale that overflows F16.
import { splat16, splat32 } from "../constants";
import { f32ToF16 } from "../encode";
import { field } from "../lanes";
import { inverses, largerOfPairs, MAGIC, magnitudesAt, narrowed, reaches, TOO_LARGE, whole } from "./vectors";

const BLOCK_BYTES: usize = 128;
const UNIT_BYTES: usize = 8 * BLOCK_BYTES;

// In the spare memory, eight values each.
const SCALES: usize = 0;
const MINIMA: usize = 32;
const INVERSES: usize = 64;
const HALF_SCALES: usize = 96;
const HALF_MINIMA: usize = 112;

/** Stores the least and the greatest value of a block. */
function findExtremes(from: usize, leastAt: usize, greatestAt: usize): void {
  let least = v128.load(from);
  let greatest = least;
  for (let at = from; at < from + BLOCK_BYTES; at += 32) {
    least = f32x4.pmin(least, f32x4.pmin(v128.load(at), v128.load(at, 16)));
    greatest = f32x4.pmax(greatest, f32x4.pmax(v128.load(at), v128.load(at, 16)));
  }
  least = f32x4.pmin(least, v128.shuffle<u32>(least, least, 2, 3, 0, 1));
  greatest = f32x4.pmax(greatest, v128.shuffle<u32>(greatest, greatest, 2, 3, 0, 1));
  v128.store32_lane(leastAt, f32x4.pmin(least, v128.shuffle<u32>(least, least, 1, 0, 3, 2)), 0);
  v128.store32_lane(greatestAt, f32x4.pmax(greatest, v128.shuffle<u32>(greatest, greatest, 1, 0, 3, 2)), 0);
}

/** The bits of the largest magnitude in each lane of a block. */
function magnitudesOf(from: usize, mask: v128): v128 {
  return i32x4.max_s(magnitudesAt(from, mask), magnitudesAt(from + 64, mask));
}

/** Turns the extents at `SCALES` into scales for so many `steps`. Returns whether one, or a minimum, overflows F16. */
function makeScales(spare: usize, steps: f32, hasMinimum: bool): bool {
  for (let at = spare; at < spare + 32; at += 16) {
    const scales = f32x4.div(v128.load(at, SCALES), f32x4.splat(steps));
    v128.store(at, scales, SCALES);
    v128.store(at, inverses(scales), INVERSES);
  }
  return f32ToF16(spare + SCALES, spare + HALF_SCALES, hasMinimum ? 16 : 8, false);
}

/** Setting the last bit moves a tie away from zero, and takes no other value across one. */
function roundedAway(at: usize, factor: v128, one: v128, magic: v128): v128 {
  return whole(v128.or(f32x4.mul(v128.load(at), factor), one), magic);
}

/** Q8_0. */
export function encodeBytes(to: usize, units: usize, from: usize, spare: usize): bool {
  const mask = splat32(0x7fffffff);
  const one = splat32(1);
  const magic = splat32(MAGIC);
  for (const end = from + units * UNIT_BYTES; from < end;) {
    for (let half: usize = 0; half < 2; half++) {
      const at = from + half * 4 * BLOCK_BYTES;
      const first = largerOfPairs(magnitudesOf(at, mask), magnitudesOf(at + BLOCK_BYTES, mask));
      const last = largerOfPairs(magnitudesOf(at + 2 * BLOCK_BYTES, mask), magnitudesOf(at + 3 * BLOCK_BYTES, mask));
      v128.store(spare + half * 16, largerOfPairs(first, last), SCALES);
    }
    if (reaches(spare + SCALES, 32, TOO_LARGE) || makeScales(spare, 127, false)) return true;
    for (let block: usize = 0; block < 8; block++) {
      const factor = v128.load32_splat(spare + block * 4, INVERSES);
      store<u16>(to, load<u16>(spare + block * 2, HALF_SCALES));
      to += 2;
      for (const stop = to + 32; to < stop; to += 16) {
        const a = roundedAway(from, factor, one, magic);
        const b = roundedAway(from + 16, factor, one, magic);
        const c = roundedAway(from + 32, factor, one, magic);
        v128.store(to, narrowed(a, b, c, roundedAway(from + 48, factor, one, magic)));
        from += 64;
      }
    }
  }
  return false;
}

/** The value of a block that has the largest magnitude, or the first of two such. */
function extremeOf(from: usize, least: f32, greatest: f32): f32 {
  if (greatest != -least) return select<f32>(greatest, least, greatest > -least);
  if (greatest == 0) return 0;
  while (abs(load<f32>(from)) != greatest) from += 4;
  return load<f32>(from);
}

function flooredAt(at: usize, base: v128, factor: v128, bias: v128, magic: v128): v128 {
  return whole(f32x4.floor(f32x4.add(f32x4.mul(f32x4.sub(v128.load(at), base), factor), bias)), magic);
}

/** Sixteen codes. */
function codesAt(at: usize, base: v128, factor: v128, bias: v128, magic: v128): v128 {
  return narrowed(
    flooredAt(at, base, factor, bias, magic),
    flooredAt(at + 16, base, factor, bias, magic),
    flooredAt(at + 32, base, factor, bias, magic),
    flooredAt(at + 48, base, factor, bias, magic),
  );
}

/** Q4_0, Q5_0 and Q5_1. Without a minimum, the value of the largest magnitude takes the code 0. */
export function encodeNibbles(
  to: usize,
  units: usize,
  hasMinimum: bool,
  hasFifth: bool,
  from: usize,
  spare: usize,
): bool {
  const magic = splat32(MAGIC);
  const top = splat16(hasFifth ? 0x1f1f : 0x0f0f);
  const middle: f32 = hasFifth ? 16 : 8;
  const bias = f32x4.splat(hasMinimum ? 0.5 : middle + 0.5);
  if (reaches(from, units * UNIT_BYTES, TOO_LARGE)) return true;
  for (const end = from + units * UNIT_BYTES; from < end;) {
    for (let block: usize = 0; block < 8; block++) {
      const at = spare + block * 4;
      const values = from + block * BLOCK_BYTES;
      findExtremes(values, at + MINIMA, at + SCALES);
      const least = load<f32>(at, MINIMA);
      const greatest = load<f32>(at, SCALES);
      store<f32>(at, hasMinimum ? greatest - least : extremeOf(values, least, greatest), SCALES);
      if (!hasMinimum) store<f32>(at, 0, MINIMA);
    }
    if (makeScales(spare, hasMinimum ? 2 * middle - 1 : -middle, hasMinimum)) return true;
    for (let block: usize = 0; block < 8; block++) {
      const base = v128.load32_splat(spare + block * 4, MINIMA);
      const factor = v128.load32_splat(spare + block * 4, INVERSES);
      const first = i8x16.min_u(codesAt(from, base, factor, bias, magic), top);
      const last = i8x16.min_u(codesAt(from + 64, base, factor, bias, magic), top);
      store<u16>(to, load<u16>(spare + block * 2, HALF_SCALES));
      to += 2;
      if (hasMinimum) {
        store<u16>(to, load<u16>(spare + block * 2, HALF_MINIMA));
        to += 2;
      }
      if (hasFifth) {
        store<u32>(to, i8x16.bitmask(i16x8.shl(first, 3)) | (i8x16.bitmask(i16x8.shl(last, 3)) << 16));
        to += 4;
      }
      v128.store(to, v128.or(field(first, 0, 15), i16x8.shl(field(last, 0, 15), 4)));
      to += 16;
      from += BLOCK_BYTES;
    }
  }
  return false;
}
