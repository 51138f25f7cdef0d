import { alignmentOf, checkDtype, type DataOf, type Dtype, FACTS, type TypedArrays } from "../format/dtype.ts";
import { explain } from "../format/errors.ts";
import { byteLengthOf, checkDescription, elementCount } from "../format/shape.ts";
import { formatShape } from "../format/text.ts";
import { converted } from "./cast.ts";
import { gathered } from "./gather.ts";
import { Memory } from "./memory.ts";
import { type Input, readFrom } from "./read.ts";
import { gridOf, narrowRegion, shapeOf, type SliceSpec, wholeRegion } from "./region.ts";
import { checkCast } from "./routes.ts";
import { rowsOf } from "./rows.ts";
import { measure, type Statistics, toStatistics } from "./statistics.ts";

/** What to do with a finite value that a cast's target cannot hold. */
export interface CastOptions {
  /** Give the nearest value that it can hold, instead of throwing `out-of-range`. */
  readonly saturate?: boolean;
}

/** Options of {@linkcode Tensor.take}. */
export interface TakeOptions<D extends Dtype> extends CastOptions {
  /** The dtype of the result: by default that of `out` if it is a tensor, else the source's. */
  readonly dtype?: D;
  /** Where to put the rows, from its start, so that a lookup allocates no memory for them. */
  readonly out?: Tensor<D> | ArrayBufferView;
}

/** A place in a `Memory`, which only the library passes to the constructor. Nothing is checked then. */
class Place {
  readonly memory: Memory;
  readonly byteOffset: number;
  readonly byteLength: number;

  constructor(memory: Memory, byteOffset: number, byteLength: number) {
    this.memory = memory;
    this.byteOffset = byteOffset;
    this.byteLength = byteLength;
  }
}

let placeOf: (tensor: Tensor) => Place;

/**
 * A dtype, a shape, and row-major little-endian bytes.
 *
 * ```ts
 * import assert from "node:assert/strict";
 *
 * const tensor = new Tensor("F32", [2, 2], new Float32Array([1, 2, 3, 4]));
 * assert.deepEqual([...tensor.slice(null, 1).to("F64").data], [2, 4]);
 * ```
 */
export class Tensor<D extends Dtype = Dtype> {
  /** The element type. */
  readonly dtype: D;
  /** Elements per axis, outermost first. Empty for a scalar. */
  readonly shape: readonly number[];
  readonly #place: Place;
  #data: ArrayBufferView | undefined;

  static {
    placeOf = (tensor) => tensor.#place;
  }

  /** Wraps `data` without copying it: the dtype's typed array, raw bytes, or a `Uint16Array` of F16 or BF16 bits. */
  constructor(dtype: D, shape: readonly number[], data: ArrayBufferView | ArrayBufferLike) {
    this.dtype = dtype;
    if (data instanceof Place) {
      this.#place = data;
      this.shape = Object.freeze(shape);
      return;
    }
    const byteLength = checkDescription(dtype, shape), bytes = rawBytes(dtype, data);
    if (bytes.length !== byteLength) {
      throw new RangeError(`${dtype} ${formatShape(shape)} takes ${byteLength} bytes, but ${bytes.length} were given.`);
    }
    this.#place = new Place(new Memory(bytes, true), 0, byteLength);
    this.shape = Object.freeze([...shape]);
  }

  /** The size of its bytes. */
  get byteLength(): number {
    return this.#place.byteLength;
  }

  /** A view of its bytes, for every dtype. */
  get bytes(): Uint8Array {
    const { memory, byteOffset, byteLength } = this.#place;
    const bytes = memory.expose();
    return byteLength === bytes.length ? bytes : bytes.subarray(byteOffset, byteOffset + byteLength);
  }

