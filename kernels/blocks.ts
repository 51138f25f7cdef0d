// GGUF's blocks. A unit is one block, and gives F32 values. Each run of 16 is `scale * code - least`.
import { field } from "./lanes";

function halfAt(at: usize): f32 {
  const bits = load<u16>(at) as u32;
  const moved = (bits & 0x7fff) << 13;
  const magnitude = moved >= 0x0f800000
    ? reinterpret<f32>(moved | 0x7f800000)
    : reinterpret<f32>(moved) * reinterpret<f32>(0x77800000);
  return reinterpret<f32>(reinterpret<u32>(magnitude) | ((bits & 0x8000) << 16));
}

function emitEight(to: usize, codes: v128, scales: v128, leasts: v128): void {
  v128.store(to, f32x4.sub(f32x4.mul(f32x4.convert_i32x4_s(i32x4.extend_low_i16x8_s(codes)), scales), leasts));
  v128.store(to, f32x4.sub(f32x4.mul(f32x4.convert_i32x4_s(i32x4.extend_high_i16x8_s(codes)), scales), leasts), 16);
}

function emit(to: usize, codes: v128, scale: f32, least: f32): void {
  const scales = f32x4.splat(scale);
  const leasts = f32x4.splat(least);
  emitEight(to, i16x8.extend_low_i8x16_s(codes), scales, leasts);
  emitEight(to + 32, i16x8.extend_high_i8x16_s(codes), scales, leasts);
}

function minus(codes: v128, offset: i32): v128 {
  return i8x16.sub(codes, i8x16.splat(offset as i8));
}

/** `low` with the field of `high` from bit `shift` put at bit `place`. */
function topped(low: v128, high: v128, shift: u32, mask: u32, place: u32): v128 {
  return v128.or(low, i16x8.shl(field(high, shift, mask), place));
}

/** Q4_0, Q4_1, Q5_0 and Q5_1: a scale, perhaps a minimum, perhaps 32 fifth bits, and nibbles that hold the two halves. */
export function ggufNibbles(to: usize, units: usize, hasMinimum: bool, hasFifth: bool, from: usize): bool {
  const fifthAt: usize = hasMinimum ? 4 : 2;
  const nibblesAt = fifthAt + (hasFifth ? 4 : 0);
  const middleCode = hasFifth ? 16 : 8;
  const offset = hasMinimum ? 0 : middleCode;
  const owners = i64x2(0, 0x0101010101010101);
  const bits = i64x2.splat(0x8040201008040201);
  const sixteen = i8x16.splat(hasFifth ? 16 : 0);
  for (const end = to + units * 128; to < end; from += nibblesAt + 16) {
    const scale = halfAt(from);
    const least: f32 = hasMinimum ? -halfAt(from + 2) : 0;
    const nibbles = v128.load(from + nibblesAt);
    for (let half: u32 = 0; half < 2; half++) {
      const fifths = i8x16.eq(
        v128.and(i8x16.swizzle(v128.load16_splat(from + fifthAt + 2 * half), owners), bits),
        bits,
      );
      emit(to, minus(v128.or(field(nibbles, 4 * half, 15), v128.and(fifths, sixteen)), offset), scale, least);
      to += 64;
    }
  }
  return false;
}

/** Q8_0. */
export function ggufBytes(to: usize, units: usize, from: usize): bool {
  for (const end = to + units * 128; to < end; to += 128) {
    emit(to, v128.load(from, 2), halfAt(from), 0);
    emit(to + 64, v128.load(from, 18), halfAt(from), 0);
    from += 34;
  }
  return false;
}

/** The two bits of run `run` among 64 bytes. Each half of the block has 32 of them. */
function pairsOf(at: usize, run: u32): v128 {
  return field(v128.load(at + 32 * (run >> 3) + 16 * (run & 1)), run & 6, 3);
}

/** Q2_K. */
export function ggufTwoBits(to: usize, units: usize, from: usize): bool {
  for (const end = to + units * 1024; to < end; from += 84) {
    const scale = halfAt(from + 80);
    const least = halfAt(from + 82);
    for (let run: u32 = 0; run < 16; run++) {
      const both = load<u8>(from + run) as u32;
      emit(to, pairsOf(from + 16, run), scale * ((both & 15) as f32), least * ((both >> 4) as f32));
      to += 64;
    }
  }
  return false;
}

/** Q3_K. */
export function ggufThreeBits(to: usize, units: usize, from: usize): bool {
  for (const end = to + units * 1024; to < end; from += 110) {
    const scale = halfAt(from + 108);
    for (let run: u32 = 0; run < 16; run++) {
      const low = (load<u8>(from + 96 + (run & 7)) as u32 >> (4 * (run >> 3))) & 15;
      const high = (load<u8>(from + 104 + (run & 3)) as u32 >> (2 * (run >> 2))) & 3;
      const codes = topped(pairsOf(from + 32, run), v128.load(from + 16 * (run & 1)), run >> 1, 1, 2);
      emit(to, minus(codes, 4), scale * (((low | (high << 4)) as i32 - 32) as f32), 0);
      to += 64;
    }
  }
  return false;
}

