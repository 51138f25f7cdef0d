// ComfyUI's rotation: a Kronecker power of the 4 by 4 matrix that has halves, negated on its antidiagonal. It is
// orthogonal and symmetric, and so its own inverse. As in a fast Hadamard transform, each factor is one pass, in which
// each of four values becomes half their sum minus the value opposite to it.
import { splat32 } from "./constants";

/** The pass over the four lanes of a vector. */
function mixLanes(values: v128, half: v128): v128 {
  const reversed = v128.shuffle<u32>(values, values, 3, 2, 1, 0);
  const pairs = f32x4.add(values, reversed);
  return f32x4.sub(f32x4.mul(f32x4.add(pairs, v128.shuffle<u32>(pairs, pairs, 1, 0, 3, 2)), half), reversed);
}

/** The pass over four vectors, which are stored `stride` bytes apart. */
function storeMixed(to: usize, stride: usize, a: v128, b: v128, c: v128, d: v128, half: v128): void {
  const halfSum = f32x4.mul(f32x4.add(f32x4.add(a, d), f32x4.add(b, c)), half);
  v128.store(to, f32x4.sub(halfSum, d));
  v128.store(to + stride, f32x4.sub(halfSum, c));
  v128.store(to + 2 * stride, f32x4.sub(halfSum, b));
  v128.store(to + 3 * stride, f32x4.sub(halfSum, a));
}

/** A unit is `size` values, a power of 4, and gives them rotated. */
export function rotateGroups(to: usize, units: usize, size: usize, from: usize): bool {
  const half = splat32(0x3f000000);
  if (size == 4) {
    for (let at: usize = 0; at < units * 16; at += 16) v128.store(to + at, mixLanes(v128.load(from + at), half));
    return false;
  }
  for (; units > 0; units--) {
    const end = to + size * 4;
    for (let at = to; at < end; at += 64) {
      const a = mixLanes(v128.load(from), half);
      const b = mixLanes(v128.load(from, 16), half);
      const c = mixLanes(v128.load(from, 32), half);
      const d = mixLanes(v128.load(from, 48), half);
      storeMixed(at, 16, a, b, c, d, half);
      from += 64;
    }
    for (let stride: usize = 64; stride < size * 4; stride *= 4) {
      for (let first = to; first < end; first += 4 * stride) {
        for (let at = first; at < first + stride; at += 16) {
          const a = v128.load(at);
          const b = v128.load(at + stride);
          const c = v128.load(at + 2 * stride);
          const d = v128.load(at + 3 * stride);
          storeMixed(at, stride, a, b, c, d, half);
        }
      }
    }
    to = end;
  }
  return false;
}
