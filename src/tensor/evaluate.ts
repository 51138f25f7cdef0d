// What an expression needs from its sources, and how its bytes are made.
import { Allocator, compute } from "./allocator.ts";
import { boxed, boxNeeds, isBoxedLeaf } from "./boxes.ts";
import { converted, inputRangeOf } from "./cast.ts";
import { codecOf, type Simplified, type SimplifiedOperation } from "./codecs.ts";
import {
  type Bytes,
  bytesAt,
  type Cast,
  type Expression,
  firstLeafOf,
  isFork,
  isPlain,
  mapInputs,
  type Range,
  rewrite,
  type Slice,
  type View,
} from "./expression.ts";
import { gathered, gatherNeeds } from "./gather.ts";
import { BLOCK_BYTES, type HeapLoader, loaderOf, readerOf } from "./load.ts";
import { type Plan, type PlanNode, planOf } from "./plan.ts";
import { type Input, readFrom } from "./read.ts";
import { withSlidingWindow } from "./sliding_window.ts";
import { sliceBytes, stridedAt } from "./strides.ts";

type Of<Source> = Expression<Bytes<Source>>;

/** The longest range that is planned as one. What an operation keeps may grow with its range, and this bounds it. */
const MAX_PLANNED_BYTES = 2 ** 26;

/** Stands for an input of which nothing is needed. */
const UNUSED: HeapLoader = { load() {}, scratchEnd: 0 };

/** The same tensor with each slice moved down into the strides of the leaves, so that nothing is computed and dropped. */
export function simplify<Source>(expression: Of<Source>): Simplified<Source> {
  if (expression.kind === undefined || isCastOfLeaf(expression)) return expression;
  return rewrite<Bytes<Source>, Bytes<Source>>(
    expression,
    (node, visit) => node.kind === undefined ? node : simplifyRoot(mapInputs(node, visit)),
  ) as Simplified<Source>;
}

/** Simplifies an expression whose inputs are simplified already. */
function simplifyRoot<Source>(node: Of<Source>): Of<Source> {
  if (node.kind === "cast" && node.dtype === node.inputs[0].dtype) return node.inputs[0];
  if (node.kind === "view") return simplifyView(node);
  return node.kind === "slice" ? pushDown(node) : node;
}

function pushDown<Source>(slice: Slice<Bytes<Source>>): Of<Source> {
  const { inputs: [input], region } = slice;
  if (slice.byteLength === 0) return bytesAt(firstLeafOf(input).source, 0, slice);
  if (input.kind === undefined) return sliceBytes(input, region);
  const sliced = codecOf(input as SimplifiedOperation).slice(input as SimplifiedOperation, region) as Of<Source>;
  if (sliced.kind === undefined || sliced.kind === "slice") return simplifyRoot(sliced);
  return simplifyRoot(mapInputs(sliced, simplifyRoot));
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
  if (isCastOfLeaf(expression)) return needs(expression.inputs[0], inputRangeOf(expression, range), visit);
  if (expression.kind !== undefined) {
    for (const node of planOf(simplify(expression), range).nodes) {
      if (node.expression.kind === undefined) needs(node.expression, node, visit);
    }
    return;
  }
  const { strided, byteOffset } = expression;
  if (!strided) return visit(expression, byteOffset + range.start, byteOffset + range.end);
  const needsOfGrid = isBoxedLeaf(strided) ? boxNeeds : gatherNeeds;
  needsOfGrid(strided, range, (start, end) => visit(expression, start, end));
}

/** Where a computation reads and works. */
export interface Environment<Source> {
  inputOf(source: Source): Input;
  readonly allocator: Allocator;
}

/**
 * Prepares `range` of the result, which is then computed as it is loaded, a few blocks at a time. Loading throws a
 * `Fault` on overflow.
 */
export function evaluate<Source>(expression: Of<Source>, range: Range, environment: Environment<Source>): HeapLoader {
  if (expression.kind === undefined) return leafLoader(expression, range, environment);
  const { allocator } = environment;
  if (!isCastOfLeaf(expression)) return loaderOfPlan(planOf(simplify(expression), range), environment);
  const input = leafLoader(expression.inputs[0], inputRangeOf(expression, range), environment);
  return converted(expression, input, { range, allocator });
}

/** Whether `expression` is a single conversion. It needs no plan, which counts for a model of a million small tensors. */
function isCastOfLeaf<Source>(expression: Of<Source>): expression is Cast<Bytes<Source>> & { inputs: [Bytes<Source>] } {
  if (expression.kind !== "cast") return false;
  const input = expression.inputs[0];
  return input.kind === undefined && input.dtype !== expression.dtype;
}

