// Copies that reorder bytes. Unlike a conversion, they write nothing outside their result.

/** Copies `count` runs of `length` bytes, which start `stride` apart, to lie end to end. */
export function gather(from: usize, to: usize, count: usize, stride: isize, length: usize): void {
  const end = to + count * length;
  if (length == 2) { for (; to < end; from += stride, to += 2) store<u16>(to, load<u16>(from)); }
  else if (length == 4) { for (; to < end; from += stride, to += 4) store<u32>(to, load<u32>(from)); }
  else if (length == 8) { for (; to < end; from += stride, to += 8) store<u64>(to, load<u64>(from)); }
  else if (length < 16) {
    for (; to < end; from += stride, to += length) {
      for (let at: usize = 0; at < length; at++) store<u8>(to + at, load<u8>(from + at));
    }
  } else {
    for (; to < end; from += stride, to += length) {
      let at: usize = 0;
      for (; at + 32 <= length; at += 32) {
        v128.store(to + at, v128.load(from + at));
        v128.store(to + at, v128.load(from + at, 16), 16);
      }
      if (at + 16 <= length) v128.store(to + at, v128.load(from + at));
      v128.store(to + length - 16, v128.load(from + length - 16));
    }
  }
}

/** Stores four columns of four 32-bit words as rows. */
function turnWords(a: v128, b: v128, c: v128, d: v128, to: usize, rowBytes: usize): void {
  const ab = v128.shuffle<u32>(a, b, 0, 4, 1, 5), cd = v128.shuffle<u32>(c, d, 0, 4, 1, 5);
  const ba = v128.shuffle<u32>(a, b, 2, 6, 3, 7), dc = v128.shuffle<u32>(c, d, 2, 6, 3, 7);
  v128.store(to, v128.shuffle<u64>(ab, cd, 0, 2));
  v128.store(to + rowBytes, v128.shuffle<u64>(ab, cd, 1, 3));
  v128.store(to + 2 * rowBytes, v128.shuffle<u64>(ba, dc, 0, 2));
  v128.store(to + 3 * rowBytes, v128.shuffle<u64>(ba, dc, 1, 3));
}

/** Four words, each of which is one item of 4 bytes, or one of 2 bytes from each of two columns. */
function wordsAt(from: usize, stride: isize, size: usize): v128 {
  if (size == 4) return v128.load(from);
  return v128.shuffle<u16>(v128.load64_zero(from), v128.load64_zero(from + stride), 0, 8, 1, 9, 2, 10, 3, 11);
}

/**
 * Writes a row-major matrix of items of `size` bytes, from columns that are contiguous and start `stride` apart. It works
 * in tiles: walking along a row would miss the cache at every step, since the columns are often a power of two apart.
 */
export function transpose(from: usize, to: usize, rows: usize, columns: usize, stride: isize, size: usize): void {
  const TILE: usize = 32, rowBytes = columns * size, lanes: usize = size == 2 ? 8 : 4;
  for (let top: usize = 0; top < rows; top += TILE) {
    for (let left: usize = 0; left < columns; left += TILE) {
      const height = min(TILE, rows - top), width = min(TILE, columns - left);
      const source = from + top * size + left * stride, target = to + top * rowBytes + left * size;
      if ((size != 2 && size != 4) || height % 4 != 0 || width % lanes != 0) {
        for (let row: usize = 0; row < height; row++) {
          gather(source + row * size, target + row * rowBytes, width, stride, size);
        }
        continue;
      }
      for (let row: usize = 0; row < height; row += 4) {
        for (let column: usize = 0; column < width; column += lanes) {
          const first = source + row * size + column * stride, place = target + row * rowBytes + column * size;
          const step = stride * (lanes / 4), a = wordsAt(first, stride, size), b = wordsAt(first + step, stride, size);
          turnWords(
            a,
            b,
            wordsAt(first + 2 * step, stride, size),
            wordsAt(first + 3 * step, stride, size),
            place,
            rowBytes,
          );
        }
      }
    }
  }
}
