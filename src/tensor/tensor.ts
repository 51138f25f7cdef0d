import { adviseHugePages } from "../../ffi/mapping.ts";
import { checkDtype, type DataOf, type Dtype, FACTS, tagOf } from "../format/dtype.ts";
import { explain, UsageError, UsageRangeError } from "../format/errors.ts";
import { checkOptions, type Known, mustBe } from "../format/options.ts";
import {
  byteLengthOf,
  checkDescription,
  checkLengths,
  type Description,
  elementCount,
  frozenShape,
} from "../format/shape.ts";
import { formatShape } from "../format/text.ts";
import { dtypeIn, rawBytes, type TakenAs } from "./arrays.ts";
import { evaluateInto, simplify } from "./evaluate.ts";
import { type Bytes, bytesAt, castOf, type Expression } from "./expression.ts";
import { formatDescription, INSPECT, SHOWN_VALUES, shownAs, spellValues } from "./inspect.ts";
import { loaderOf } from "./load.ts";
import { Movable } from "./movable.ts";
import { detached } from "./read.ts";
import { regionOfSpecs, type SliceSpec } from "./region.ts";
import { checkCast } from "./routes.ts";
import { checkRows, RowReader, type Rows } from "./rows.ts";
import { measure, type Statistics, toStatistics } from "./statistics.ts";
import { checkWholeBytes, sliceBytes } from "./strides.ts";

/** What to do with a finite value that a cast's target cannot hold. */
export interface CastOptions {
  /** Give the nearest value that it can hold, instead of throwing `out-of-range`. */
  readonly saturate?: boolean;
}

/** Options of `take`. */
export interface TakeOptions<D extends Dtype> extends CastOptions {
  /** The dtype of the result: by default that of `out`. With no `out`, or one of raw bytes, it is the source's. */
  readonly dtype?: D;
  /** Where to put the rows, from its start, so that a lookup allocates no memory for them. */
  readonly out?: Tensor<D> | ArrayBufferView;
}

const CAST_OPTIONS: Known<CastOptions> = { saturate: true };
const TAKE_OPTIONS: Known<TakeOptions<Dtype>> = { saturate: true, dtype: true, out: true };

type Memory = Uint8Array | Movable;

const rowReaders = new WeakMap<TensorOf<Dtype>, RowReader>();
/** Makes the next call of the constructor skip its checks. Checking again would take a fifth of the time of viewing a large model. */
let checked = false;
let memoryOf: (tensor: TensorOf<Dtype>) => Memory;

/**
 * A dtype, a shape, and row-major little-endian bytes. Checking `dtype` narrows its type, and so that of `data`.
 *
 * ```ts
 * import assert from "node:assert/strict";
 *
 * const tensor = new Tensor("F32", [2, 2], new Float32Array([1, 2, 3, 4]));
 * assert.deepEqual([...tensor.slice(null, 1).to("F64").data], [2, 4]);
 * ```
 */
export type Tensor<D extends Dtype = Dtype> = { [One in D]: TensorOf<One> }[D];

/** The class of tensors. */
export interface TensorConstructor {
  /** Wraps `data` without copying it: the dtype's typed array, raw bytes, or a `Uint16Array` of F16 or BF16 bits. */
  new <D extends Dtype>(dtype: D, shape: readonly number[], data: ArrayBufferView | ArrayBufferLike): Tensor<D>;
  /** What all tensors inherit from. */
  readonly prototype: Tensor;
  /** Lets `instanceof` narrow a type. */
  [Symbol.hasInstance](value: unknown): value is Tensor;
}

/** A {@linkcode Tensor} of one dtype. */
export class TensorOf<D extends Dtype> {
  /** The element type. */
  readonly dtype: D;
  /** Elements per axis, outermost first. Empty for a scalar. */
  readonly shape: readonly number[];
  /** The size of its bytes. */
  readonly byteLength: number;
  readonly #memory: Memory;
  #data: ArrayBufferView | undefined;

  static {
    memoryOf = (tensor) => tensor.#memory;
  }

  /** @ignore */
  constructor(dtype: D, shape: readonly number[], data: ArrayBufferView | ArrayBufferLike) {
    const memory = checked ? data as Memory : checkedMemory(dtype, shape, data);
    this.dtype = dtype;
    this.shape = frozenShape(checked ? shape : [...shape]);
    this.byteLength = memory.length;
    this.#memory = memory;
    checked = false;
  }

  /** A view of its bytes, for every dtype. Its buffer is a `SharedArrayBuffer` only if you gave or asked for one. */
  get bytes(): Uint8Array<ArrayBuffer> {
    const memory = this.#memory;
    return attached(memory instanceof Movable ? memory.expose() : memory, this.byteLength) as Uint8Array<ArrayBuffer>;
  }

