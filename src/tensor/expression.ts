// A tensor as plain data: where its bytes lie, and what is done to them as they are read.
import type { Dtype } from "../format/dtype.ts";
import type { Form } from "../format/entries.ts";
import { type ErrorCode, TensorfileError } from "../format/errors.ts";
import { byteLengthOf } from "../format/shape.ts";
import type { Allocator } from "./allocator.ts";
import type { HeapLoader } from "./load.ts";
import { type Region, shapeOf } from "./region.ts";
import type { KernelLibrary, UnitKernel } from "./workspace.ts";

/** A tensor that is not computed from others. */
export interface Leaf extends Form {
  readonly kind?: undefined;
}

/** Elements as they lie in a source. */
export interface Bytes<Source> extends Leaf {
  readonly source: Source;
  /** Where the first element is. */
  readonly byteOffset: number;
  /** Absent if the elements are contiguous and row-major. */
  readonly strided?: Strided;
}

/** Items at equal distances. */
export interface GridAxis {
  readonly count: number;
  readonly strideBytes: number;
}

/** Where a tensor's bytes lie: runs of equal length, repeated along `axes`, outermost first. */
export interface Grid {
  readonly byteOffset: number;
  readonly runBytes: number;
  /** Empty if the tensor is contiguous. */
  readonly axes: readonly GridAxis[];
}

/** The layout of elements that are not contiguous. The rest follows from `strides`, and is worked out once. */
export interface Strided extends Grid {
  /** The distance in bytes between neighbours along each axis of the tensor. */
  readonly strides: readonly number[];
  /** About how many bytes are read for all of it, with the gaps that are read through. */
  readonly readBytes: number;
  /** Whether its axes are in another order than that of the storage, so that reading it goes back and forth. */
  readonly isPermuted: boolean;
}

interface Branch<Kind, L extends Leaf> extends Form {
  readonly kind: Kind;
  readonly inputs: readonly Expression<L>[];
}

/** A part of its input. */
export interface Slice<L extends Leaf = Leaf> extends Branch<"slice", L> {
  readonly region: Region;
}

/** How to report or avoid a value that is out of range. */
export interface Overflow {
  readonly saturate: boolean;
  /** The tensor's name, for messages. */
  readonly name?: string;
}

/** The values of its input in another dtype. */
export interface Cast<L extends Leaf = Leaf> extends Branch<"cast", L>, Overflow {}

/** Its inputs side by side along one axis. They agree in dtype, and in the lengths of the other axes. */
export interface Concat<L extends Leaf = Leaf> extends Branch<"concat", L> {
  readonly axis: number;
}

/** The bytes of its input, taken as this dtype and shape, with their byte order or their signs changed. */
export interface Reinterpret<L extends Leaf = Leaf> extends Branch<"reinterpret", L> {
  readonly bigEndian?: boolean;
  readonly negated?: boolean;
  readonly conjugated?: boolean;
}

/** Elements that are picked from the row-major bytes of its input: a reshaped, transposed or sliced form of any tensor. */
export interface View<L extends Leaf = Leaf> extends Branch<"view", L> {
  /** Where they lie, as if the input were a source. */
  readonly layout: Bytes<null>;
}

/** What a kernel takes of one input: so many `bytes` for each unit, or for `every` so many units. */
export interface Feed {
  readonly bytes: number;
  readonly every?: number;
}

/** What a kernel makes of its inputs, in units of equal size such as rows or blocks. The last unit may be cut short. */
export interface Apply<L extends Leaf = Leaf> extends Branch<"apply", L> {
  readonly kernel: UnitKernel;
  /** Where the kernel is, if not among those that every workspace has. */
  readonly library?: KernelLibrary;
  readonly unitBytes: number;
  /** One for each input. */
  readonly feeds: readonly Feed[];
  /** The kernel's settings. */
  readonly numbers: readonly (number | boolean)[];
  /** The size of a block for the kernel's own use. Its address follows those of the inputs. */
  readonly spareBytes?: number;
  /** How many units it needs at a time to run well, if that is more than fit in the cache. */
  readonly leastUnits?: number;
  /** How many times longer it takes than a cast of as many bytes, if that is much. */
  readonly effort?: number;
  /** What it means if the kernel refuses a value. */
  readonly refusal?: { readonly code: ErrorCode; readonly detail: string; readonly name: string };
}