/** The scale, or at `kind` 4 the minimum, of one of the eight parts of a Q4_K or Q5_K block. */
function sixBitsOf(at: usize, part: u32, kind: u32): f32 {
  if (part < 4) return (load<u8>(at + part + kind) as u32 & 63) as f32;
  return (((load<u8>(at + part + 4) as u32 >> kind) & 15) | ((load<u8>(at + part - 4 + kind) as u32 >> 6) << 4)) as f32;
}

/** Q4_K and Q5_K. */
export function ggufFourBits(to: usize, units: usize, hasFifth: bool, from: usize): bool {
  const nibblesAt: usize = hasFifth ? 48 : 16;
  for (const end = to + units * 1024; to < end; from += nibblesAt + 128) {
    const allScale = halfAt(from);
    const allLeast = halfAt(from + 2);
    for (let part: u32 = 0; part < 8; part++) {
      const scale = allScale * sixBitsOf(from + 4, part, 0);
      const least = allLeast * sixBitsOf(from + 4, part, 4);
      for (let at = from; at < from + 32; at += 16) {
        const nibbles = field(v128.load(at + nibblesAt + 32 * (part >> 1)), 4 * (part & 1), 15);
        emit(to, hasFifth ? topped(nibbles, v128.load(at, 16), part, 1, 4) : nibbles, scale, least);
        to += 64;
      }
    }
  }
  return false;
}

/** Q6_K. */
export function ggufSixBits(to: usize, units: usize, from: usize): bool {
  for (const end = to + units * 1024; to < end; from += 210) {
    const scale = halfAt(from + 208);
    for (let run: u32 = 0; run < 16; run++) {
      const low = field(v128.load(from + 64 * (run >> 3) + 16 * (run & 3)), run & 4, 15);
      emit(
        to,
        minus(v128.or(low, i16x8.shl(pairsOf(from + 128, run), 4)), 32),
        scale * (load<i8>(from + 192 + run) as f32),
        0,
      );
      to += 64;
    }
  }
  return false;
}

function emitLookedUp(to: usize, nibbles: v128, table: v128, scale: f32): void {
  emit(to, i8x16.swizzle(table, field(nibbles, 0, 15)), scale, 0);
  emit(to + 64, i8x16.swizzle(table, field(nibbles, 4, 15)), scale, 0);
}

/** IQ4_NL, and with `isLarge` IQ4_XS. */
export function ggufNonLinear(to: usize, units: usize, isLarge: bool, from: usize): bool {
  const table = i8x16(-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113);
  if (!isLarge) {
    for (; units > 0; units--) {
      emitLookedUp(to, v128.load(from, 2), table, halfAt(from));
      from += 18;
      to += 128;
    }
    return false;
  }
  for (; units > 0; units--) {
    const scale = halfAt(from);
    const highs = load<u16>(from, 2) as u32;
    const lows = load<u32>(from, 4);
    for (let part: u32 = 0; part < 8; part++) {
      const own = ((lows >> (4 * part)) & 15) | (((highs >> (2 * part)) & 3) << 4);
      emitLookedUp(to, v128.load(from + 8 + 16 * part), table, scale * ((own as i32 - 32) as f32));
      to += 128;
    }
    from += 136;
  }
  return false;
}

/** Twice the values of FP4, so that they are whole. The scales are halved to match. */
function doubledFp4(): v128 {
  return i8x16(0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12);
}

/** Half of an E4M3 scale that has no sign. ggml reads its NaN as 0. */
function halvedE4m3(byte: u32): f32 {
  if (byte == 0x7f) return 0;
  const bits = byte & 0x7f;
  return bits < 8 ? (bits as f32) / 1024 : reinterpret<f32>((bits << 20) + (119 << 23));
}

/** NVFP4: four scales, then for each of them eight bytes whose nibbles hold the two halves of 16 values. */
export function ggufShortFloats(to: usize, units: usize, from: usize): bool {
  const table = doubledFp4();
  for (const end = to + units * 256; to < end; from += 36) {
    for (let run: usize = 0; run < 4; run++) {
      const bytes = v128.load64_zero(from + 4 + 8 * run);
      const codes = v128.shuffle<u64>(field(bytes, 0, 15), field(bytes, 4, 15), 0, 2);
      emit(to, i8x16.swizzle(table, codes), halvedE4m3(load<u8>(from + run)), 0);
      to += 64;
    }
  }
  return false;
}

/** MXFP4. */
export function ggufFloats(to: usize, units: usize, from: usize): bool {
  const table = doubledFp4();
  for (const end = to + units * 128; to < end; to += 128) {
    const exponent = load<u8>(from) as u32;
    emitLookedUp(
      to,
      v128.load(from, 1),
      table,
      reinterpret<f32>(exponent < 2 ? 0x200000 << exponent : (exponent - 1) << 23),
    );
    from += 17;
  }
  return false;
}
