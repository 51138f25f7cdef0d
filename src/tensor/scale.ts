// Dequantizing by blocks: each code times the factor of the block that it lies in.
import { elementCount } from "../format/shape.ts";
import { converted, elementRangeOf, inputRangeOf } from "./cast.ts";
import { type Codec, formOf, type Range, type Scale, sliceOf } from "./expression.ts";
import { composeRegions } from "./region.ts";
import { route } from "./routes.ts";
import { BLOCK_BYTES, BLOCK_ELEMENTS, frameAt, type Load, type Step, workspace } from "./workspace.ts";

/** Factors are loaded this many at a time. */
const WINDOW_FACTORS = 2048;
/** The factors lie at the end of the frame's regions, which a block of codes never reaches. */
const FACTORS_AT = BLOCK_BYTES - 4 * BLOCK_ELEMENTS;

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

  usesFrame: true,

  loader(node, [codes, scales], { range, depth }) {
    const { kernels, heap } = workspace();
    const [spreadAt, windowAt] = frameAt(depth).map((address) => address + FACTORS_AT);
    const target = new Float32Array(heap.buffer, spreadAt, BLOCK_ELEMENTS + 16);
    const factorAt = factorReader(scales, factorRangeOf(node, range), windowAt);
    const multiply: Step = (from, to, count) => kernels.multiply(from, to, count, node.saturate, spreadAt);
    return converted(node, codes, {
      steps: [...route(node.inputs[0].dtype, "F32"), multiply],
      depth,
      prepare: (first, count) =>
        spreadFactors(node, factorAt(), { first, count, target: target.fill(0, count, count + 16) }),
    });
  },
};

/** The indices of the factors for a range of the result, and of those that lie between them. */
function factorRangeOf(node: Scale, range: Range): Range {
  const { region, blocks: { shape, blockShape } } = node;
  const elements = elementRangeOf(node, range);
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

/** Gives a way to look factors up, which is good for one block: between blocks, another operation may use the window. */
function factorReader(load: Load, { start, end }: Range, address: number): () => (index: number) => number {
  const window = new Float32Array(workspace().heap.buffer, address, WINDOW_FACTORS);
  let low = 0;
  let high = 0;
  const factorAt = (index: number): number => {
    if (index < low || index >= high) {
      low = index - (index - start) % WINDOW_FACTORS;
      high = Math.min(end, low + WINDOW_FACTORS);
      load(address, 4 * low, 4 * (high - low));
    }
    return window[index - low];
  };
  return () => (high = 0, factorAt);
}

/** Writes the factor of each of `count` elements, from element `first` on. */
function spreadFactors(
  { region, blocks: { shape, blockShape } }: Scale,
  factorAt: (index: number) => number,
  { first, count, target }: { first: number; count: number; target: Float32Array },
): void {
  if (elementCount(shape) === 1) return void target.fill(factorAt(0), 0, count);
  const last = region.length - 1;
  const { start, step, count: rowLength } = region[last];
  const block = blockShape[last];
  for (let done = 0; done < count;) {
    let row = Math.floor((first + done) / rowLength);
    let rowBase = 0;
    for (let axis = last - 1, stride = shape[last]; axis >= 0; stride *= shape[axis--]) {
      const span = region[axis];
      rowBase += Math.floor((span.start + row % span.count * span.step) / blockShape[axis]) * stride;
      row = Math.floor(row / span.count);
    }
    const inRow = (first + done) % rowLength;
    const rowEnd = Math.min(count, done + rowLength - inRow);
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
