// What an expression needs from its sources, and how its bytes are made.
import { CAST } from "./cast.ts";
import { CONCAT } from "./concat.ts";
import {
  type Bytes,
  bytesAt,
  type Codec,
  type Expression,
  firstLeafOf,
  type Operation,
  type Range,
} from "./expression.ts";
import { type Input, type Read, readFrom } from "./read.ts";
import { REINTERPRET } from "./reinterpret.ts";
import { SCALE } from "./scale.ts";
import { stridedNeeds, stridedReader } from "./strided_reader.ts";
import { sliceBytes } from "./strides.ts";

type Computed = Exclude<Operation, { kind: "slice" }>;
type Of<Source> = Expression<Bytes<Source>>;

const CODECS: { readonly [Kind in Computed["kind"]]: Codec<Extract<Computed, { kind: Kind }>> } = {
  cast: CAST,
  concat: CONCAT,
  reinterpret: REINTERPRET,
  scale: SCALE,
};

function codecOf({ kind }: Computed): Codec<Computed> {
  return CODECS[kind];
}

/** The same tensor with each slice moved down into the strides of the leaves, so that nothing is computed and dropped. */
export function simplify<Source>(expression: Of<Source>): Exclude<Of<Source>, { kind: "slice" }> {
  if (expression.kind === undefined) return expression;
  if (expression.kind !== "slice") {
    const inputs = expression.inputs.map(simplify);
    return inputs.every((input, i) => input === expression.inputs[i]) ? expression : { ...expression, inputs };
  }
  const input = simplify(expression.inputs[0]), { region } = expression;
  if (expression.byteLength === 0) return bytesAt(firstLeafOf(input).source, 0, expression);
  return input.kind === undefined
    ? sliceBytes(input, region)
    : simplify(codecOf(input).slice(input, region) as Of<Source>);
}

/**
 * Calls `visit` with each range of a source that `range` of the result is made from. Evaluating that range, or parts of
 * it, reads nothing else but gaps of less than `MAX_GAP_BYTES` between them.
 */
export function needs<Source>(
  expression: Of<Source>,
  range: Range,
  visit: (leaf: Bytes<Source>, start: number, end: number) => void,
): void {
  if (range.end <= range.start) return;
  if (expression.kind === "slice") return needs(simplify(expression), range, visit);
  if (expression.kind !== undefined) {
    const ranges = codecOf(expression).inputRanges(expression, range);
    return expression.inputs.forEach((input, i) => needs(input, ranges[i], visit));
  }
  if (expression.strided) stridedNeeds(expression.strided, range, (start, end) => visit(expression, start, end));
  else visit(expression, expression.byteOffset + range.start, expression.byteOffset + range.end);
}

/** Presents `range` of the result, which is then computed as it is read. Reading throws a `Fault` on overflow. */
export function evaluate<Source>(expression: Of<Source>, range: Range, inputOf: (source: Source) => Input): Read {
  if (expression.kind === "slice") return evaluate(simplify(expression), range, inputOf);
  if (expression.kind !== undefined) {
    const codec = codecOf(expression), ranges = codec.inputRanges(expression, range);
    return codec.reader(expression, expression.inputs.map((input, i) => evaluate(input, ranges[i], inputOf)), range);
  }
  const input = inputOf(expression.source), { byteOffset } = expression;
  return expression.strided
    ? stridedReader(expression.strided, input, range)
    : (target, start) => readFrom(input, target, byteOffset + start);
}

/** Fills `target` with all of an expression over bytes in memory. */
export function evaluateInto(target: Uint8Array, expression: Of<Uint8Array>): Uint8Array {
  if (target.length > 0) evaluate(expression, { start: 0, end: target.length }, (bytes) => bytes)(target, 0);
  return target;
}

/** About how many bytes are read or written to evaluate all of an expression, whichever is more. */
export function costOf(expression: Of<unknown>): number {
  if (expression.kind === undefined) return expression.strided?.readBytes ?? expression.byteLength;
  let sum = 0;
  for (let i = 0; i < expression.inputs.length; i++) sum += costOf(expression.inputs[i]);
  return Math.max(sum, expression.byteLength);
}
