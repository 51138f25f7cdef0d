import { type Dtype, FACTS } from "../format/dtype.ts";
import { Fault } from "../format/errors.ts";
import { quote } from "../format/text.ts";
import { type Block, BLOCK_BYTES, BLOCK_ELEMENTS, type Step, workspace } from "./block.ts";
import { type Cast, type Codec, formOf, type Range, type Scale, sliceOf } from "./expression.ts";
import type { Read } from "./read.ts";
import { route } from "./routes.ts";

/** An operation that makes each element from the same element of its first input. */
type Elementwise = Cast | Scale;

/** The kernels for `count` elements from element `first` on. */
type StepsOf = (first: number, count: number) => readonly Step[];

/** Rounds each value to another dtype. */
export const CAST: Codec<Cast> = {
  slice: (node, region) => ({ ...node, ...formOf(node.dtype, region), inputs: [sliceOf(node.inputs[0], region)] }),
  inputRanges: (node, range) => [inputRangeOf(node, range)],
  reader(node, [input]) {
    const steps = route(node.inputs[0].dtype, node.dtype, node.saturate);
    return steps.length === 0 ? input : blockReader(node, input, () => steps, steps.length === 1);
  },
};

/** Elements below one byte are loaded in groups of four, which start on a byte. */
function widthsOf({ dtype, inputs }: Elementwise): { fromBytes: number; toBytes: number; group: number } {
  const fromBytes = FACTS[inputs[0].dtype].bits / 8;
  return { fromBytes, toBytes: FACTS[dtype].bits / 8, group: fromBytes < 1 ? 4 : 1 };
}

/** The elements that are computed for a range of the result's bytes. */
export function elementRangeOf(node: Elementwise, { start, end }: Range): Range {
  const { toBytes, group } = widthsOf(node);
  return { start: Math.floor(start / toBytes / group) * group, end: Math.ceil(end / toBytes) };
}

/** The bytes of the first input that hold those elements. */
export function inputRangeOf(node: Elementwise, range: Range): Range {
  const { fromBytes } = widthsOf(node), { start, end } = elementRangeOf(node, range);
  return { start: start * fromBytes, end: Math.ceil(end * fromBytes) };
}

/** Presents the result of `node`, computed from `input` one block at a time. */
export function blockReader(node: Elementwise, input: Read, stepsOf: StepsOf, isOneStep = false): Read {
  const { fromBytes, toBytes, group } = widthsOf(node), { heap, takeBlock, giveBack } = workspace();

  /** Returns whether all values were in range. The result goes to the address `end` if that is given. */
  function convert(block: Block, first: number, count: number, end?: number): boolean {
    block.load(input, first * fromBytes, Math.ceil(count * fromBytes));
    return block.run(stepsOf(first, count), count, end);
  }

  /** Halves a block that has failed until the first value that does not fit is found. */
  function overflow(block: Block, first: number, count: number): Fault {
    while (count > group) {
      const half = Math.ceil(count / 2 / group) * group;
      if (convert(block, first, half)) [first, count] = [first + half, count - half];
      else count = half;
    }
    block.load(input, first * fromBytes, Math.ceil(count * fromBytes));
    const isKnown = count === 1 && node.kind === "cast";
    const value = isKnown ? `the value ${firstValue(block, node.inputs[0].dtype)}` : "a value";
    const place = `at ${count === 1 ? "" : "or just after "}element ${first}`;
    const owner = node.name === undefined ? "" : ` of the tensor ${quote(node.name)}`;
    const detail = `${node.dtype} cannot hold ${value} ${place}${owner}. Keep a wider dtype, or ask to saturate.`;
    return new Fault("out-of-range", detail, node.name);
  }

  return (target, byteOffset) => {
    const block = takeBlock(), end = Math.ceil((byteOffset + target.length) / toBytes);
    // Asking a small array for its buffer would move it out of the JavaScript heap, which takes longer than the cast.
    const inHeap = target.length > BLOCK_ELEMENTS / 8 && target.buffer === heap.buffer;
    const most = isOneStep && inHeap ? BLOCK_BYTES / Math.max(fromBytes, toBytes) : BLOCK_ELEMENTS;
    try {
      for (let done = 0; done < target.length;) {
        const first = Math.floor((byteOffset + done) / toBytes / group) * group;
        const count = Math.min(most, end - first), skip = byteOffset + done - first * toBytes;
        const length = Math.min(count * toBytes - skip, target.length - done);
        // Kernels run on to a multiple of 16 elements, so only such a block can be written straight to its place.
        const inPlace = inHeap && length === count * toBytes && count % 16 === 0;
        if (!convert(block, first, count, inPlace ? target.byteOffset + done : undefined)) {
          throw overflow(block, first, count);
        }
        if (!inPlace) target.set(block.view(skip, length), done);
        done += length;
      }
    } finally {
      giveBack(block);
    }
  };
}

function firstValue(block: Block, dtype: Dtype): number | bigint {
  const exact = dtype === "I64" || dtype === "U64";
  if (!exact) block.run(route(dtype, "F64"), 1);
  const { buffer } = block.view(0, 8).slice();
  return new (exact ? dtype === "I64" ? BigInt64Array : BigUint64Array : Float64Array)(buffer)[0];
}
