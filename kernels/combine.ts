// Sums and products of tensors, for `apply` nodes. They are compiled into a module of their own, sum_kernels.ts.

/** A unit is 16 bytes of `left * a + right * b`, in F32 or F64. */
export function weightedSum(to: usize, units: usize, isF64: bool, a: f64, b: f64, left: usize, right: usize): bool {
  const first = isF64 ? f64x2.splat(a) : f32x4.splat(a as f32);
  const second = isF64 ? f64x2.splat(b) : f32x4.splat(b as f32);
  if (isF64) {
    for (let at: usize = 0; at < units * 16; at += 16) {
      v128.store(to + at, f64x2.add(f64x2.mul(v128.load(left + at), first), f64x2.mul(v128.load(right + at), second)));
    }
  } else {
    for (let at: usize = 0; at < units * 16; at += 16) {
      v128.store(to + at, f32x4.add(f32x4.mul(v128.load(left + at), first), f32x4.mul(v128.load(right + at), second)));
    }
  }
  return false;
}

/** A panel is some columns of `down`, packed together. It is sized to stay in the L1 cache while all rows use it. */
const PANEL_BYTES: usize = 24576;

/** `addLowRank` with nothing to add to. */
export function lowRank(
  to: usize,
  units: usize,
  columns: usize,
  rank: usize,
  scale: f32,
  up: usize,
  down: usize,
  spare: usize,
): bool {
  return addLowRank(to, units, columns, rank, scale, 0, up, down, spare);
}

/** A unit is a row of `from + scale * up * down`. `spare` has room for a panel, and for `up` in groups of four rows. */
export function addLowRank(
  to: usize,
  units: usize,
  columns: usize,
  rank: usize,
  scale: f32,
  from: usize,
  up: usize,
  down: usize,
  spare: usize,
): bool {
  const rowBytes = columns * 4;
  const upBytes = rank * 4;
  const last = units - 1;
  const panelBytes = max<usize>(32, PANEL_BYTES / rank / 32 * 32);
  if (columns < 8) {
    for (let i: usize = 0; i < units * columns; i++) {
      let sum: f32 = 0;
      for (let k: usize = 0; k < rank; k++) {
        sum += load<f32>(up + i / columns * upBytes + k * 4) * load<f32>(down + k * rowBytes + i % columns * 4);
      }
      store<f32>(to + i * 4, (from ? load<f32>(from + i * 4) : 0) + sum * scale);
    }
    return false;
  }
  const groups = spare + rank * panelBytes;
  for (let row: usize = 0; row < ((units + 3) & ~3); row++) {
    const source = up + min(row, last) * upBytes;
    const target = groups + (row & ~3) * upBytes + (row & 3) * 4;
    for (let k: usize = 0; k < upBytes; k += 4) store<u32>(target + k * 4, load<u32>(source + k));
  }
  // Four rows by eight columns are summed at a time. At the edges some are done twice, with the same result.
  for (let panel: usize = 0; panel < rowBytes; panel += panelBytes) {
    const end = min(rowBytes, panel + panelBytes);
    for (let k: usize = 0; k < rank; k++) {
      let packed = spare + k * 32;
      for (let at = panel; at < end; at += 32) {
        const source = down + k * rowBytes + min(at, rowBytes - 32);
        v128.store(packed, v128.load(source));
        v128.store(packed, v128.load(source, 16), 16);
        packed += rank * 32;
      }
    }
    for (let row: usize = 0; row < units; row += 4) {
      const second = min(row + 1, last);
      const third = min(row + 2, last);
      const fourth = min(row + 3, last);
      const ups = groups + row * upBytes;
      let packed = spare;
      for (let at = panel; at < end; at += 32) {
        let a0 = f32x4.splat(0);
        let a1 = a0;
        let b0 = a0;
        let b1 = a0;
        let c0 = a0;
        let c1 = a0;
        let d0 = a0;
        let d1 = a0;
        const stop = ups + rank * 16;
        for (let factors = ups; factors < stop; factors += 16) {
          const left = v128.load(packed);
          const right = v128.load(packed, 16);
          // One load and four shuffles beat four loads where each load has its bounds checked, as on Deno.
          const all = v128.load(factors);
          const a = v128.shuffle<u32>(all, all, 0, 0, 0, 0);
          a0 = f32x4.add(a0, f32x4.mul(a, left));
          a1 = f32x4.add(a1, f32x4.mul(a, right));
          const b = v128.shuffle<u32>(all, all, 1, 1, 1, 1);
          b0 = f32x4.add(b0, f32x4.mul(b, left));
          b1 = f32x4.add(b1, f32x4.mul(b, right));
          const c = v128.shuffle<u32>(all, all, 2, 2, 2, 2);
          c0 = f32x4.add(c0, f32x4.mul(c, left));
          c1 = f32x4.add(c1, f32x4.mul(c, right));
          const d = v128.shuffle<u32>(all, all, 3, 3, 3, 3);
          d0 = f32x4.add(d0, f32x4.mul(d, left));
          d1 = f32x4.add(d1, f32x4.mul(d, right));
          packed += 32;
        }
        const column = min(at, rowBytes - 32);
        const scales = f32x4.splat(scale);
        addEight(to, from, row * rowBytes + column, f32x4.mul(a0, scales), f32x4.mul(a1, scales));
        addEight(to, from, second * rowBytes + column, f32x4.mul(b0, scales), f32x4.mul(b1, scales));
        addEight(to, from, third * rowBytes + column, f32x4.mul(c0, scales), f32x4.mul(c1, scales));
        addEight(to, from, fourth * rowBytes + column, f32x4.mul(d0, scales), f32x4.mul(d1, scales));
      }
    }
  }
  return false;
}