/** Constant bytes. Its input, if any, is never read: it only names the stored tensor that they replace. */
export interface Literal<L extends Leaf = Leaf> extends Branch<"literal", L> {
  readonly bytes: Uint8Array;
}

/** A tensor that is computed from others. */
export type Operation<L extends Leaf = Leaf> =
  | Slice<L>
  | Cast<L>
  | Concat<L>
  | Reinterpret<L>
  | View<L>
  | Apply<L>
  | Literal<L>;

/** Operations over leaves of the type `L`. One operation may be an input of several others. */
export type Expression<L extends Leaf = Leaf> = L | Operation<L>;

/** A half-open range of bytes. */
export interface Range {
  readonly start: number;
  readonly end: number;
}

/** What the engine must know of one kind of operation. */
export interface Codec<N extends Operation> {
  /** The same operation on sliced inputs, so that it gives just `region`, which is not empty. */
  slice(node: N, region: Region): Expression;
  /** The range of each input that a range of the result is made from. */
  inputRanges(node: N, range: Range): Range[];
  /** Allocates what it takes to load `range` of the result from its inputs. It touches no memory yet. */
  loader(node: N, inputs: readonly HeapLoader[], context: { range: Range; allocator: Allocator }): HeapLoader;
  /** Whether it is done with each input before it goes on to the next, so that they can cache in the same memory. */
  readsInputsInTurn?(node: N): boolean;
  /** About how much it loads from its inputs at once, if that may be more than it was asked for. */
  readAheadBytes?(node: N, range: Range): number;
  /** The part of its inputs that all of the result is made from, if that is not all of them. */
  shareOf?(node: N): number;
}

/** Elements that lie contiguously in `source`. */
export function bytesAt<Source>(
  source: Source,
  byteOffset: number,
  { dtype, shape, byteLength }: Form,
): Bytes<Source> {
  return { dtype, shape, byteLength, source, byteOffset };
}

/** A range of `source` as a list of bytes. */
export function rawBytesAt<Source>(source: Source, byteOffset: number, byteLength: number): Bytes<Source> {
  return { dtype: "U8", shape: [byteLength], byteLength, source, byteOffset };
}

/** The form that `region` of a tensor of `dtype` has. */
export function formOf(dtype: Dtype, region: Region): Form {
  const shape = shapeOf(region);
  return { dtype, shape, byteLength: byteLengthOf(dtype, shape) };
}

/** `region` of `input`, which must start and end on whole bytes. */
export function sliceOf<L extends Leaf>(input: Expression<L>, region: Region): Slice<L> {
  const { dtype, shape, byteLength } = formOf(input.dtype, region);
  return { kind: "slice", dtype, shape, byteLength, inputs: [input], region };
}

/** `input` as `dtype`, which `checkCast` must allow. */
export function castOf<L extends Leaf>(input: Expression<L>, dtype: Dtype, { saturate, name }: Overflow): Cast<L> {
  const { shape } = input;
  return { kind: "cast", dtype, shape, byteLength: byteLengthOf(dtype, shape), inputs: [input], saturate, name };
}

/** `inputs` side by side along `axis`. They agree in dtype and in their other axes, and their rows are whole bytes. */
export function concatOf<L extends Leaf>(inputs: readonly Expression<L>[], axis: number): Expression<L> {
  if (inputs.length === 1) return inputs[0];
  const [{ dtype, shape: first }] = inputs;
  const shape = first.with(axis, inputs.reduce((sum, input) => sum + input.shape[axis], 0));
  return { kind: "concat", dtype, shape, byteLength: byteLengthOf(dtype, shape), inputs, axis };
}

