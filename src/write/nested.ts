// Flattens tensors that are nested in records, maps and arrays into a list with dotted names.
import { tagOf } from "../format/dtype.ts";
import { aboutTensor, UsageError } from "../format/errors.ts";
import { isIterable, isRecord, mustBe } from "../format/options.ts";
import type { Description } from "../format/shape.ts";
import { quote } from "../format/text.ts";
import { fromOnnxRuntime, isOnnxRuntimeTensor, type OnnxRuntimeTensor } from "../formats/onnx/runtime.ts";
import { ModelSource } from "../model/model_source.ts";
import { dtypeOfArray } from "../tensor/arrays.ts";
import { Tensor } from "../tensor/tensor.ts";

/** The values of a tensor whose dtype and shape have been declared. */
export type TensorValues = Tensor | ArrayBufferView | OnnxRuntimeTensor;

/** A tensor that is loaded only when it is written, and released afterwards. */
export interface LazyTensor extends Description {
  /** Gives a tensor of the declared dtype and shape, or its data. */
  load(): TensorValues | Promise<TensorValues>;
}

/** The arguments of `new Tensor` as one object. */
export interface TensorData extends Description {
  /** The dtype's typed array, or raw bytes. */
  readonly data: ArrayBufferView | ArrayBufferLike;
}

/** A tensor in memory. A typed array is one with a single axis. */
export type TensorLike = Tensor | TensorData | ArrayBufferView | OnnxRuntimeTensor;

/** Values by name: a record, a `Map`, or any iterable of pairs. */
export type Named<T> = Readonly<Record<string, T>> | Iterable<readonly [string, T]>;

/**
 * Values in records, maps and arrays, whose keys join with dots to give their names. Only `bind` may leave one
 * undefined.
 */
export type Nested<T> =
  | { readonly [key: string]: T | Nested<T> | undefined }
  | ReadonlyMap<string, T | Nested<T>>
  | readonly (T | Nested<T> | undefined)[];

/** Like `Nested`, for an interface or a class, which an index signature does not match. */
export type Fields<Given, T> = Given extends T | Nested<T> | undefined | ((...args: never[]) => unknown) ? Given
  : Given extends object ? { readonly [Key in keyof Given]: Fields<Given[Key], T> }
  : never;

/** Tensors to write: a model or a selection, pairs of names and tensors, nested objects, or the result of `bind`. */
export type Savable<Given = never, T = TensorLike | LazyTensor> =
  | ModelSource
  | Nested<T>
  | (Given & Fields<Given, T>)
  | Iterable<readonly [string, T | Nested<T>]>
  | { readonly weights: T | Nested<T>; readonly dimensions: object };

/** For each key of a group, the segments that it adds to a tensor's name. `null` marks a key that holds no tensors. */
export type KeyPaths = ReadonlyMap<string, readonly string[] | null>;

/** The key paths of the groups that `bind` has made, so that their tensors are saved under their original names. */
export const keyPaths: WeakMap<object, KeyPaths> = new WeakMap();

const NOT_PAIRS = "a record, a Map or a list of [name, value] pairs";

/** The entries of `named`, as pairs. `what` names the argument in an error. */
export function pairsOf<T>(named: Named<T>, what = "The metadata"): (readonly [string, T])[] {
  if (isRecord(named)) return Object.entries(named as Record<string, T>);
  if (!isIterable(named) || ArrayBuffer.isView(named)) throw mustBe(what, NOT_PAIRS, named, "Write { name: value }.");
  const pairs = [...named];
  if (pairs.every((pair) => Array.isArray(pair))) return pairs;
  throw new UsageError(`${what} must be ${NOT_PAIRS}. Write { name: value }.`);
}

/**
 * Every tensor in `tensors`, with its full name. Nothing is copied, and a value that is no tensor or group is an error.
 */
export function flatten(tensors: Exclude<Savable, ModelSource>): [string, Tensor | LazyTensor][] {
  const found: [string, Tensor | LazyTensor][] = [];
  const enclosing = new Set<unknown>();

  function enter(group: object, pairs: Iterable<readonly [string, unknown]>, outer?: string): void {
    if (enclosing.has(group)) throw new UsageError(`The value of ${quote(outer ?? "")} holds itself.`);
    enclosing.add(group);
    const paths = keyPaths.get(group);
    for (const [key, value] of pairs) {
      if (typeof key !== "string") throw mustBe("A tensor's name", "a string", key);
      const steps = paths?.get(key);
      if (steps === null || (steps && value === undefined)) continue;
      visit(value, steps ? steps.reduce(joined, outer) : joined(outer, key));
    }
    enclosing.delete(group);
  }

  function visit(value: unknown, path: string | undefined): void {
    const name = path ?? "";
    const tensor = tensorOf(name, value);
    if (tensor) {
      found.push([name, tensor]);
      return;
    }
    const isGroup = isRecord(value) || value instanceof Map || (Array.isArray(value) && typeof value[0] !== "number");
    const pairs = isGroup ? membersOfGroup(value) : [];
    if (pairs.length > 0 || keyPaths.has(value as object)) return enter(value as object, pairs, path);
    const advice = value instanceof ModelSource
      ? "To save several models as one, use merge()."
      : "Give a Tensor, a typed array such as Float32Array.from(values), or { dtype, shape, data }.";
    throw mustBe(`The value of ${quote(name)}`, "a tensor or a group of them", value, advice);
  }

  if (isDescribed(tensors) || isOnnxRuntimeTensor(tensors)) {
    throw new UsageError("A tensor needs a name: write { name: tensor }.");
  }
  enter(
    tensors,
    keyPaths.has(tensors) ? Object.entries(tensors) : pairsOf<unknown>(tensors as Named<unknown>, "The tensors"),
  );
  return found;
}

function membersOfGroup(group: object): [string, unknown][] {
  return group instanceof Map ? [...group] : Object.entries(group);
}

function joined(outer: string | undefined, step: string): string | undefined {
  return outer === undefined ? step : `${outer}.${step}`;
}

function isDescribed(value: unknown): value is Partial<TensorData & LazyTensor> & Description {
  return typeof (value as Description | undefined)?.dtype === "string";
}

function tensorOf(name: string, value: unknown): Tensor | LazyTensor | undefined {
  if (value instanceof Tensor) return value;
  if (isOnnxRuntimeTensor(value)) return aboutTensor(name, () => fromOnnxRuntime(value));
  const dtype = dtypeOfArray(tagOf(value));
  if (dtype) return new Tensor(dtype, [(value as Uint8Array).length], value as Uint8Array);
  if (!isDescribed(value)) return undefined;
  if (typeof value.load === "function") return value as LazyTensor;
  return aboutTensor(name, () => new Tensor(value.dtype, value.shape, value.data!));
}

/** `values` as a `Tensor` if they are one of ONNX Runtime, and else as they are. */
export function ownValuesOf(values: TensorValues): Tensor | ArrayBufferView {
  return isOnnxRuntimeTensor(values) ? fromOnnxRuntime(values) : values;
}
