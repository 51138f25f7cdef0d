// The typed keys and values at the start of a GGUF file.
import { quote } from "../../format/text.ts";
import type { Cursor } from "../extent.ts";
import { corrupt, LIMITS, overLimit, unsupported } from "../faults.ts";

/** One value of GGUF's metadata. An integer beyond 2^53 is a `bigint`. */
export interface GgufValue {
  /** `u8` to `i64`, `f32`, `f64`, `bool` or `string`. For an array, it is the type of the items. */
  readonly type: string;
  /** A single value, or an array of them. */
  readonly value: GgufScalar | readonly GgufScalar[];
}

/** A value of GGUF's metadata that is no array. */
export type GgufScalar = number | bigint | boolean | string;

/** How a number or a boolean is stored. */
interface FixedField {
  readonly byteLength: number;
  readonly get: (view: DataView) => GgufScalar;
  readonly set: (view: DataView, byteOffset: number, value: GgufScalar) => void;
}

/** A string has no fixed field. */
type GgufValueType = readonly [name: string, field?: FixedField];

/** The ID that announces an array, in place of a type's. */
export const ARRAY = 9;
const decoder = new TextDecoder("utf-8", { ignoreBOM: true });

function numberField(kind: `${"Uint" | "Int"}${8 | 16 | 32}` | `Float${32 | 64}`, byteLength: number): FixedField {
  const getter = `get${kind}` as const;
  const setter = `set${kind}` as const;
  return {
    byteLength,
    get: (view) => view[getter](0, true),
    set: (view, byteOffset, value) => view[setter](byteOffset, Number(value), true),
  };
}

function bigField(kind: "BigUint64" | "BigInt64"): FixedField {
  return {
    byteLength: 8,
    get: (view) => exact(view[`get${kind}`](0, true)),
    set: (view, byteOffset, value) => view[`set${kind}`](byteOffset, BigInt(value), true),
  };
}

function exact(value: bigint): number | bigint {
  return Number.isSafeInteger(Number(value)) ? Number(value) : value;
}

/** The types of values, by their ID in a GGUF file. */
export const VALUE_TYPES: readonly (GgufValueType | undefined)[] = [
  ["u8", numberField("Uint8", 1)],
  ["i8", numberField("Int8", 1)],
  ["u16", numberField("Uint16", 2)],
  ["i16", numberField("Int16", 2)],
  ["u32", numberField("Uint32", 4)],
  ["i32", numberField("Int32", 4)],
  ["f32", numberField("Float32", 4)],
  ["bool", { ...numberField("Uint8", 1), get: (view) => view.getUint8(0) !== 0 }],
  ["string"],
  undefined,
  ["u64", bigField("BigUint64")],
  ["i64", bigField("BigInt64")],
  ["f64", numberField("Float64", 8)],
];

function readField(cursor: Cursor, { byteLength, get }: FixedField): GgufScalar {
  const bytes = cursor.bytes(byteLength);
  return get(new DataView(bytes.buffer, bytes.byteOffset, byteLength));
}

/** Reads a UTF-8 string that is prefixed with its length. */
export function readString(cursor: Cursor): string {
  const length = cursor.u64();
  if (cursor.position + length > LIMITS.ggufHeaderBytes && cursor.position + length <= cursor.extent.byteLength) {
    throw overLimit("the size of a GGUF header", LIMITS.ggufHeaderBytes);
  }
  return decoder.decode(cursor.bytes(length));
}

/** Reads `count` keys with their values. Throws a `Fault`. */
export function readValues(cursor: Cursor, count: number): Map<string, GgufValue> {
  const values = new Map<string, GgufValue>();
  let items = 0;
  for (let i = 0; i < count; i++) {
    const key = readString(cursor);
    const outer = cursor.u32();
    const id = outer === ARRAY ? cursor.u32() : outer;
    if (values.has(key)) throw corrupt(`it has the key ${quote(key)} twice`);
    if (id === ARRAY) {
      throw unsupported(`the value of ${quote(key)} is an array of arrays, which llama.cpp refuses too`);
    }
    if (!VALUE_TYPES[id]) throw corrupt(`the value of ${quote(key)} has the unknown type ${id}`);
    const [type, field] = VALUE_TYPES[id];
    const read = () => field ? readField(cursor, field) : readString(cursor);
    const length = outer === ARRAY ? cursor.u64() : 1;
    if (length > cursor.extent.byteLength) throw corrupt(`the array ${quote(key)} is longer than the file`);
    items += length || 1;
    if (items > LIMITS.ggufValues) throw overLimit("values of GGUF metadata", LIMITS.ggufValues);
    values.set(key, { type, value: outer === ARRAY ? Array.from({ length }, read) : read() });
  }
  return values;
}
