// Copies that reorder bytes. Unlike a conversion, they write nothing outside their result.

/** Copies `count` runs of `length` bytes, which start `stride` apart, to lie end to end. */
export function gather(from: usize, to: usize, count: usize, stride: isize, length: usize): void {
  const end = to + count * length;
  if (length == 2) {
    for (; to < end; to += 2) {
      store<u16>(to, load<u16>(from));
      from += stride;
    }
  } else if (length == 4) {
    for (; to < end; to += 4) {
      store<u32>(to, load<u32>(from));
      from += stride;
    }
  } else if (length == 8) {
    for (; to < end; to += 8) {
      store<u64>(to, load<u64>(from));
      from += stride;
    }
  } else if (length < 16) {
    for (; to < end; to += length) {
      for (let at: usize = 0; at < length; at++) store<u8>(to + at, load<u8>(from + at));
      from += stride;
    }
  } else {
    for (; to < end; to += length) {
      let at: usize = 0;
      for (; at + 32 <= length; at += 32) {
        v128.store(to + at, v128.load(from + at));
        v128.store(to + at, v128.load(from + at, 16), 16);
      }
      if (at + 16 <= length) v128.store(to + at, v128.load(from + at));
      v128.store(to + length - 16, v128.load(from + length - 16));
      from += stride;
    }
  }
}

/** Stores four columns of four 32-bit words as rows. */
function turnWords(a: v128, b: v128, c: v128, d: v128, to: usize, rowBytes: usize): void {
  const ab = v128.shuffle<u32>(a, b, 0, 4, 1, 5);
  const cd = v128.shuffle<u32>(c, d, 0, 4, 1, 5);
  const ba = v128.shuffle<u32>(a, b, 2, 6, 3, 7);
  const dc = v128.shuffle<u32>(c, d, 2, 6, 3, 7);
  v128.store(to, v128.shuffle<u64>(ab, cd, 0, 2));
  v128.store(to + rowBytes, v128.shuffle<u64>(ab, cd, 1, 3));
  v128.store(to + 2 * rowBytes, v128.shuffle<u64>(ba, dc, 0, 2));
  v128.store(to + 3 * rowBytes, v128.shuffle<u64>(ba, dc, 1, 3));
}

/** Transposes 8 by 8 items of 2 bytes, by interleaving pairs of columns and transposing those as 32-bit words. */
function turnHalves(from: usize, stride: isize, to: usize, rowBytes: usize): void {
  const a = v128.load(from);
  const b = v128.load(from + stride);
  const c = v128.load(from + 2 * stride);
  const d = v128.load(from + 3 * stride);
  const e = v128.load(from + 4 * stride);
  const f = v128.load(from + 5 * stride);
  const g = v128.load(from + 6 * stride);
  const h = v128.load(from + 7 * stride);
  turnWords(firstWords(a, b), firstWords(c, d), firstWords(e, f), firstWords(g, h), to, rowBytes);
  turnWords(lastWords(a, b), lastWords(c, d), lastWords(e, f), lastWords(g, h), to + 4 * rowBytes, rowBytes);
}

function firstWords(low: v128, high: v128): v128 {
  return v128.shuffle<u16>(low, high, 0, 8, 1, 9, 2, 10, 3, 11);
}

function lastWords(low: v128, high: v128): v128 {
  return v128.shuffle<u16>(low, high, 4, 12, 5, 13, 6, 14, 7, 15);
}

/**
 * Writes a row-major matrix of items of `size` bytes, from columns that are contiguous and start `stride` apart. It works
 * in tiles: walking along a row would miss the cache at every step, since the columns are often a power of two apart.
 */
export function transpose(from: usize, to: usize, rows: usize, columns: usize, stride: isize, size: usize): void {
  const TILE: usize = 32;
  const rowBytes = columns * size;
  const lanes: usize = size == 2 ? 8 : 4;
  for (let top: usize = 0; top < rows; top += TILE) {
    for (let left: usize = 0; left < columns; left += TILE) {
      const height = min(TILE, rows - top);
      const width = min(TILE, columns - left);
      const source = from + top * size + left * stride;
      const target = to + top * rowBytes + left * size;
      if ((size != 2 && size != 4) || height < lanes || width % lanes != 0) {
        for (let row: usize = 0; row < height; row++) {
          gather(source + row * size, target + row * rowBytes, width, stride, size);
        }
        continue;
      }
      for (let column: usize = 0; column < width; column += lanes) {
        for (let next: usize = 0; next < height; next += lanes) {
          // The last square may overlap the one before it.
          const row = min(next, height - lanes);
          const at = source + row * size + column * stride;
          const place = target + row * rowBytes + column * size;
          if (size == 2) turnHalves(at, stride, place, rowBytes);
          else {
            const third = at + 2 * stride;
            turnWords(
              v128.load(at),
              v128.load(at + stride),
              v128.load(third),
              v128.load(third + stride),
              place,
              rowBytes,
            );
          }
        }
      }
    }
  }
}