function addEight(to: usize, from: usize, at: usize, first: v128, second: v128): void {
  if (from) {
    first = f32x4.add(v128.load(from + at), first);
    second = f32x4.add(v128.load(from + at, 16), second);
  }
  v128.store(to + at, first);
  v128.store(to + at, second, 16);
}

/** A unit is a row, which is brought to its length in `lengths`. A row of zeros stays one. */
export function setRowLengths(to: usize, units: usize, columns: usize, from: usize, lengths: usize): bool {
  for (let row: usize = 0; row < units; row++) {
    let squares = f32x4.splat(0);
    let sum: f64 = 0;
    let at: usize = 0;
    for (; at + 16 <= columns * 4; at += 16) {
      squares = f32x4.add(squares, f32x4.mul(v128.load(from + at), v128.load(from + at)));
    }
    for (; at < columns * 4; at += 4) sum += load<f32>(from + at) * load<f32>(from + at);
    sum += (f32x4.extract_lane(squares, 0) as f64) + f32x4.extract_lane(squares, 1) + f32x4.extract_lane(squares, 2) +
      f32x4.extract_lane(squares, 3);
    const factors = f32x4.splat(sum == 0 ? 0 : load<f32>(lengths + row * 4) / (sqrt(sum) as f32));
    for (at = 0; at < columns * 4; at += 16) v128.store(to + at, f32x4.mul(v128.load(from + at), factors));
    from += columns * 4;
    to += columns * 4;
  }
  return false;
}

/** A unit is a row of `left` times one of `right`, element by element. The rows of `right` lie `stride` bytes apart. */
export function multiplyRows(to: usize, units: usize, rowBytes: usize, stride: usize, left: usize, right: usize): bool {
  for (const end = to + units * rowBytes; to < end; to += rowBytes) {
    for (let at: usize = 0; at < rowBytes; at += 16) {
      v128.store(to + at, f32x4.mul(v128.load(left + at), v128.load(right + at)));
    }
    left += rowBytes;
    right += stride;
  }
  return false;
}

/** A unit is a row of `right`, which has `width` elements, times each of the `count` elements in a row of `left`. */
export function outerProducts(to: usize, units: usize, count: usize, width: usize, left: usize, right: usize): bool {
  for (let row: usize = 0; row < units; row++) {
    for (const end = left + count * 4; left < end; left += 4) {
      const factor = v128.load32_splat(left);
      for (let at: usize = 0; at < width * 4; at += 16) v128.store(to + at, f32x4.mul(v128.load(right + at), factor));
      to += width * 4;
    }
    right += width * 4;
  }
  return false;
}

/** A unit is the sum of the squares in each column of so many `rows`. */
export function columnSquares(to: usize, units: usize, rows: usize, columns: usize, from: usize): bool {
  const rowBytes = columns * 4;
  for (const end = to + units * rowBytes; to < end; to += rowBytes) {
    for (let at: usize = 0; at < rowBytes; at += 16) v128.store(to + at, f32x4.splat(0));
    for (let row: usize = 0; row < rows; row++) {
      for (let at: usize = 0; at < rowBytes; at += 16) {
        const values = v128.load(from + at);
        v128.store(to + at, f32x4.add(v128.load(to + at), f32x4.mul(values, values)));
      }
      from += rowBytes;
    }
  }
  return false;
}
