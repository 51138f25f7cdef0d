// Dequantizing by blocks: each code times the factor of the block that it lies in.
import { elementCount } from "../format/shape.ts";
import { workspace } from "./block.ts";
import { blockReader, elementRangeOf, inputRangeOf } from "./cast.ts";
import { type Codec, formOf, type Range, type Scale, sliceOf } from "./expression.ts";
import type { Read } from "./read.ts";
import { composeRegions } from "./region.ts";
import { route } from "./routes.ts";

/** Factors are loaded this many at a time. */
const WINDOW_FACTORS = 4096;

/** Multiplies codes by their factors, in F32. */
export const SCALE: Codec<Scale> = {
  slice: (node, region) => ({
    ...node,
    ...formOf(node.dtype, region),
    region: composeRegions(node.region, region),
    inputs: [sliceOf(node.inputs[0], region), node.inputs[1]],
  }),

  inputRanges(node, range) {
    const { start, end } = factorRangeOf(node, range);
    return [inputRangeOf(node, range), { start: 4 * start, end: 4 * end }];
  },

  reader(node, [codes, scales], range) {
    const { kernels, heap, takeBlock, giveBack } = workspace(), decode = route(node.inputs[0].dtype, "F32");
    const factorAt = factorReader(scales, factorRangeOf(node, range));
    return blockReader(node, codes, (first, count) => [
      ...decode,
      (from, to, padded) => {
        const block = takeBlock(), target = new Float32Array(heap.buffer, block.address, padded);
        try {
          spreadFactors(node, factorAt, { first, count, target: target.fill(0, count) });
          return kernels.multiply(from, to, padded, node.saturate, block.address);
        } finally {
          giveBack(block);
        }
      },
    ]);
  },
};

/** The indices of the factors for a range of the result, and of those that lie between them. */
function factorRangeOf(node: Scale, range: Range): Range {
  const { region, blocks: { shape, blockShape } } = node, elements = elementRangeOf(node, range);
  let [start, end, stride, inner] = [0, 1, elementCount(shape), elementCount(node.shape)];
  // Along the outer axes on which the first and the last element agree, just their one block is needed.
  let [first, last, isNarrow] = [elements.start, elements.end - 1, true];
  for (const [axis, span] of region.entries()) {
    stride /= shape[axis];
    inner /= span.count;
    const indices = isNarrow ? [first, last].map((element) => Math.floor(element / inner)) : [0, span.count - 1];
    const blocks = indices.map((index) => Math.floor((span.start + index * span.step) / blockShape[axis]));
    start += Math.min(...blocks) * stride;
    end += Math.max(...blocks) * stride;
    isNarrow &&= indices[0] === indices[1];
    [first, last] = [first % inner, last % inner];
  }
  return { start, end };
}

function factorReader(read: Read, { start, end }: Range): (index: number) => number {
  let window: Float32Array | undefined, low = 0, high = 0;
  return (index) => {
    if (index < low || index >= high) {
      window ??= new Float32Array(Math.min(WINDOW_FACTORS, end - start));
      low = index - (index - start) % WINDOW_FACTORS;
      high = Math.min(end, low + WINDOW_FACTORS);
      read(new Uint8Array(window.buffer, 0, 4 * (high - low)), 4 * low);
    }
    return window![index - low];
  };
}

/** Writes the factor of each of `count` elements, from element `first` on. */
function spreadFactors(
  { region, blocks: { shape, blockShape } }: Scale,
  factorAt: (index: number) => number,
  { first, count, target }: { first: number; count: number; target: Float32Array },
): void {
  if (elementCount(shape) === 1) return void target.fill(factorAt(0), 0, count);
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
      const factor = factorAt(rowBase + Math.floor(column / block));
      if (length === 1) target[done] = factor;
      else target.fill(factor, done, done + length);
      done += length;
      column += length * step;
    }
  }
}
