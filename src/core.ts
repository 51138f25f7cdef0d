/**
 * The format on bytes in memory, for any JavaScript runtime, browsers included.
 *
 * ```ts
 * import assert from "node:assert/strict";
 * import { deserialize, serialize, Tensor } from "@tensorfile/tensorfile/core";
 *
 * const bytes = serialize({ bias: new Tensor("F32", [2], new Float32Array([1, 2])) });
 * assert.deepEqual([...deserialize(bytes).get("bias", "F32").data], [1, 2]);
 * ```
 *
 * @module
 */
export { type DataOf, type Dtype, DTYPES, isDtype, type TypedArrays } from "./format/dtype.ts";
export { type ErrorCode, TensorfileError } from "./format/errors.ts";
export type { Metadata } from "./format/header_scanner.ts";
export { deserializeRaw, type RawFile, type RawTensor } from "./format/raw.ts";
export type { Description } from "./format/shape.ts";
export type { OnnxRuntimeTensor } from "./formats/onnx/runtime.ts";
export type { JobOptions, Progress } from "./engine/job_options.ts";
export { deserialize } from "./model/in_memory.ts";
export { serialize } from "./write/serialize.ts";
export { type SerializeOptions } from "./write/serialize.ts";
export type { Model } from "./model/model.ts";
export type { ModelSource, ReadOptions, TensorsByName } from "./model/model_source.ts";
export type {
  Fields,
  LazyTensor,
  Named,
  Nested,
  Savable,
  TensorData,
  TensorLike,
  TensorValues,
} from "./write/nested.ts";
export type { TensorInfo } from "./listing/part.ts";
export { bind, type Bindable, bindCopies, checkSchema, defineSchema } from "./schema/bind.ts";
export type * from "./schema/types.ts";
export type { PerTensor, SelectOptions, Split } from "./model/select_options.ts";
export type { DtypeOfArray, TakenAs } from "./tensor/arrays.ts";
export type { SliceSpec } from "./tensor/region.ts";
export type { Rows } from "./tensor/rows.ts";
export type { Statistics } from "./tensor/statistics.ts";
export { type CastOptions, type TakeOptions, Tensor, type TensorConstructor, type TensorOf } from "./tensor/tensor.ts";
