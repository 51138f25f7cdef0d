import { UsageError } from "./errors.ts";
import { mustBe } from "./options.ts";
import { escapeText } from "./text.ts";

/** The layout of a float of at most eight bits. */
export interface Minifloat {
  readonly exponentBits: number;
  readonly mantissaBits: number;
  readonly bias: number;
  /** Which patterns are not numbers: as in IEEE 754, all ones, the negative zero, or none. */
  readonly specials: "ieee" | "ones" | "negative-zero" | "none";
}

/** What is known of one dtype. */
export interface DtypeFacts<D extends Dtype = Dtype> {
  readonly bits: number;
  readonly kind: "bool" | "signed" | "unsigned" | "float" | "complex";
  /** The typed array that shows its values, where JavaScript has one. */
  readonly array?: DataOf<D>[typeof Symbol.toStringTag];
  readonly minifloat?: Minifloat;
}

/** The typed array that shows the values of each dtype; `never` where JavaScript has none. */
export type TypedArrays = {
  BOOL: Uint8Array<ArrayBuffer>;
  F4: never;
  F6_E2M3: never;
  F6_E3M2: never;
  U8: Uint8Array<ArrayBuffer>;
  I8: Int8Array<ArrayBuffer>;
  F8_E5M2: never;
  F8_E4M3: never;
  F8_E8M0: never;
  F8_E4M3FNUZ: never;
  F8_E5M2FNUZ: never;
  I16: Int16Array<ArrayBuffer>;
  U16: Uint16Array<ArrayBuffer>;
  F16: Float16Array<ArrayBuffer>;
  BF16: never;
  I32: Int32Array<ArrayBuffer>;
  U32: Uint32Array<ArrayBuffer>;
  F32: Float32Array<ArrayBuffer>;
  C64: Float32Array<ArrayBuffer>;
  F64: Float64Array<ArrayBuffer>;
  I64: BigInt64Array<ArrayBuffer>;
  U64: BigUint64Array<ArrayBuffer>;
};

/** Facts by dtype. The order is the reference's, and decides where a tensor goes in a file. */
export const FACTS: { readonly [D in Dtype]: DtypeFacts<D> } = {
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
};

/** An element type, spelled as in the file. */
export type Dtype = keyof TypedArrays;

/** The typed array that shows the values of `D`; `never` where JavaScript has none. */
export type DataOf<D extends Dtype> = TypedArrays[D];

/** All 22 dtypes, in the reference's ascending order. */
export const DTYPES: readonly Dtype[] = Object.freeze(Object.keys(FACTS) as Dtype[]);

/** Whether `value` names a dtype. */
export function isDtype(value: unknown): value is Dtype {
  return typeof value === "string" && Object.hasOwn(FACTS, value);
}

/** Throws unless the caller's `value` names a dtype. */
export function checkDtype(value: unknown): asserts value is Dtype {
  if (isDtype(value)) return;
  if (typeof value !== "string") throw mustBe("A dtype", 'a string such as "F32"', value);
  const meant = parseDtype(value);
  throw new UsageError(`Unknown dtype ${escapeText(value)}: use ${meant ?? `one of ${DTYPES.join(", ")}`}.`);
}

/** The name of the class of a typed array or a buffer, from any realm. */
export function tagOf(data: unknown): string | undefined {
  return (data as { [Symbol.toStringTag]?: string } | undefined)?.[Symbol.toStringTag];
}

/** The multiple of bytes at which elements of `dtype` must start. */
export function alignmentOf(dtype: Dtype): number {
  return Math.ceil(FACTS[dtype].bits / 8);
}

/** Whether `dtype` is F64, F32, F16 or BF16: a float that weights are computed in. */
export function isWideFloat(dtype: Dtype): boolean {
  return FACTS[dtype].kind === "float" && FACTS[dtype].bits >= 16;
}

/** The dtype that `text` spells, as a file does, as PyTorch does (`bfloat16`), or as a variant does (`fp16`). */
export function parseDtype(text: string): Dtype | undefined {
  const spellings = [
    [/^TORCH\./, ""],
    [/^HALF$/, "F16"],
    [/^FLOAT$/, "F32"],
    [/^DOUBLE$/, "F64"],
    [/FLOAT|FP/, "F"],
    [/^UINT/, "U"],
    [/^INT/, "I"],
    [/^COMPLEX/, "C"],
    [/FNU?$/, ""],
  ] as const;
  const name = spellings.reduce((name, [from, to]) => name.replace(from, to), text.toUpperCase());
  return isDtype(name) ? name : undefined;
}
