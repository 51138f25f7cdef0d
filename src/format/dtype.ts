import { UsageError } from "./errors.ts";

/** The layout of a float of at most eight bits. */
export interface Minifloat {
  readonly exponentBits: number;
  readonly mantissaBits: number;
  readonly bias: number;
  /** Which patterns are not numbers: as in IEEE 754, all ones, the negative zero, or none. */
  readonly specials: "ieee" | "ones" | "negative-zero" | "none";
}

/** What is known of one dtype. */
export interface DtypeFacts {
  readonly bits: number;
  readonly kind: "bool" | "signed" | "unsigned" | "float" | "complex";
  /** The typed array that shows its values, where JavaScript has one. */
  readonly array?: keyof TypedArrays;
  readonly minifloat?: Minifloat;
}

/** The typed arrays that tensors use, by name. */
export type TypedArrays = {
  Uint8Array: Uint8Array;
  Int8Array: Int8Array;
  Int16Array: Int16Array;
  Uint16Array: Uint16Array;
  Float16Array: Float16Array;
  Int32Array: Int32Array;
  Uint32Array: Uint32Array;
  Float32Array: Float32Array;
  Float64Array: Float64Array;
  BigInt64Array: BigInt64Array;
  BigUint64Array: BigUint64Array;
};

// The order is the reference's, and decides where a tensor goes in a file.
const TABLE = {
  BOOL: { bits: 8, kind: "bool", array: "Uint8Array" },
  F4: { bits: 4, kind: "float", minifloat: { exponentBits: 2, mantissaBits: 1, bias: 1, specials: "none" } },
  F6_E2M3: { bits: 6, kind: "float", minifloat: { exponentBits: 2, mantissaBits: 3, bias: 1, specials: "none" } },
  F6_E3M2: { bits: 6, kind: "float", minifloat: { exponentBits: 3, mantissaBits: 2, bias: 3, specials: "none" } },
  U8: { bits: 8, kind: "unsigned", array: "Uint8Array" },
  I8: { bits: 8, kind: "signed", array: "Int8Array" },
  F8_E5M2: { bits: 8, kind: "float", minifloat: { exponentBits: 5, mantissaBits: 2, bias: 15, specials: "ieee" } },
  F8_E4M3: { bits: 8, kind: "float", minifloat: { exponentBits: 4, mantissaBits: 3, bias: 7, specials: "ones" } },
  F8_E8M0: { bits: 8, kind: "float", minifloat: { exponentBits: 8, mantissaBits: 0, bias: 127, specials: "ones" } },
  F8_E4M3FNUZ: {
    bits: 8,
    kind: "float",
    minifloat: { exponentBits: 4, mantissaBits: 3, bias: 8, specials: "negative-zero" },
  },
  F8_E5M2FNUZ: {
    bits: 8,
    kind: "float",
    minifloat: { exponentBits: 5, mantissaBits: 2, bias: 16, specials: "negative-zero" },
  },
  I16: { bits: 16, kind: "signed", array: "Int16Array" },
  U16: { bits: 16, kind: "unsigned", array: "Uint16Array" },
  F16: { bits: 16, kind: "float", array: "Float16Array" },
  BF16: { bits: 16, kind: "float" },
  I32: { bits: 32, kind: "signed", array: "Int32Array" },
  U32: { bits: 32, kind: "unsigned", array: "Uint32Array" },
  F32: { bits: 32, kind: "float", array: "Float32Array" },
  C64: { bits: 64, kind: "complex", array: "Float32Array" },
  F64: { bits: 64, kind: "float", array: "Float64Array" },
  I64: { bits: 64, kind: "signed", array: "BigInt64Array" },
  U64: { bits: 64, kind: "unsigned", array: "BigUint64Array" },
} as const;

/** An element type, spelled as in the file. */
export type Dtype = keyof typeof TABLE;

/** The typed array that shows the values of `D`; `never` where JavaScript has none. */
export type DataOf<D extends Dtype> = D extends Dtype
  ? (typeof TABLE)[D] extends { array: infer Name extends keyof TypedArrays } ? TypedArrays[Name] : never
  : never;

/** Facts by dtype. */
export const FACTS: Readonly<Record<Dtype, DtypeFacts>> = TABLE;

/** All 22 dtypes, in the reference's ascending order. */
export const DTYPES: readonly Dtype[] = Object.freeze(Object.keys(TABLE) as Dtype[]);

/** Whether `value` names a dtype. */
export function isDtype(value: unknown): value is Dtype {
  return typeof value === "string" && Object.hasOwn(TABLE, value);
}

/** Throws unless the caller's `value` names a dtype. */
export function checkDtype(value: unknown): asserts value is Dtype {
  if (!isDtype(value)) throw new UsageError(`Unknown dtype ${String(value)}: use one of ${DTYPES.join(", ")}.`);
}

/** The multiple of bytes at which elements of `dtype` must start. */
export function alignmentOf(dtype: Dtype): number {
  return Math.ceil(FACTS[dtype].bits / 8);
}

/** Whether `dtype` is F64, F32, F16 or BF16: a float that weights are computed in. */
export function isWideFloat(dtype: Dtype): boolean {
  return FACTS[dtype].kind === "float" && FACTS[dtype].bits >= 16;
}