  /**
   * A view of its values; C64 gives real and imaginary parts in turn. If the bytes are misaligned, the tensor moves to
   * an aligned copy first. Throws a `TypeError` for BF16, FP8, F6 and F4, which have no typed array.
   */
  get data(): DataOf<D> {
    const { memory, byteOffset, byteLength } = this.#place;
    if (this.#data?.byteLength === byteLength) return this.#data as DataOf<D>;
    const name = FACTS[this.dtype].array;
    const type = name && (globalThis as unknown as Partial<Record<keyof TypedArrays, Uint8ArrayConstructor>>)[name];
    if (!type) {
      throw new TypeError(`There is no typed array for ${this.dtype}: use to("F32") for values, or bytes for bits.`);
    }
    const bytes = memory.exposeAligned(type.BYTES_PER_ELEMENT);
    this.#data = new type(bytes.buffer, bytes.byteOffset + byteOffset, byteLength / type.BYTES_PER_ELEMENT);
    return this.#data as DataOf<D>;
  }

  /** Casts into a new tensor with its own memory. Floats round once, to nearest even; integers drop the fraction. */
  to<To extends Dtype>(dtype: To, options: CastOptions = {}): Tensor<To> {
    checkDtype(dtype);
    checkCast(this.dtype, dtype);
    const target = allocateBytes(byteLengthOf(dtype, this.shape));
    castInto(target, currentBytes(this), { from: this.dtype, to: dtype, saturate: options.saturate });
    return adopt(dtype, this.shape, target);
  }

  /** Takes a part, with one argument per leading axis. It is a view if its bytes are contiguous, and else a copy. */
  slice(...specs: readonly SliceSpec[]): Tensor<D> {
    const region = narrowRegion(wholeRegion(this.shape), specs), shape = shapeOf(region);
    const grid = gridOf(this.dtype, this.shape, region);
    if (grid.axes.length === 0) return view(this, shape, grid.byteOffset, grid.runBytes);
    const target = allocateBytes(byteLengthOf(this.dtype, shape));
    gathered(currentBytes(this), grid)(target, 0);
    return adopt(this.dtype, shape, target);
  }

  /** A view with another shape. One length may be -1, for whatever is left. */
  reshape(shape: readonly number[]): Tensor<D> {
    const count = elementCount(this.shape), free = shape.indexOf(-1);
    const full = free < 0 ? [...shape] : shape.with(free, count / elementCount(shape.with(free, 1)));
    if (!full.every((length) => Number.isSafeInteger(length) && length >= 0) || elementCount(full) !== count) {
      throw new RangeError(`Cannot reshape ${formatShape(this.shape)} to ${formatShape(shape)}.`);
    }
    return view(this, full, 0, this.byteLength);
  }

  /** Copies `rows` of the first axis, in their order, casting on the way. The result is a view of `out` if given. */
  take<To extends Dtype = D>(rows: ArrayLike<number | bigint>, options: TakeOptions<To> = {}): Tensor<To> {
    const { out, saturate } = options;
    const dtype = (options.dtype ?? (out instanceof Tensor ? out.dtype : this.dtype)) as To;
    checkDtype(dtype);
    checkCast(this.dtype, dtype);
    const { memory, byteOffset } = this.#place;
    const input = rowsOf(this, rows, (start, end) => memory.current(byteOffset + start, byteOffset + end));
    const shape = this.shape.with(0, rows.length), byteLength = byteLengthOf(dtype, shape);
    if (out instanceof Tensor && out.dtype !== dtype) throw new TypeError(`out is ${out.dtype}, not ${dtype}.`);
    const room = out instanceof Tensor ? currentBytes(out) : out ? rawBytes(dtype, out) : allocateBytes(byteLength);
    if (room.length < byteLength) {
      throw new RangeError(`out has ${room.length} bytes, but the rows take ${byteLength}.`);
    }
    const target = room.length === byteLength ? room : room.subarray(0, byteLength);
    castInto(target, input, { from: this.dtype, to: dtype, saturate });
    if (!(out instanceof Tensor)) return adopt(dtype, shape, target);
    const same = out.shape.length === shape.length && out.shape.every((length, axis) => length === shape[axis]);
    return same ? out : view(out, shape, 0, byteLength);
  }

  /** Summarizes its values in one pass. */
  stats(): Statistics {
    return toStatistics(measure(currentBytes(this), this.dtype, 0, this.byteLength));
  }
}

let allocateBytes = (byteLength: number): Uint8Array => new Uint8Array(byteLength);

/** Has new tensors take their memory from `allocate`, which is faster than the engine's for large ones. */
export function useAllocator(allocate: (byteLength: number) => Uint8Array): void {
  allocateBytes = allocate;
}

/** Makes a tensor of a checked description, and of bytes that no user holds. */
export function adopt<D extends Dtype>(dtype: D, shape: readonly number[], bytes: Uint8Array): Tensor<D> {
  return at(dtype, shape, new Place(new Memory(bytes, false), 0, bytes.length));
}

/** A view of a tensor's bytes with every edit in it, for the library to read. */
export function currentBytes(tensor: Tensor): Uint8Array {
  const { memory, byteOffset, byteLength } = placeOf(tensor);
  return memory.current(byteOffset, byteOffset + byteLength);
}

/** A byte view of a caller's data. Refuses an array whose values would be misread as `dtype`. */
export function rawBytes(dtype: Dtype, data: ArrayBufferView | ArrayBufferLike): Uint8Array {
  const type = (data as { [Symbol.toStringTag]?: string } | undefined)?.[Symbol.toStringTag];
  if (type === "ArrayBuffer" || type === "SharedArrayBuffer") {
    return new Uint8Array(data as ArrayBuffer, 0, data.byteLength);
  }
  const { array, kind } = FACTS[dtype];
  const isBits = type === "Uint16Array" && kind === "float" && alignmentOf(dtype) === 2;
  const isBytes = type === "Uint8Array" || type === "Uint8ClampedArray" || type === "DataView";
  if (ArrayBuffer.isView(data) && (type === array || isBits || isBytes)) {
    return new Uint8Array(data.buffer, data.byteOffset, data.byteLength);
  }
  throw new TypeError(
    `${dtype} data must be ${array ? `a ${array} or ` : ""}raw bytes, not ${type ?? typeof data}. To cast, use to().`,
  );
}

function at<D extends Dtype>(dtype: D, shape: readonly number[], place: Place): Tensor<D> {
  return new Tensor(dtype, shape, place as unknown as ArrayBuffer);
}

function view<D extends Dtype>(of: Tensor<D>, shape: readonly number[], start: number, byteLength: number): Tensor<D> {
  const { memory, byteOffset } = placeOf(of);
  return at(of.dtype, shape, new Place(memory, byteOffset + start, byteLength));
}

function castInto(target: Uint8Array, input: Input, cast: { from: Dtype; to: Dtype } & CastOptions): void {
  const { from, to, saturate = false } = cast;
  try {
    readFrom(from === to ? input : converted(input, { from, casts: [{ to, saturate }] }), target, 0);
  } catch (error) {
    throw explain(`cast ${from} to ${to}`, error);
  }
}
