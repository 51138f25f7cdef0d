// What an expression needs from its sources, and how its bytes are made.
import { APPLY } from "./apply.ts";
import { boxed, boxNeeds } from "./boxes.ts";
import { CAST } from "./cast.ts";
import { CONCAT } from "./concat.ts";
import {
  type Bytes,
  bytesAt,
  type Codec,
  type Expression,
  firstLeafOf,
  isPlain,
  mapInputs,
  type Operation,
  type Range,
  type View,
} from "./expression.ts";
import { gathered, gatherNeeds } from "./gather.ts";
import { type Input, readFrom } from "./read.ts";
import { REINTERPRET } from "./reinterpret.ts";
import { startEra } from "./room.ts";
import { sliceBytes, stridedAt } from "./strides.ts";
import { LITERAL, VIEW } from "./view.ts";
import { FIRST_DEPTH, type Load, loadInto, loadOf } from "./workspace.ts";

type Computed = Exclude<Operation, { kind: "slice" }>;
type Of<Source> = Expression<Bytes<Source>>;

const CODECS: { readonly [Kind in Computed["kind"]]: Codec<Extract<Computed, { kind: Kind }>> } = {
  apply: APPLY,
  literal: LITERAL,
  view: VIEW,
  cast: CAST,
  concat: CONCAT,
  reinterpret: REINTERPRET,
};

function codecOf({ kind }: Computed): Codec<Computed> {
  return CODECS[kind];
}

/** The same tensor with each slice moved down into the strides of the leaves, so that nothing is computed and dropped. */
export function simplify<Source>(expression: Of<Source>): Exclude<Of<Source>, { kind: "slice" }> {
  if (expression.kind === undefined) return expression;
  if (expression.kind === "cast" && expression.dtype === expression.inputs[0].dtype) {
    return simplify(expression.inputs[0]);
  }
  if (expression.kind === "view") return simplifyView(mapInputs(expression, simplify) as View<Bytes<Source>>);
  if (expression.kind !== "slice") return mapInputs(expression, simplify) as Computed & Of<Source>;
  const input = simplify(expression.inputs[0]);
  const { region } = expression;
  if (expression.byteLength === 0) return bytesAt(firstLeafOf(input).source, 0, expression);
  return input.kind === undefined
    ? sliceBytes(input, region)
    : simplify(codecOf(input).slice(input, region) as Of<Source>);
}

function simplifyView<Source>(node: View<Bytes<Source>>): Bytes<Source> | View<Bytes<Source>> {
  const { layout, inputs: [input] } = node;
  if (!isPlain(input)) return node;
  const { source } = input;
  const byteOffset = input.byteOffset + layout.byteOffset;
  return layout.strided
    ? stridedAt(source, byteOffset, layout, layout.strided.strides)
    : bytesAt(source, byteOffset, layout);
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
  const { strided, byteOffset } = expression;
  if (!strided) return visit(expression, byteOffset + range.start, byteOffset + range.end);
  (strided.isBoxed ? boxNeeds : gatherNeeds)(strided, range, (start, end) => visit(expression, start, end));
}

/**
 * Presents `range` of the result, which is then computed as it is loaded, a few blocks at a time. Loading throws a `Fault`
 * on overflow.
 */
export function evaluate<Source>(
  expression: Of<Source>,
  range: Range,
  inputOf: (source: Source) => Input,
): Load {
  startEra();
  return present(expression, range, inputOf, FIRST_DEPTH);
}

function present<Source>(
  expression: Of<Source>,
  range: Range,
  inputOf: (source: Source) => Input,
  depth: number,
): Load {
  if (expression.kind === undefined) {
    const { strided, byteOffset } = expression;
    const input = inputOf(expression.source);
    const load = loadOf(input);
    if (!strided) return (address, start, byteLength) => load(address, byteOffset + start, byteLength);
    return strided.isBoxed
      ? boxed((grid) => gathered(load, grid), strided, range)
      : gathered(load, strided, { isInMemory: typeof input !== "function" });
  }
  if (expression.kind === "slice") return present(simplify(expression), range, inputOf, depth);
  const codec = codecOf(expression);
  const ranges = codec.inputRanges(expression, range);
  const inputs: Load[] = [];
  for (let i = 0; i < ranges.length; i++) {
    inputs[i] = present(expression.inputs[i], ranges[i], inputOf, codec.usesFrame ? depth + 1 : depth);
  }
  return codec.loader(expression, inputs, { range, depth });
}

/** Fills `target` with the bytes of an expression from `start` on. */
export function evaluateInto<Source>(
  target: Uint8Array,
  expression: Of<Source>,
  start: number,
  inputOf: (source: Source) => Input,
): void {
  if (target.length === 0) return;
  if (isPlain(expression)) readFrom(inputOf(expression.source), target, expression.byteOffset + start);
  else loadInto(target, evaluate(expression, { start, end: start + target.length }, inputOf), start);
}

/** About how many bytes are read or written to evaluate all of an expression, whichever is more. */
export function costOf(expression: Of<unknown>): number {
  if (expression.kind === undefined) return expression.strided?.readBytes ?? expression.byteLength;
  let sum = 0;
  for (let i = 0; i < expression.inputs.length; i++) sum += costOf(expression.inputs[i]);
  const share = expression.kind === "slice" ? 1 : codecOf(expression).shareOf?.(expression) ?? 1;
  return Math.max(sum * share, expression.byteLength);
}