function loaderOfPlan<Source>(plan: Plan<Source>, environment: Environment<Source>): HeapLoader {
  const { allocator } = environment;
  const sharedLoaders = new Map<PlanNode<Source>, HeapLoader>();

  function build(node: PlanNode<Source>): HeapLoader {
    if (node.shared) return sharedLoaders.get(node.shared)!;
    if (node.end <= node.start) return UNUSED;
    if (node.expression.kind === undefined) return leafLoader(node.expression, node, environment);
    const operation = node.expression as SimplifiedOperation;
    const codec = codecOf(operation);
    const inputs = codec.readsInputsInTurn?.(operation) ? buildInTurn(node.inputs) : node.inputs.map(build);
    return codec.loader(operation, inputs, { range: node, allocator });
  }

  function buildInTurn(nodes: readonly PlanNode<Source>[]): HeapLoader[] {
    const { built, activate } = allocator.overlay(nodes.map((node) => () => build(node)));
    return built.map(({ load, scratchEnd }, index) => ({
      scratchEnd,
      load(address, byteOffset, byteLength) {
        activate(index);
        load(address, byteOffset, byteLength);
      },
    }));
  }

  // These come first, so that they are in no overlay.
  if (plan.shared.length > 0) {
    const windowBytes = windowBytesOf(plan);
    for (const node of plan.shared) {
      sharedLoaders.set(node, withSlidingWindow(build(node), Math.min(windowBytes, node.end - node.start), allocator));
    }
  }
  return build(plan.root);
}

/** How far apart the readers of a shared node can get: by the tiles of the few operations that lie between them. */
function windowBytesOf({ nodes }: Plan<unknown>): number {
  let most = 0;
  for (const node of nodes) {
    if (node.expression.kind === undefined) continue;
    const operation = node.expression as SimplifiedOperation;
    most = Math.max(most, codecOf(operation).readAheadBytes?.(operation, node) ?? 0);
  }
  return Math.max(BLOCK_BYTES, Math.ceil(1.5 * most));
}

function leafLoader<Source>(
  leaf: Bytes<Source>,
  range: Range,
  { inputOf, allocator }: Environment<Source>,
): HeapLoader {
  const { strided, byteOffset } = leaf;
  const input = inputOf(leaf.source);
  const { load, scratchEnd } = loaderOf(input);
  if (!strided) return { scratchEnd, load: (address, start, length) => load(address, byteOffset + start, length) };
  const window = allocator.scratch(BLOCK_BYTES);
  if (isBoxedLeaf(strided)) return boxed(load, strided, { range, window, allocator });
  return gathered(load, strided, { window, isInMemory: typeof input !== "function" });
}

/** Fills `target` with the bytes of an expression from `start` on. */
export function evaluateInto<Source>(
  target: Uint8Array,
  expression: Of<Source>,
  start: number,
  inputOf: (source: Source) => Input,
): void {
  if (target.length === 0) return;
  if (isPlain(expression)) return readFrom(inputOf(expression.source), target, expression.byteOffset + start);
  for (let done = 0; done < target.length; done += MAX_PLANNED_BYTES) {
    const part = target.length <= MAX_PLANNED_BYTES ? target : target.subarray(done, done + MAX_PLANNED_BYTES);
    const range = { start: start + done, end: start + done + part.length };
    compute((allocator) => {
      const read = readerOf(evaluate(expression, range, { inputOf, allocator }), allocator);
      return () => read(part, range.start);
    });
  }
}

/** The length of the heap that evaluating an expression takes, or 0 for one that fits in any. It reads nothing. */
export function heapBytesOf(expression: Of<unknown>): number {
  if (expression.kind === undefined || isCastOfLeaf(expression)) return 0;
  const nothing = new Uint8Array();
  let most = 0;
  for (let start = 0; start < expression.byteLength; start += MAX_PLANNED_BYTES) {
    const allocator = new Allocator();
    const range = { start, end: Math.min(expression.byteLength, start + MAX_PLANNED_BYTES) };
    evaluate(expression, range, { inputOf: () => nothing, allocator });
    most = Math.max(most, allocator.requiredBytes);
  }
  return most;
}

/**
 * About how many bytes are read or written to evaluate all of an expression, whichever is more. A slow kernel
 * counts for as many as could be cast in its time.
 */
export function costOf(expression: Of<unknown>, counted?: Set<Of<unknown>>): number {
  if (expression.kind === undefined) return expression.strided?.readBytes ?? expression.byteLength;
  if (isFork(expression)) {
    if (counted?.has(expression)) return expression.byteLength;
    counted ??= new Set();
    counted.add(expression);
  }
  let sum = 0;
  for (let i = 0; i < expression.inputs.length; i++) sum += costOf(expression.inputs[i], counted);
  const share = expression.kind === "slice" ? 1 : codecOf(expression).shareOf?.(expression) ?? 1;
  const effort = expression.kind === "apply" ? expression.effort ?? 1 : 1;
  return Math.max(sum * share * effort, expression.byteLength);
}
