// From packed codes to values: unpacking to bytes, looking bytes up, and scaling by groups.
import { splat16, splat32 } from "./constants";
import { bytesToF32 } from "./decode";
import { field, firstPairs, lastPairs } from "./lanes";

/** A unit is eight codes of a stream of bits, which starts at the lowest. Nibbles may come in the other order. */
export function unpackStream(to: usize, units: usize, bits: u32, isHighFirst: bool, from: usize): bool {
  const end = to + units * 8;
  const shift: u32 = isHighFirst ? 4 : 0;
  if (bits == 4) {
    for (; to < end; to += 32) {
      const bytes = v128.load(from);
      const first = field(bytes, shift, 15);
      const second = field(bytes, 4 - shift, 15);
      v128.store(to, firstPairs(first, second));
      v128.store(to, lastPairs(first, second), 16);
      from += 16;
    }
    return false;
  }
  // Each lane takes a unit. Three steps spread its halves, then its quarters, then its eighths.
  const halves = i64x2.splat(((1 as u64) << (4 * bits)) - 1);
  const quarters = i32x4.splat((1 << (2 * bits)) - 1);
  const eighths = splat16((1 << bits) - 1);
  for (; to < end; to += 16) {
    let words = v128.load64_lane(from + bits, v128.load64_zero(from), 1);
    words = v128.or(v128.and(words, halves), i64x2.shl(v128.and(i64x2.shr_u(words, 4 * bits), halves), 32));
    words = v128.or(v128.and(words, quarters), i32x4.shl(i32x4.shr_u(words, 2 * bits), 16));
    v128.store(to, v128.or(v128.and(words, eighths), i16x8.shl(i16x8.shr_u(words, bits), 8)));
    from += 2 * bits;
  }
  return false;
}

/** A unit is a row of `columns` codes, which is a stream of its own that is padded to `rowBytes`. */
export function unpackRows(to: usize, units: usize, columns: usize, rowBytes: usize, bits: u32, from: usize): bool {
  for (let row: usize = 0; row < units; row++) {
    unpackStream(to + row * columns, (columns + 7) / 8, bits, false, from + row * rowBytes);
  }
  return false;
}

/** A unit is one row of words, and gives a row of codes for each field in a word. AWQ has the even rows first. */
export function unpackDown(
  to: usize,
  units: usize,
  columns: usize,
  wordBytes: usize,
  bits: u32,
  isAwq: bool,
  from: usize,
): bool {
  const mask: u32 = (1 << bits) - 1;
  const masks = splat32(mask);
  const fields = wordBytes as u32 * 8 / bits;
  for (let unit: usize = 0; unit < units; unit++) {
    for (let row: u32 = 0; row < fields; row++) {
      const shift = bits * (isAwq ? (row >> 1) + 4 * (row & 1) : row);
      for (let column: usize = 0; column < columns; column += 16) {
        const at = from + column * wordBytes;
        v128.store(
          to + column,
          wordBytes == 1
            ? field(v128.load(at), shift, mask)
            : i8x16.narrow_i16x8_u(fieldsOf(at, shift, masks), fieldsOf(at + 32, shift, masks)),
        );
      }
      to += columns;
    }
    from += columns * wordBytes;
  }
  return false;
}

function fieldsOf(at: usize, shift: u32, masks: v128): v128 {
  return i16x8.narrow_i32x4_u(
    v128.and(i32x4.shr_u(v128.load(at), shift), masks),
    v128.and(i32x4.shr_u(v128.load(at, 16), shift), masks),
  );
}

/** A unit is a word, and gives it with 1 added to each field of `bits`. Unless it `carries`, each field wraps by itself. */
export function incrementFields(to: usize, units: usize, bits: u32, carries: bool, from: usize): bool {
  const ones: u32 = u32.MAX_VALUE / (((1 as u32) << bits) - 1);
  const tops: u32 = carries ? 0 : ones << (bits - 1);
  for (let at: usize = 0; at < units * 4; at += 4) {
    const word = load<u32>(from + at);
    store<u32>(to + at, ((word & ~tops) + ones) ^ (word & tops));
  }
  return false;
}

/** A unit is 16 codes, each of which picks one of the F32 `entries` of a table: 16 or 256. */
export function lookUp(to: usize, units: usize, entries: u32, from: usize, table: usize): bool {
  if (entries > 16) return bytesToF32(from, to, units * 16, table);
  // Split the table into four byte planes, in the padding after it, so that one swizzle looks up 16 codes in a plane.
  for (let i: usize = 0; i < 64; i++) store<u8>(table + 64 + (i & 3) * 16 + (i >> 2), load<u8>(table + i));
  const a = v128.load(table, 64);
  const b = v128.load(table, 80);
  const c = v128.load(table, 96);
  const d = v128.load(table, 112);
  for (const end = from + units * 16; from < end; from += 16) {
    const codes = v128.load(from);
    const first = i8x16.swizzle(a, codes);
    const second = i8x16.swizzle(b, codes);
    const third = i8x16.swizzle(c, codes);
    const fourth = i8x16.swizzle(d, codes);
    storeHalves(to, firstPairs(first, second), firstPairs(third, fourth));
    storeHalves(to + 32, lastPairs(first, second), lastPairs(third, fourth));
    to += 64;
  }
  return false;
}

