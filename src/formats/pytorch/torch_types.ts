import type { Dtype } from "../../format/dtype.ts";

/** One of PyTorch's element types. */
export interface TorchType {
  readonly name: string;
  readonly elementBytes: number;
  /** Absent if safetensors has none for it. */
  readonly dtype: Dtype | undefined;
}

/** Each type's name, size, dtype here, and storage class if it has its own. */
const ROWS: readonly (readonly [string, number, Dtype?, string?])[] = [
  ["float64", 8, "F64", "Double"],
  ["float32", 4, "F32", "Float"],
  ["float16", 2, "F16", "Half"],
  ["bfloat16", 2, "BF16", "BFloat16"],
  ["int64", 8, "I64", "Long"],
  ["int32", 4, "I32", "Int"],
  ["int16", 2, "I16", "Short"],
  ["int8", 1, "I8", "Char"],
  ["uint8", 1, "U8", "Byte"],
  ["bool", 1, "BOOL", "Bool"],
  ["complex64", 8, "C64", "ComplexFloat"],
  ["complex128", 16, undefined, "ComplexDouble"],
  ["qint8", 1, undefined, "QInt8"],
  ["qint32", 4, undefined, "QInt32"],
  ["quint8", 1, undefined, "QUInt8"],
  ["quint4x2", 1, undefined, "QUInt4x2"],
  ["quint2x4", 1, undefined, "QUInt2x4"],
  ["uint16", 2, "U16"],
  ["uint32", 4, "U32"],
  ["uint64", 8, "U64"],
  ["float8_e4m3fn", 1, "F8_E4M3"],
  ["float8_e5m2", 1, "F8_E5M2"],
  ["float8_e4m3fnuz", 1, "F8_E4M3FNUZ"],
  ["float8_e5m2fnuz", 1, "F8_E5M2FNUZ"],
  ["float8_e8m0fnu", 1, "F8_E8M0"],
  ["float4_e2m1fn_x2", 1, "F4"],
];

/** The types by the globals that name them: dtypes and storage classes. */
export const TORCH_TYPES: ReadonlyMap<string, TorchType> = new Map(
  ROWS.flatMap(([name, elementBytes, dtype, storage]) => {
    const names = [
      `torch.${name}`,
      ...storage ? [`torch.${storage}Storage`, `torch.cuda.${storage}Storage`] : [],
      ...name === "uint8" ? ["torch.storage.UntypedStorage", "torch.UntypedStorage"] : [],
    ];
    return names.map((global) => [global, { name, elementBytes, dtype }] as const);
  }),
);
