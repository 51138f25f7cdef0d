import { elementCount } from "../format/shape.ts";
import { type Codec, type Concat, formOf, sliceOf } from "./expression.ts";

/** A row of the result is one row of each input in turn, where a row spans the joined axis and those inside it. */
function rowsOf({ shape, axis, inputs, byteLength }: Concat): { rowBytes: number; starts: number[]; widths: number[] } {
  const rows = elementCount(shape.slice(0, axis)), widths = inputs.map((input) => input.byteLength / rows);
  let end = 0;
  return { rowBytes: byteLength / rows, starts: widths.map((width) => (end += width) - width), widths };
}

/** Joins tensors along an axis. */
export const CONCAT: Codec<Concat> = {
  slice(node, region) {
    const { start, step, count, dropped } = region[node.axis];
    let low = 0;
    const inputs = node.inputs.flatMap((input) => {
      const first = low, high = low += input.shape[node.axis];
      const [entry, exit] = step > 0 ? [first, high] : [high - 1, first - 1];
      const skipped = Math.max(0, Math.ceil((entry - start) / step));
      const taken = Math.min(count, Math.ceil((exit - start) / step)) - skipped;
      const span = { start: start + skipped * step - first, step, count: taken, dropped };
      return taken > 0 ? sliceOf(input, region.with(node.axis, span)) : [];
    });
    if (inputs.length === 1) return inputs[0];
    const axis = region.slice(0, node.axis).filter((span) => !span.dropped).length;
    return { ...node, ...formOf(node.dtype, region), axis, inputs: step > 0 ? inputs : inputs.reverse() };
  },

  inputRanges(node, { start, end }) {
    const { rowBytes, starts, widths } = rowsOf(node);
    return widths.map((width, i) => {
      const before = (position: number): number =>
        Math.floor(position / rowBytes) * width + Math.min(width, Math.max(0, position % rowBytes - starts[i]));
      return { start: before(start), end: before(end) };
    });
  },

  loader(node, inputs) {
    const { rowBytes, starts, widths } = rowsOf(node);
    return (address, byteOffset, byteLength) => {
      for (let done = 0, length; done < byteLength; done += length) {
        const row = Math.floor((byteOffset + done) / rowBytes), column = (byteOffset + done) % rowBytes;
        const i = starts.findLastIndex((start) => start <= column), skip = column - starts[i];
        inputs[i](address + done, row * widths[i] + skip, length = Math.min(widths[i] - skip, byteLength - done));
      }
    };
  },
};