/** Whether an expression gives a range of its source just as it is. */
export function isPlain<Source>(
  expression: Expression<Bytes<Source>>,
): expression is Bytes<Source> & { strided: undefined } {
  return expression.kind === undefined && expression.strided === undefined;
}

/** The leaf that is reached through each first input. It stands for the tensor's place in its file. */
export function firstLeafOf<L extends Leaf>(expression: Expression<L>): L {
  while (expression.kind !== undefined) expression = (expression as Operation<L>).inputs[0];
  return expression;
}

/**
 * Whether an operation has several inputs. Only below such a fork can two paths lead to the same operation. A walk that
 * visits each fork once thus takes time in proportion to the number of operations, and not to that of the paths.
 */
export function isFork(expression: Expression): boolean {
  return expression.kind !== undefined && expression.inputs.length > 1;
}

/** Calls `visit` with each leaf, at least once. */
export function forEachLeaf<L extends Leaf>(expression: Expression<L>, visit: (leaf: L) => void): void {
  while (expression.kind !== undefined && (expression as Operation<L>).inputs.length === 1) {
    expression = (expression as Operation<L>).inputs[0];
  }
  if (expression.kind === undefined) return visit(expression);
  const stack: Expression<L>[] = [expression];
  const forks = new Set<Expression<L>>();
  for (let node = stack.pop(); node; node = stack.pop()) {
    if (node.kind === undefined) {
      visit(node);
      continue;
    }
    if (isFork(node)) {
      if (forks.has(node)) continue;
      forks.add(node);
    }
    const { inputs } = node as Operation<L>;
    for (let i = inputs.length - 1; i >= 0; i--) stack.push(inputs[i]);
  }
}

/** The most operations that may follow each other. Evaluating them is recursive, and must fit on every runtime's stack. */
export const MAX_DEPTH = 1000;

/** The error for an expression that is deeper than that. */
export function tooDeep(): TensorfileError {
  return new TensorfileError(
    "unsupported-job",
    `Cannot compute a tensor by more than ${MAX_DEPTH} operations in a row. ` +
      "Save the model after some of the steps, and go on from that file.",
  );
}

/**
 * Makes a new expression from the root down. `replace` gives what a node becomes, and calls `visit` for those of its inputs
 * that it keeps. An operation that is used twice is still one operation in the result.
 */
export function rewrite<From extends Leaf, To extends Leaf>(
  expression: Expression<From>,
  replace: (node: Expression<From>, visit: (input: Expression<From>) => Expression<To>) => Expression<To>,
): Expression<To> {
  let forks: Map<Expression<From>, Expression<To>> | undefined;
  let depth = 0;
  function visit(node: Expression<From>): Expression<To> {
    if (node.kind === undefined) return replace(node, visit);
    const known = forks?.get(node);
    if (known) return known;
    if (++depth > MAX_DEPTH) throw tooDeep();
    const result = replace(node, visit);
    depth--;
    if (isFork(node)) {
      forks ??= new Map();
      forks.set(node, result);
    }
    return result;
  }
  return visit(expression);
}

/** `expression` with each leaf replaced by one of the same dtype and shape. */
export function mapLeaves<From extends Leaf, To extends Leaf>(
  expression: Expression<From>,
  replace: (leaf: From) => Expression<To>,
): Expression<To> {
  if (expression.kind === undefined) return replace(expression);
  return rewrite<From, To>(
    expression,
    (node, visit) => node.kind === undefined ? replace(node) : mapInputs(node as Operation<From>, visit),
  );
}

/** `node` with each input replaced. It is the same object if they all stay, since a model may have a million. */
export function mapInputs<From extends Leaf, To extends Leaf>(
  node: Operation<From>,
  replace: (input: Expression<From>) => Expression<To>,
): Operation<To> {
  let inputs: Expression[] | undefined;
  for (let i = 0; i < node.inputs.length; i++) {
    const input: Expression = replace(node.inputs[i]);
    if (input === node.inputs[i]) continue;
    inputs ??= [...node.inputs];
    inputs[i] = input;
  }
  return (inputs ? { ...node, inputs } : node) as Operation<To>;
}