  /**
   * A view of its values; C64 gives real and imaginary parts in turn. If the bytes are misaligned, the tensor moves to
   * an aligned copy first. Throws a `TypeError` for BF16, FP8, F6 and F4, which have no typed array.
   */
  get data(): DataOf<D> {
    const { byteLength } = this;
    const memory = this.#memory;
    if (this.#data?.byteLength === byteLength) return this.#data as DataOf<D>;
    const name = FACTS[this.dtype].array;
    const type = name && (globalThis as unknown as Partial<Record<string, Uint8ArrayConstructor>>)[name];
    if (!type) {
      throw new UsageError(`There is no typed array for ${this.dtype}: use to("F32") for values, or bytes for bits.`);
    }
    const bytes = attached(memory instanceof Movable ? memory.exposeAligned() : memory, byteLength);
    this.#data = new type(bytes.buffer, bytes.byteOffset, byteLength / type.BYTES_PER_ELEMENT);
    return this.#data as DataOf<D>;
  }

  /** Casts into a new tensor with its own memory. Floats round once, to nearest even; integers drop the fraction. */
  to<To extends Dtype>(dtype: To, options?: CastOptions): Tensor<To> {
    if (options !== undefined) checkOptions("to()", options, CAST_OPTIONS);
    checkDtype(dtype);
    checkCast(this.dtype, dtype);
    const cast = castOf(bytesAt(currentBytes(this), 0, this), dtype, { saturate: options?.saturate ?? false });
    try {
      return adopt(dtype, this.shape, computed(cast));
    } catch (error) {
      throw explain(`cast ${this.dtype} to ${dtype}`, error);
    }
  }

  /** Takes a part, with one argument per leading axis. It is a view if its bytes are contiguous, and else a copy. */
  slice(...specs: readonly SliceSpec[]): Tensor<D> {
    const region = regionOfSpecs(this.shape, specs);
    checkWholeBytes(this, region);
    const part = sliceBytes(bytesAt(null, 0, this), region);
    if (!part.strided) return view(this, part.shape, part.byteOffset, part.byteLength);
    return adopt(this.dtype, part.shape, computed({ ...part, source: currentBytes(this) }));
  }

  /** A view with another shape. One length may be -1, for whatever is left. */
  reshape(shape: readonly number[]): Tensor<D> {
    checkLengths(shape, "Write reshape([rows, columns]).");
    const count = elementCount(this.shape);
    const free = shape.indexOf(-1);
    const full = free < 0 ? [...shape] : shape.with(free, count / elementCount(shape.with(free, 1)));
    if (!full.every((length) => Number.isSafeInteger(length) && length >= 0) || elementCount(full) !== count) {
      throw new UsageRangeError(`Cannot reshape ${formatShape(this.shape)} to ${formatShape(shape)}.`);
    }
    return view(this, full, 0, this.byteLength);
  }

  /** Copies `rows` of the first axis, in their order. */
  take(rows: Rows, options?: CastOptions & { readonly dtype?: undefined; readonly out?: undefined }): Tensor<D>;
  /** The same into a typed array, cast to its dtype. A `Uint8Array` takes raw bytes, and a `Uint16Array` F16 or BF16 bits. */
  take<From extends Dtype, Out extends ArrayBufferView>(
    this: Description<From>,
    rows: Rows,
    options: CastOptions & { readonly dtype?: undefined; readonly out: Out },
  ): Tensor<TakenAs<From, Out>>;
  /** The same, casting on the way. The result is a view of `out` if that is given. */
  take<To extends Dtype>(rows: Rows, options: TakeOptions<To>): Tensor<To>;
  take(rows: Rows, options: TakeOptions<Dtype> = {}): TensorOf<Dtype> {
    checkOptions("take()", options, TAKE_OPTIONS);
    const { out, saturate = false } = options;
    const tag = tagOf(out);
    const dtype = options.dtype ?? (out instanceof Tensor ? out.dtype : dtypeIn(tag, this.dtype));
    checkRows(rows);
    if (out instanceof Tensor && out.dtype !== dtype) throw new UsageError(`out is ${out.dtype}, not ${dtype}.`);
    let reader = rowReaders.get(this);
    if (reader?.to !== dtype || reader.saturate !== saturate) {
      reader = rowReaderOf(this, dtype, saturate);
      rowReaders.set(this, reader);
    }
    const byteLength = rows.length * reader.rowBytes;
    let room: Uint8Array;
    if (out instanceof Tensor) room = currentBytes(out);
    else if (out) room = rawBytes(dtype, out, tag);
    else room = allocateBytes(byteLength);
    if (room.length < byteLength) {
      throw new UsageRangeError(`out has ${room.length} bytes, but the rows take ${byteLength}.`);
    }
    const target = room.length === byteLength ? room : room.subarray(0, byteLength);
    try {
      reader.readInto(target, rows);
    } catch (error) {
      throw explain(`take rows as ${dtype}`, error);
    }
    if (!(out instanceof Tensor)) return adopt(dtype, this.shape.with(0, rows.length), target);
    return hasRows(out, rows.length, this.shape) ? out : view(out, this.shape.with(0, rows.length), 0, byteLength);
  }

  /** Summarizes its values in one pass. */
  stats(): Statistics {
    const { dtype, byteLength } = this;
    return toStatistics(measure({ loaderIn: () => loaderOf(currentBytes(this)), dtype, byteOffset: 0, byteLength }));
  }

  /** @ignore */
  get [Symbol.toStringTag](): string {
    return "Tensor";
  }

  /** @ignore */
  [INSPECT](): string {
    const { dtype } = this;
    const count = elementCount(this.shape);
    const shown = Math.min(count, SHOWN_VALUES);
    const start = `Tensor ${formatDescription(this)}`;
    if (isDetached(this)) return `${start} (detached)`;
    const { data } = view(this as TensorOf<Dtype>, [shown], 0, byteLengthOf(dtype, [shown])).to(shownAs(dtype));
    return `${start} { ${[...spellValues(dtype, data), ...count > shown ? ["..."] : []].join(", ")} }`;
  }
}

/** Makes a {@linkcode Tensor}: `new Tensor("F32", [2, 3], new Float32Array(6))`. */
export const Tensor: TensorConstructor = TensorOf as TensorConstructor;

/** Zeroed bytes that fill a buffer of their own, which can be transferred. */
export function allocateBytes(byteLength: number): Uint8Array {
  const bytes = new Uint8Array(byteLength);
  adviseHugePages(bytes);
  return bytes;
}

/** Whether a tensor's buffer was transferred or has shrunk. */
export function isDetached(tensor: TensorOf<Dtype>): boolean {
  const memory = memoryOf(tensor);
  return (memory instanceof Movable ? memory.isDetached : memory.length !== tensor.byteLength);
}

/** Makes a tensor of a checked description, and of bytes that no user holds. */
export function adopt<D extends Dtype>(dtype: D, shape: readonly number[], bytes: Memory): Tensor<D> {
  return over(dtype, shape, bytes instanceof Movable ? bytes : toMemory(dtype, bytes, false));
}

/** A view of a tensor's bytes with every edit in it, for the library to read. */
export function currentBytes(tensor: TensorOf<Dtype>): Uint8Array {
  return current(memoryOf(tensor), tensor.byteLength);
}

function computed(expression: Expression<Bytes<Uint8Array>>): Uint8Array {
  const bytes = allocateBytes(expression.byteLength);
  evaluateInto(bytes, simplify(expression), 0, (source) => source);
  return bytes;
}

function checkedMemory(dtype: Dtype, shape: readonly number[], data: ArrayBufferView | ArrayBufferLike): Memory {
  if (typeof dtype !== "string") throw mustBe("A dtype", "a string", dtype, 'Write new Tensor("F32", shape, data).');
  const byteLength = checkDescription(dtype, shape);
  const bytes = rawBytes(dtype, data);
  if (bytes.length === byteLength) return toMemory(dtype, bytes, true);
  throw new UsageRangeError(
    `${dtype} ${formatShape(shape)} takes ${byteLength} bytes, but ${bytes.length} were given.`,
  );
}

function toMemory(dtype: Dtype, bytes: Uint8Array, exposed: boolean): Memory {
  const { array, bits, kind } = FACTS[dtype];
  const elementBytes = array ? bits / (kind === "complex" ? 16 : 8) : 1;
  return bytes.byteOffset % elementBytes === 0 ? bytes : Movable.misaligned(bytes, elementBytes, exposed);
}

function current(memory: Memory, byteLength: number): Uint8Array {
  return attached(memory instanceof Movable ? memory.current() : memory, byteLength);
}

function attached(bytes: Uint8Array, byteLength: number): Uint8Array {
  if (bytes.length !== byteLength) throw detached();
  return bytes;
}

function over<D extends Dtype>(dtype: D, shape: readonly number[], memory: Memory): Tensor<D> {
  checked = true;
  return new Tensor(dtype, shape, memory as Uint8Array);
}

function view<D extends Dtype>(
  of: TensorOf<D>,
  shape: readonly number[],
  start: number,
  byteLength: number,
): Tensor<D> {
  const memory = memoryOf(of).subarray(start, start + byteLength);
  if (memory.length !== byteLength) throw detached();
  return over(of.dtype, shape, memory);
}

function rowReaderOf(tensor: TensorOf<Dtype>, to: Dtype, saturate: boolean): RowReader {
  checkDtype(to);
  const memory = memoryOf(tensor);
  return new RowReader(tensor, (start, end) => current(memory.subarray(start, end), end - start), { to, saturate });
}

/** Whether `tensor` is `count` rows of a tensor of `shape`. */
function hasRows({ shape: own }: Tensor, count: number, shape: readonly number[]): boolean {
  let same = own.length === shape.length && own[0] === count;
  for (let axis = 1; same && axis < shape.length; axis++) same = own[axis] === shape[axis];
  return same;
}
