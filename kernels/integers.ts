// Integers pass through 64 bits, read as signed or unsigned by the caller's flag.

export function widenInteger(from: usize, to: usize, count: usize, bytes: usize, signed: bool): bool {
  const unused = 64 - (bytes as i64) * 8;
  for (let i: usize = 0; i < count; i++) {
    const top = load<i64>(from + i * bytes) << unused;
    store<i64>(to + i * 8, signed ? top >> unused : top >>> unused);
  }
  return false;
}

export function narrowInteger(
  from: usize,
  to: usize,
  count: usize,
  saturate: bool,
  fromSigned: bool,
  bytes: usize,
  signed: bool,
): bool {
  const most = u64.MAX_VALUE >> (64 - (bytes as u64) * 8 + (signed as u64));
  const least: i64 = signed ? ~(most as i64) : 0;
  let overflow = false;
  for (let i: usize = 0; i < count; i++) {
    const value = load<i64>(from + i * 8);
    const kept = fromSigned && value < 0 ? max(value, least) : min(value as u64, most) as i64;
    if (kept != value) overflow = true;
    // The next element overwrites the upper bytes.
    store<i64>(to + i * bytes, kept);
  }
  return overflow && !saturate;
}

/** With `toOdd`, bits that F64 would drop are folded into a kept one, so that rounding again equals rounding once. */
export function integerToF64(from: usize, to: usize, count: usize, signed: bool, toOdd: bool): bool {
  for (let at: usize = 0; at < count * 8; at += 8) {
    const value = load<i64>(from + at);
    const negative = signed && value < 0;
    let magnitude = (negative ? -value : value) as u64;
    if (toOdd && magnitude >> 53 != 0 && (magnitude & 0x7ff) != 0) magnitude = (magnitude & ~0x7ff) | 0x800;
    store<f64>(to + at, negative ? -(magnitude as f64) : magnitude as f64);
  }
  return false;
}

/** Drops the fraction, as PyTorch and NumPy do. NaN and the infinities are out of range; NaN saturates to 0. */
export function f64ToInteger(from: usize, to: usize, count: usize, saturate: bool, signed: bool): bool {
  const least: f64 = signed ? -9223372036854775808.0 : 0;
  const limit: f64 = signed ? -least : 18446744073709551616.0;
  let overflow = false;
  for (let at: usize = 0; at < count * 8; at += 8) {
    const whole = trunc(load<f64>(from + at));
    if (!(whole >= least && whole < limit)) overflow = true;
    store<i64>(to + at, signed ? whole as i64 : (whole as u64) as i64);
  }
  return overflow && !saturate;
}

export function f64ToBool(from: usize, to: usize, count: usize): bool {
  for (let i: usize = 0; i < count; i++) store<u8>(to + i, (load<f64>(from + i * 8) != 0) as u8);
  return false;
}
