import { type Dtype, FACTS } from "../format/dtype.ts";
import { Fault } from "../format/errors.ts";
import { quote } from "../format/text.ts";
import { type Block, BLOCK_ELEMENTS, type Step, workspace } from "./block.ts";
import type { Input, Read } from "./read.ts";
import { route } from "./routes.ts";
import { type Scale, spreadFactors } from "./scale.ts";

/** One change of dtype. */
export interface Cast {
  readonly to: Dtype;
  readonly saturate: boolean;
}

/** How stored values become delivered ones. Plain data, so that it can go to another thread. */
export interface Conversion {
  /** The tensor's name, for messages. */
  readonly name?: string;
  readonly from: Dtype;
  /** Applied in F32, before the casts. */
  readonly scale?: Scale;
  /** At least one. A selection of a selection can have more, and rounds at each. */
  readonly casts: readonly Cast[];
}

/** Elements below one byte are loaded in groups of four, which start on a byte. */
function widthsOf({ from, casts }: Conversion): { fromBytes: number; toBytes: number; group: number } {
  const fromBytes = FACTS[from].bits / 8;
  return { fromBytes, toBytes: FACTS[casts[casts.length - 1].to].bits / 8, group: fromBytes < 1 ? 4 : 1 };
}

/** The range of its input that a conversion reads for a range of its output. */
export function inputRangeOf(conversion: Conversion, byteOffset: number, byteLength: number): [number, number] {
  const { fromBytes, toBytes, group } = widthsOf(conversion);
  const first = Math.floor(byteOffset / toBytes / group) * group, end = Math.ceil((byteOffset + byteLength) / toBytes);
  return [first * fromBytes, Math.ceil(end * fromBytes)];
}

/** Presents the elements of `input` as the bytes of their converted values. Reading throws a `Fault` on overflow. */
export function converted(input: Input, conversion: Conversion): Read {
  const { from, scale, casts } = conversion;
  const { casts: idle, stage } = workspace();
  const { fromBytes, toBytes, group } = widthsOf(conversion);
  const stages = casts.map(({ to, saturate }, i) => route(casts[i - 1]?.to ?? (scale ? "F32" : from), to, saturate));

  /** Converts elements into `block` up to the cast `stop`. Returns the index of a cast that overflows, or -1. */
  function convert(block: Block, first: number, count: number, stop: number, end?: number): number {
    block.load(input, first * fromBytes, Math.ceil(count * fromBytes));
    if (scale && !block.run(scaleSteps(conversion, scale, first, count), count)) return 0;
    for (let i = 0; i < stop; i++) if (!block.run(stages[i], count, i === stop - 1 ? end : undefined)) return i;
    return -1;
  }

  /** Halves a block that has failed until the first value that does not fit is found. */
  function overflow(block: Block, first: number, count: number, failed: number): Fault {
    while (count > group) {
      const half = Math.ceil(count / 2 / group) * group;
      if (convert(block, first, half, failed + 1) === failed) count = half;
      else [first, count] = [first + half, count - half];
    }
    const known = count === 1 && convert(block, first, 1, failed) < 0;
    const value = known ? `the value ${firstValue(block, casts[failed - 1]?.to ?? (scale ? "F32" : from))}` : "a value";
    const place = `at ${count === 1 ? "" : "or just after "}element ${first}`;
    const owner = conversion.name === undefined ? "" : ` of the tensor ${quote(conversion.name)}`;
    return new Fault(
      "out-of-range",
      `${casts[failed].to} cannot hold ${value} ${place}${owner}. Keep a wider dtype, or ask to saturate.`,
    );
  }

  function fill(block: Block, target: Uint8Array, byteOffset: number): void {
    const end = Math.ceil((byteOffset + target.length) / toBytes);
    const staged = target.length > BLOCK_ELEMENTS && target.buffer === stage.buffer &&
      stages[stages.length - 1].length > 0;
    for (let done = 0; done < target.length;) {
      const first = Math.floor((byteOffset + done) / toBytes / group) * group;
      const count = Math.min(BLOCK_ELEMENTS, end - first);
      const skip = byteOffset + done - first * toBytes;
      const length = Math.min(count * toBytes - skip, target.length - done);
      // A kernel runs on a little, so the last block is never written in place.
      const inPlace = staged && skip === 0 && done + length + 8 <= target.length;
      const failed = convert(block, first, count, stages.length, inPlace ? target.byteOffset + done : undefined);
      if (failed >= 0) throw overflow(block, first, count, failed);
      if (!inPlace) target.set(block.view(skip, length), done);
      done += length;
    }
  }

  return (target, byteOffset) => {
    const block = idle.pop();
    if (!block) throw new Error("Casts nest deeper than the workspace has blocks.");
    try {
      fill(block, target, byteOffset);
    } finally {
      idle.push(block);
    }
  };
}

function scaleSteps({ from, casts }: Conversion, scale: Scale, first: number, count: number): Step[] {
  const { kernels, spare } = workspace();
  spreadFactors(scale, first, count, spare);
  spare.fill(0, count, count + 16);
  return [...route(from, "F32"), (a, b, n) => kernels.multiply(a, b, n, casts[0].saturate, spare.byteOffset)];
}

function firstValue(block: Block, dtype: Dtype): number | bigint {
  const exact = dtype === "I64" || dtype === "U64";
  if (!exact) block.run(route(dtype, "F64"), 1);
  const { buffer } = block.view(0, 8).slice();
  return new (exact ? dtype === "I64" ? BigInt64Array : BigUint64Array : Float64Array)(buffer)[0];
}
