// The tensors of ONNX Runtime, which Transformers.js uses too.
import { FACTS } from "../../format/dtype.ts";
import { UsageError } from "../../format/errors.ts";
import { quote } from "../../format/text.ts";
import { Tensor } from "../../tensor/tensor.ts";
import { ELEMENT_TYPES } from "./types.ts";

/** A tensor of ONNX Runtime. */
export interface OnnxRuntimeTensor {
  /** Such as `float32`. */
  readonly type: string;
  /** Its shape. */
  readonly dims: readonly number[];
  /** Its values, unless they are on a GPU. */
  readonly data: unknown;
}

/** Whether `value` is one. */
export function isOnnxRuntimeTensor(value: unknown): value is OnnxRuntimeTensor {
  const { type, dims } = Object(value) as Partial<OnnxRuntimeTensor>;
  return typeof type === "string" && Array.isArray(dims);
}

/** The same values as a `Tensor`, with no copy. */
export function fromOnnxRuntime(tensor: OnnxRuntimeTensor): Tensor {
  const dtype = ELEMENT_TYPES.values().find(({ name }) => name === tensor.type)?.dtype;
  if (!dtype) throw new UsageError(`safetensors has no dtype for ONNX Runtime's ${quote(tensor.type)}.`);
  // For values on a GPU, this throws ONNX Runtime's own advice to call getData().
  const data = tensor.data as ArrayBufferView;
  // Where there is no Float16Array, and for floats that have no array, the values come as their bits.
  const isBits = data instanceof Uint16Array && FACTS[dtype].kind === "float" && FACTS[dtype].bits === 16;
  return new Tensor(dtype, tensor.dims, isBits ? new Uint8Array(data.buffer, data.byteOffset, data.byteLength) : data);
}