function storeHalves(to: usize, low: v128, high: v128): void {
  v128.store(to, v128.shuffle<u16>(low, high, 0, 8, 1, 9, 2, 10, 3, 11));
  v128.store(to, v128.shuffle<u16>(low, high, 4, 12, 5, 13, 6, 14, 7, 15), 16);
}

const ZERO_POINTS = 1;
const BIASES = 2;
const IGNORE = 0;
const REFUSE = 1;

/** Replaces each infinite product of finite numbers in a row by the largest finite one. Returns whether there was any. */
function clampProducts(products: usize, values: usize, scales: usize, columns: usize, group: usize): bool {
  let hasOverflow = false;
  for (let first: usize = 0; first < columns; first += group) {
    const magnitude = abs(load<f32>(scales));
    scales += 4;
    // Only a scale above 1 can make a finite value overflow, and such scales are rare.
    if (magnitude <= 1 || !isFinite(magnitude)) continue;
    for (let at = first * 4; at < min(columns, first + group) * 4; at += 4) {
      const product = load<f32>(products + at);
      if (abs(product) != Infinity || !isFinite(load<f32>(values + at))) continue;
      store<f32>(products + at, copysign(f32.MAX_VALUE, product));
      hasOverflow = true;
    }
  }
  return hasOverflow;
}

/**
 * A unit is a row, and gives `(value - zero) * scale + bias` with one scale for each `group` of columns. A third input
 * may add to `zero` or to `bias` for each group, as `terms` says. The last may give the group of each column. `onOverflow`
 * says whether a product that F32 cannot hold is left infinite, refused or saturated.
 */
export function scaleGroups(
  to: usize,
  units: usize,
  columns: usize,
  group: usize,
  groups: usize,
  terms: u32,
  zero: f32,
  bias: f32,
  onOverflow: u32,
  from: usize,
  scales: usize,
  third: usize,
  fourth: usize,
): bool {
  const indices = terms ? fourth : third;
  let isShuffled = false;
  // compressed-tensors fills the indices with -1 if it has none.
  if (indices && load<i32>(indices) != -1) {
    for (let column: usize = 0; column < columns; column++) {
      const index = load<u32>(indices + column * 4) as usize;
      if (index >= groups) return true;
      if (column - index * group >= group) isShuffled = true;
    }
  }
  for (let row: usize = 0; row < units; row++) {
    if (isShuffled) {
      for (let at: usize = 0; at < columns * 4; at += 4) {
        const index = load<u32>(indices + at) << 2;
        const own = terms == ZERO_POINTS ? zero + load<f32>(third + index) : zero;
        store<f32>(to + at, (load<f32>(from + at) - own) * load<f32>(scales + index));
      }
    } else {
      for (let index: usize = 0; index < groups; index++) {
        const factors = v128.load32_splat(scales + index * 4);
        const end = min(columns, (index + 1) * group) * 4;
        const zeros = f32x4.splat(terms == ZERO_POINTS ? zero + load<f32>(third + index * 4) : zero);
        const biases = f32x4.splat(terms == BIASES ? load<f32>(third + index * 4) : bias);
        for (let at = index * group * 4; at < end; at += 32) {
          v128.store(to + at, f32x4.add(f32x4.mul(f32x4.sub(v128.load(from + at), zeros), factors), biases));
          v128.store(to + at, f32x4.add(f32x4.mul(f32x4.sub(v128.load(from + at, 16), zeros), factors), biases), 16);
        }
      }
    }
    if (onOverflow != IGNORE && clampProducts(to, from, scales, columns, group) && onOverflow == REFUSE) return true;
    from += columns * 4;
    to += columns * 4;
    scales += groups * 4;
    third += groups * 4;
  }
  return false;
}

/** A unit is a row, which is multiplied by a row of `factors`, element by element. */
export function scaleColumns(to: usize, units: usize, columns: usize, from: usize, factors: usize): bool {
  for (let row: usize = 0; row < units; row++) {
    for (let at: usize = 0; at < columns * 4; at += 16) {
      v128.store(to + at, f32x4.mul(v128.load(from + at), v128.load(factors + at)));
    }
    from += columns * 4;
    to += columns * 4;
  }
  return false;
}

/** A unit is four values, which are multiplied or divided by one number. */
export function scaleAll(to: usize, units: usize, isDivision: bool, from: usize, number: usize): bool {
  const numbers = v128.load32_splat(number);
  for (let at: usize = 0; at < units * 16; at += 16) {
    v128.store(
      to + at,
      isDivision ? f32x4.div(v128.load(from + at), numbers) : f32x4.mul(v128.load(from + at), numbers),
    );
  }
  return false;
}

function hasBits(from: usize, count: usize, mask: u32): bool {
  for (let at = from; at < from + count; at++) if (load<u8>(at) & mask) return true;
  return false;
}

/**
 * A unit is 16 bytes, which are copied. Refuses if the `mask` of each of `count` bytes at `edge` is zero, as padding
 * is, unless those at `inner` are zero too.
 */
export function refusePadding(
  to: usize,
  units: usize,
  count: usize,
  mask: u32,
  from: usize,
  edge: usize,
  inner: usize,
): bool {
  for (let at: usize = 0; at < units * 16; at += 16) v128.store(to + at, v128.load(from + at));
  return !hasBits(edge, count, mask) && hasBits(inner, count, 0xff);
}
