/**
 * Copies `count` runs of `length` bytes, which start `stride` apart, to lie end to end. `length` is at least 16. Unlike
 * a conversion, it touches no byte outside the runs.
 */
export function gather(from: usize, to: usize, count: usize, stride: isize, length: usize): void {
  for (; count > 0; count--, from += stride, to += length) {
    let at: usize = 0;
    for (; at + 32 <= length; at += 32) {
      v128.store(to + at, v128.load(from + at));
      v128.store(to + at, v128.load(from + at, 16), 16);
    }
    if (at + 16 <= length) v128.store(to + at, v128.load(from + at));
    v128.store(to + length - 16, v128.load(from + length - 16));
  }
}
