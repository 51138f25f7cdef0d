import { elementCount } from "../format/shape.ts";
import { type Codec, type Concat, type Expression, formOf, sliceOf } from "./expression.ts";
import { BLOCK_BYTES } from "./load.ts";
import { workspace } from "./workspace.ts";

/** A row of the result is one row of each input in turn, where a row spans the joined axis and those inside it. */
function rowsOf({ shape, axis, inputs, byteLength }: Concat): { rowBytes: number; starts: number[]; widths: number[] } {
  const rows = elementCount(shape.slice(0, axis));
  const widths = inputs.map((input) => input.byteLength / rows);
  const starts = [0];
  for (const width of widths.slice(0, -1)) starts.push(starts.at(-1)! + width);
  return { rowBytes: byteLength / rows, starts, widths };
}

/** Joins tensors along an axis. */
export const CONCAT: Codec<Concat> = {
  slice(node, region) {
    const { start, step, count, dropped } = region[node.axis];
    const inputs: Expression[] = [];
    let high = 0;
    for (const input of node.inputs) {
      const first = high;
      high += input.shape[node.axis];
      const entry = step > 0 ? first : high - 1;
      const exit = step > 0 ? high : first - 1;
      const skipped = Math.max(0, Math.ceil((entry - start) / step));
      const taken = Math.min(count, Math.ceil((exit - start) / step)) - skipped;
      if (taken <= 0) continue;
      const span = { start: start + skipped * step - first, step, count: taken, dropped };
      inputs.push(sliceOf(input, region.with(node.axis, span)));
    }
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

  readsInputsInTurn: ({ shape, axis }) => elementCount(shape.slice(0, axis)) === 1,

  loader(node, inputs, { allocator }) {
    const { rowBytes, starts, widths } = rowsOf(node);
    const { heap } = workspace();
    const most = Math.floor(BLOCK_BYTES / rowBytes);
    const { address: from, scratchEnd } = allocator.scratch(most * rowBytes, inputs);

    /** Loads so many whole rows with one call for each input, and then interleaves them. */
    function loadRows(address: number, row: number, count: number): void {
      inputs.forEach(({ load }, i) => load(from + count * starts[i], row * widths[i], count * widths[i]));
      widths.forEach((width, i) => {
        for (let k = 0; k < count; k++) {
          const at = from + count * starts[i] + k * width;
          heap.copyWithin(address + starts[i] + k * rowBytes, at, at + width);
        }
      });
    }

    function load(address: number, byteOffset: number, byteLength: number): void {
      for (let done = 0; done < byteLength;) {
        const row = Math.floor((byteOffset + done) / rowBytes);
        const column = (byteOffset + done) % rowBytes;
        const count = column > 0 ? 0 : Math.min(most, Math.floor((byteLength - done) / rowBytes));
        if (count > 1) {
          loadRows(address + done, row, count);
          done += count * rowBytes;
          continue;
        }
        const i = starts.findLastIndex((start) => start <= column);
        const skip = column - starts[i];
        const length = Math.min(widths[i] - skip, byteLength - done);
        inputs[i].load(address + done, row * widths[i] + skip, length);
        done += length;
      }
    }

    return { load, scratchEnd };
  },
};
