// GGUF's blocks of 256 values, in which each group has its scale as a multiple of the block's. ../blocks.ts decodes them.
// A unit is one block of F32 values. Both kernels refuse what is not finite, and a scale that overflows F16.
import { splat32 } from "../constants";
import { f16ToF32 } from "../decode";
import { f32ToF16 } from "../encode";
import { field } from "../lanes";
import {
  MINIMA,
  prepare,
  SCALES,
  searchScales,
  searchWithMinima,
  settleScales,
  settleWithMinima,
  STATE_BYTES,
} from "./search";
import { clamped, inverses, MAGIC, narrowed, reaches, TOO_LARGE, whole } from "./vectors";

const BLOCK_BYTES: usize = 1024;

// In the spare memory.
/** The block's scale and minimum in F32, and in F16. */
const FACTORS: usize = 0;
const HALVES: usize = 32;
/** One byte for each value. */
const CODES: usize = 64;
const STATES: usize = CODES + 256;

/** The address of a group's lane in the vector at `offset` of its state. */
function laneOf(spare: usize, group: usize, offset: usize): usize {
  return spare + STATES + (group >> 2) * STATE_BYTES + offset + (group & 3) * 4;
}

/** Of the scales or the minima of the groups, the one with the largest magnitude. */
function extremeOf(spare: usize, groups: usize, offset: usize): f32 {
  let extreme: f32 = 0;
  for (let group: usize = 0; group < groups; group++) {
    const value = load<f32>(laneOf(spare, group, offset));
    extreme = select<f32>(value, extreme, abs(value) > abs(extreme));
  }
  return extreme;
}

/** Rounds the block's scale and minimum to F16. Returns whether one overflows. */
function roundFactors(spare: usize, scale: f32, minimum: f32): bool {
  const exact = f32x4(scale, minimum, 0, 0);
  // Subnormal halves are far apart, so rounding down to one would clip values. They are rounded up, unless one is close.
  const steps = f32x4.ceil(f32x4.mul(f32x4.abs(exact), f32x4.splat(16777216 * 0.9995)));
  const raised = v128.bitselect(exact, f32x4.mul(steps, f32x4.splat(1 / 16777216.0)), i32x4.splat(0x80000000));
  v128.store(spare, v128.bitselect(raised, exact, f32x4.lt(steps, f32x4.splat(1024))), FACTORS);
  v128.store(spare, i32x4.splat(0), FACTORS + 16);
  const overflows = f32ToF16(spare + FACTORS, spare + HALVES, 8, false);
  f16ToF32(spare + HALVES, spare + FACTORS, 4);
  return overflows;
}

function nearestAt(at: usize, minimum: v128, factor: v128, lowest: v128, highest: v128, magic: v128): v128 {
  return whole(clamped(f32x4.mul(f32x4.add(v128.load(at), minimum), factor), lowest, highest), magic);
}

/** Rounds `count` values to the nearest of `scale * code - minimum`, and stores each code as a signed byte. */
function roundGroup(to: usize, from: usize, count: usize, scale: f32, minimum: f32, lowest: f32, highest: f32): void {
  const magic = splat32(MAGIC);
  const factor = inverses(f32x4.splat(scale));
  const minima = f32x4.splat(minimum);
  const low = f32x4.splat(lowest);
  const high = f32x4.splat(highest);
  for (const end = to + count; to < end; to += 16) {
    const a = nearestAt(from, minima, factor, low, high, magic);
    const b = nearestAt(from + 16, minima, factor, low, high, magic);
    const c = nearestAt(from + 32, minima, factor, low, high, magic);
    v128.store(to, narrowed(a, b, c, nearestAt(from + 48, minima, factor, low, high, magic)));
    from += 64;
  }
}

/** The low nibbles of two vectors of codes, with those of `high` on top. */
function nibblesOf(low: v128, high: v128): v128 {
  return v128.or(field(low, 0, 15), i16x8.shl(field(high, 0, 15), 4));
}

/** The twelve bytes that hold six bits for the scale and for the minimum of each group. */
function packMultiples(to: usize, spare: usize): void {
  for (let group: usize = 0; group < 4; group++) {
    const scale = load<f32>(laneOf(spare, group + 4, SCALES)) as u32;
    const minimum = load<f32>(laneOf(spare, group + 4, MINIMA)) as u32;
    store<u8>(to + group, (load<f32>(laneOf(spare, group, SCALES)) as u32) | ((scale >> 4) << 6));
    store<u8>(to + group, (load<f32>(laneOf(spare, group, MINIMA)) as u32) | ((minimum >> 4) << 6), 4);
    store<u8>(to + group, (scale & 15) | (minimum << 4), 8);
  }
}

