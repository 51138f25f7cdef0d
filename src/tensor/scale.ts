import type { Region } from "./region.ts";

/** The quantization scales of one weight: one factor for each block of its elements. */
export interface Scale {
  /** Row-major, with `shape` giving the number of blocks along each axis of the weight. */
  readonly factors: Float32Array;
  readonly shape: readonly number[];
  readonly blockShape: readonly number[];
  /** The part of the weight that is being read. */
  readonly region: Region;
}

/** Writes the factor of each of `count` elements of the region, from element `first` on. */
export function spreadFactors(scale: Scale, first: number, count: number, target: Float32Array): void {
  const { factors, shape, blockShape, region } = scale;
  if (factors.length === 1) return void target.fill(factors[0], 0, count);
  const last = region.length - 1, { start, step, count: rowLength } = region[last], block = blockShape[last];
  for (let done = 0; done < count;) {
    let row = Math.floor((first + done) / rowLength), rowBase = 0;
    for (let axis = last - 1, stride = shape[last]; axis >= 0; stride *= shape[axis--]) {
      const span = region[axis];
      rowBase += Math.floor((span.start + row % span.count * span.step) / blockShape[axis]) * stride;
      row = Math.floor(row / span.count);
    }
    const inRow = (first + done) % rowLength, rowEnd = Math.min(count, done + rowLength - inRow);
    for (let column = start + inRow * step; done < rowEnd;) {
      const leftInBlock = step > 0 ? block - column % block : column % block + 1;
      const length = Math.min(rowEnd - done, Math.ceil(leftInBlock / Math.abs(step)));
      const factor = factors[rowBase + Math.floor(column / block)];
      if (length === 1) target[done] = factor;
      else target.fill(factor, done, done + length);
      done += length;
      column += length * step;
    }
  }
}
