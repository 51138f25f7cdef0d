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

type GgufValueType = readonly [name: string, read: (cursor: Cursor) => GgufScalar];

const ARRAY = 9;
const decoder = new TextDecoder("utf-8", { ignoreBOM: true });

function fieldOf(cursor: Cursor, byteLength: number): DataView {
  const bytes = cursor.bytes(byteLength);
  return new DataView(bytes.buffer, bytes.byteOffset, byteLength);
}

function exact(value: bigint): number | bigint {
  return Number.isSafeInteger(Number(value)) ? Number(value) : value;
}

/** The types of values, by their ID in a GGUF file. ID 9 is the array. */
const TYPES: readonly (GgufValueType | undefined)[] = [
  ["u8", (cursor) => cursor.u8()],
  ["i8", (cursor) => cursor.u8() << 24 >> 24],
  ["u16", (cursor) => cursor.u16()],
  ["i16", (cursor) => cursor.u16() << 16 >> 16],
  ["u32", (cursor) => cursor.u32()],
  ["i32", (cursor) => cursor.u32() | 0],
  ["f32", (cursor) => fieldOf(cursor, 4).getFloat32(0, true)],
  ["bool", (cursor) => cursor.u8() !== 0],
  ["string", readString],
  undefined,
  ["u64", (cursor) => exact(fieldOf(cursor, 8).getBigUint64(0, true))],
  ["i64", (cursor) => exact(fieldOf(cursor, 8).getBigInt64(0, true))],
  ["f64", (cursor) => fieldOf(cursor, 8).getFloat64(0, true)],
];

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
    if (!TYPES[id]) throw corrupt(`the value of ${quote(key)} has the unknown type ${id}`);
    const [type, read] = TYPES[id];
    const length = outer === ARRAY ? cursor.u64() : 1;
    if (length > cursor.extent.byteLength) throw corrupt(`the array ${quote(key)} is longer than the file`);
    items += length || 1;
    if (items > LIMITS.ggufValues) throw overLimit("values of GGUF metadata", LIMITS.ggufValues);
    values.set(key, { type, value: outer === ARRAY ? Array.from({ length }, () => read(cursor)) : read(cursor) });
  }
  return values;
}