/** Q4_K and Q5_K: eight groups of 32. */
export function encodeWithMinima(to: usize, units: usize, hasFifth: bool, from: usize, spare: usize): bool {
  const top: u32 = hasFifth ? 31 : 15;
  const nibblesAt: usize = hasFifth ? 48 : 16;
  const states = spare + STATES;
  const codes = spare + CODES;
  for (const end = from + units * BLOCK_BYTES; from < end; from += BLOCK_BYTES) {
    if (reaches(from, BLOCK_BYTES, TOO_LARGE)) return true;
    for (let half: usize = 0; half < 2; half++) {
      prepare(states + half * STATE_BYTES, from + half * 512, 32, true);
      searchWithMinima(states + half * STATE_BYTES, top);
    }
    if (roundFactors(spare, extremeOf(spare, 8, SCALES) / 63, extremeOf(spare, 8, MINIMA) / 63)) return true;
    const scaleUnit = load<f32>(spare, FACTORS);
    const minimumUnit = load<f32>(spare, FACTORS + 4);
    settleWithMinima(states, top, scaleUnit, minimumUnit);
    settleWithMinima(states + STATE_BYTES, top, scaleUnit, minimumUnit);
    for (let group: usize = 0; group < 8; group++) {
      const scale = scaleUnit * load<f32>(laneOf(spare, group, SCALES));
      const minimum = minimumUnit * load<f32>(laneOf(spare, group, MINIMA));
      roundGroup(codes + group * 32, from + group * 128, 32, scale, minimum, 0, top as f32);
    }
    store<u32>(to, load<u32>(spare, HALVES));
    packMultiples(to + 4, spare);
    for (let column: usize = 0; column < 32; column += 16) {
      let fifths = i32x4.splat(0);
      for (let pair: u32 = 0; pair < 4; pair++) {
        const low = v128.load(codes + pair * 64 + column);
        const high = v128.load(codes + pair * 64 + column, 32);
        v128.store(to + nibblesAt + pair * 32 + column, nibblesOf(low, high));
        fifths = v128.or(fifths, i16x8.shl(v128.or(field(low, 4, 1), field(high, 3, 2)), 2 * pair));
      }
      if (hasFifth) v128.store(to + column, fifths, 16);
    }
    to += nibblesAt + 128;
  }
  return false;
}

/** Q6_K: sixteen groups of 16. */
export function encodeSixBits(to: usize, units: usize, from: usize, spare: usize): bool {
  const states = spare + STATES;
  const codes = spare + CODES;
  const middle = splat32(0x20202020);
  for (const end = from + units * BLOCK_BYTES; from < end; from += BLOCK_BYTES) {
    if (reaches(from, BLOCK_BYTES, TOO_LARGE)) return true;
    for (let quarter: usize = 0; quarter < 4; quarter++) {
      prepare(states + quarter * STATE_BYTES, from + quarter * 256, 16, false);
      searchScales(states + quarter * STATE_BYTES);
    }
    if (roundFactors(spare, extremeOf(spare, 16, SCALES) / -128, 0)) return true;
    const scaleUnit = load<f32>(spare, FACTORS);
    for (let quarter: usize = 0; quarter < 4; quarter++) settleScales(states + quarter * STATE_BYTES, scaleUnit);
    for (let group: usize = 0; group < 16; group++) {
      const multiple = load<f32>(laneOf(spare, group, SCALES));
      roundGroup(codes + group * 16, from + group * 64, 16, scaleUnit * multiple, 0, -32, 31);
      store<i8>(to + group, multiple as i32, 192);
    }
    for (let run: usize = 0; run < 4; run++) {
      const half = run >> 1;
      const column = (run & 1) * 16;
      const at = codes + half * 128 + column;
      const a = i8x16.add(v128.load(at), middle);
      const b = i8x16.add(v128.load(at, 32), middle);
      const c = i8x16.add(v128.load(at, 64), middle);
      const d = i8x16.add(v128.load(at, 96), middle);
      v128.store(to + half * 64 + column, nibblesOf(a, c));
      v128.store(to + half * 64 + column, nibblesOf(b, d), 32);
      const tops = nibblesOf(v128.or(field(a, 4, 3), field(b, 2, 12)), v128.or(field(c, 4, 3), field(d, 2, 12)));
      v128.store(to + half * 32 + column, tops, 128);
    }
    store<u16>(to, load<u16>(spare, HALVES), 208);
    to += 210;
  }
  return false;
}
