import { FACTS } from "../format/dtype.ts";
import { Fault } from "../format/errors.ts";
import { quote } from "../format/text.ts";
import type { Allocator } from "./allocator.ts";
import { type Cast, type Codec, formOf, type Range, sliceOf } from "./expression.ts";
import {
  allocateFrame,
  BLOCK_BYTES,
  BLOCK_ELEMENTS,
  type Frame,
  type HeapLoader,
  loadPadded,
  runSteps,
} from "./load.ts";
import { route } from "./routes.ts";
import { workspace } from "./workspace.ts";

/** F64 cannot show every value of these dtypes. */
const WIDE_INTEGER_ARRAYS = { I64: BigInt64Array, U64: BigUint64Array };

/** Rounds each value to another dtype. */
export const CAST: Codec<Cast> = {
  slice: (node, region) => ({ ...node, ...formOf(node.dtype, region), inputs: [sliceOf(node.inputs[0], region)] }),
  inputRanges: (node, range) => [inputRangeOf(node, range)],
  loader: (node, [input], context) => converted(node, input, context),
};

/** Elements below one byte are loaded in groups of four, which start on a byte. */
function widthsOf({ dtype, inputs }: Cast): { fromBytes: number; toBytes: number; group: number } {
  const fromBytes = FACTS[inputs[0].dtype].bits / 8;
  return { fromBytes, toBytes: FACTS[dtype].bits / 8, group: fromBytes < 1 ? 4 : 1 };
}

/** The elements that are computed for a range of the result's bytes. */
function elementRangeOf(node: Cast, { start, end }: Range): Range {
  const { toBytes, group } = widthsOf(node);
  return { start: Math.floor(start / toBytes / group) * group, end: Math.ceil(end / toBytes) };
}

/** The bytes of the input that hold those elements. */
export function inputRangeOf(node: Cast, range: Range): Range {
  const { fromBytes } = widthsOf(node);
  const { start, end } = elementRangeOf(node, range);
  return { start: start * fromBytes, end: Math.ceil(end * fromBytes) };
}

/** Loads `range` of a cast to another dtype than that of `input`, one block at a time. */
export function converted(
  node: Cast,
  input: HeapLoader,
  { range, allocator }: { range: Range; allocator: Allocator },
): HeapLoader {
  const { fromBytes, toBytes, group } = widthsOf(node);
  const steps = route(node.inputs[0].dtype, node.dtype, node.saturate);
  const elementBytes = steps.length > 1 ? 8 : Math.max(fromBytes, toBytes);
  const isAlone = steps.length === 1 && node.inputs[0].kind !== "cast";
  const most = isAlone ? BLOCK_BYTES / elementBytes : BLOCK_ELEMENTS;
  const { start, end } = elementRangeOf(node, range);
  const frame = allocateFrame(allocator, { elements: Math.min(most, end - start), elementBytes }, [input]);

  function convert(first: number, count: number, to?: number): number {
    loadPadded(input.load, frame.first, first * fromBytes, Math.ceil(count * fromBytes));
    return runSteps(steps, frame, count, to);
  }

  function load(address: number, byteOffset: number, byteLength: number): void {
    const end = Math.ceil((byteOffset + byteLength) / toBytes);
    for (let first = Math.floor(byteOffset / toBytes / group) * group; first < end; first += most) {
      const count = Math.min(most, end - first);
      const skip = byteOffset - first * toBytes;
      const result = convert(first, count, skip > 0 ? undefined : address - skip);
      if (result < 0) throw overflow(node, { first, count, convert, input, frame });
      // The range starts inside an element, or inside a group of them.
      if (skip > 0) workspace().heap.copyWithin(address, result + skip, result + count * toBytes);
    }
  }

  return { load, scratchEnd: frame.scratchEnd };
}

/** The error for a block that has overflowed. It finds the first value that does not fit by binary search. */
function overflow(
  node: Cast,
  { first, count, convert, input, frame }: {
    first: number;
    count: number;
    convert(first: number, count: number): number;
    input: HeapLoader;
    frame: Frame;
  },
): Fault {
  const { fromBytes, group } = widthsOf(node);
  const { dtype: from } = node.inputs[0];
  while (count > group) {
    const half = Math.ceil(count / 2 / group) * group;
    if (convert(first, half) < 0) count = half;
    else [first, count] = [first + half, count - half];
  }
  loadPadded(input.load, frame.first, first * fromBytes, Math.ceil(count * fromBytes));
  const type = from === "I64" || from === "U64" ? WIDE_INTEGER_ARRAYS[from] : Float64Array;
  const address = runSteps(type === Float64Array ? route(from, "F64") : [], frame, 1);
  const value = count === 1
    ? `the value ${new type(workspace().heap.buffer as ArrayBuffer, address, 1)[0]}`
    : "a value";
  const place = `at ${count === 1 ? "" : "or just after "}element ${first}`;
  const owner = node.name === undefined ? "" : ` of the tensor ${quote(node.name)}`;
  const detail =
    `${node.dtype} cannot hold ${value} ${place}${owner}. Keep a wider dtype. To get the nearest value instead, pass { saturate: true }.`;
  return new Fault("out-of-range", detail, node.name);
}
