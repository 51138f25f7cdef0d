// ONNX's types of elements.
import type { Dtype } from "../../format/dtype.ts";

/** The fields of a `TensorProto` that hold values as a typed list, by their numbers. */
export const LIST_FIELDS = { float: 4, int32: 5, string: 6, int64: 7, double: 10, uint64: 11 } as const;

/** One member of `TensorProto.DataType`. */
export interface ElementType {
  /** As ONNX Runtime's JavaScript spells it, where it has the type. */
  readonly name: string;
  /** Absent if safetensors has none for it. */
  readonly dtype?: Dtype;
  /** The list that holds such values if they are not raw bytes. */
  readonly list: keyof typeof LIST_FIELDS;
  /** For integers that share a byte: the width of one. */
  readonly packedBits?: number;
}

/** By their numbers. */
export const ELEMENT_TYPES: ReadonlyMap<number, ElementType> = new Map<number, ElementType>([
  [1, { name: "float32", dtype: "F32", list: "float" }],
  [2, { name: "uint8", dtype: "U8", list: "int32" }],
  [3, { name: "int8", dtype: "I8", list: "int32" }],
  [4, { name: "uint16", dtype: "U16", list: "int32" }],
  [5, { name: "int16", dtype: "I16", list: "int32" }],
  [6, { name: "int32", dtype: "I32", list: "int32" }],
  [7, { name: "int64", dtype: "I64", list: "int64" }],
  [8, { name: "string", list: "string" }],
  [9, { name: "bool", dtype: "BOOL", list: "int32" }],
  [10, { name: "float16", dtype: "F16", list: "int32" }],
  [11, { name: "float64", dtype: "F64", list: "double" }],
  [12, { name: "uint32", dtype: "U32", list: "uint64" }],
  [13, { name: "uint64", dtype: "U64", list: "uint64" }],
  [14, { name: "complex64", dtype: "C64", list: "float" }],
  [15, { name: "complex128", list: "double" }],
  [16, { name: "bfloat16", dtype: "BF16", list: "int32" }],
  [17, { name: "float8e4m3fn", dtype: "F8_E4M3", list: "int32" }],
  [18, { name: "float8e4m3fnuz", dtype: "F8_E4M3FNUZ", list: "int32" }],
  [19, { name: "float8e5m2", dtype: "F8_E5M2", list: "int32" }],
  [20, { name: "float8e5m2fnuz", dtype: "F8_E5M2FNUZ", list: "int32" }],
  [21, { name: "uint4", list: "int32", packedBits: 4 }],
  [22, { name: "int4", list: "int32", packedBits: 4 }],
  [23, { name: "float4e2m1", dtype: "F4", list: "int32" }],
  [24, { name: "float8e8m0", dtype: "F8_E8M0", list: "int32" }],
  [25, { name: "uint2", list: "int32", packedBits: 2 }],
  [26, { name: "int2", list: "int32", packedBits: 2 }],
  [27, { name: "float6e2m3", dtype: "F6_E2M3", list: "int32" }],
  [28, { name: "float6e3m2", dtype: "F6_E3M2", list: "int32" }],
]);
