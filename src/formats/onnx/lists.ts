// Values that a tensor stores as a typed list, and not as raw bytes.
import { type Dtype, FACTS } from "../../format/dtype.ts";
import type { Fault } from "../../format/errors.ts";
import { quote } from "../../format/text.ts";
import { bytesOf, Cursor, type Extent, extentOf } from "../extent.ts";
import { corrupt } from "../faults.ts";
import { fieldsOf, WIRE, wrongKind } from "./protobuf.ts";
import { type ElementType, LIST_FIELDS } from "./types.ts";

/** Where the next value goes. */
interface BitWriter {
  readonly bytes: Uint8Array;
  /** The width that each entry of the list has in the result. */
  readonly entryBits: number;
  bitOffset: number;
}

/** The width that one entry of a typed list has as raw bytes. Two F4 values share an entry, and a complex one has two. */
export function entryBitsOf(dtype: Dtype): number {
  if (dtype === "F4") return 8;
  return dtype === "C64" ? 32 : FACTS[dtype].bits;
}

/** The raw bytes of the typed list in `message`, a whole `TensorProto`. Throws a `Fault`. */
export function decodeList(
  message: Extent,
  { name, dtype, list, byteLength }: { name: string; dtype: Dtype; list: ElementType["list"]; byteLength: number },
): Uint8Array {
  const input = bytesOf(message);
  const output = { bytes: new Uint8Array(byteLength), entryBits: entryBitsOf(dtype), bitOffset: 0 };
  const isFloat = list === "float" || list === "double";
  const loneType = { float: WIRE.fixed32, double: WIRE.fixed64 }[list as string] ?? WIRE.varint;
  for (const field of fieldsOf(new Cursor(extentOf(input)), { start: 0, end: input.length })) {
    if (field.number !== LIST_FIELDS[list]) continue;
    if (field.wireType !== WIRE.delimited && field.wireType !== loneType) throw wrongKind(field);
    const entries = input.subarray(field.start, field.end);
    if (!(isFloat ? addFloats(output, entries) : addVarints(output, entries))) throw wrongCount(name);
  }
  if (output.bitOffset !== 8 * byteLength) throw wrongCount(name);
  return output.bytes;
}

/** The fault for a tensor with too many values or too few. */
export function wrongCount(name: string): Fault {
  return corrupt(`the data of ${quote(name)} does not fit its shape`);
}

/** Returns whether `entries` are whole, and fit. */
function addFloats(output: BitWriter, entries: Uint8Array): boolean {
  const start = output.bitOffset / 8;
  if (start + entries.length > output.bytes.length || (8 * entries.length) % output.entryBits !== 0) return false;
  output.bytes.set(entries, start);
  output.bitOffset += 8 * entries.length;
  return true;
}

/** Takes the low bits of each entry, as ONNX's own reader does. Returns whether `entries` are whole, and fit. */
function addVarints(output: BitWriter, entries: Uint8Array): boolean {
  const { bytes, entryBits } = output;
  const view = new DataView(bytes.buffer);
  let { bitOffset } = output;
  let at = 0;
  while (at < entries.length) {
    // The value is gathered in two halves of 32 bits, since a BigInt for each entry would be far slower.
    let low = 0;
    let high = 0;
    let byte = 0x80;
    for (let shift = 0; byte >= 0x80; shift += 7) {
      if (at === entries.length || shift > 63) return false;
      byte = entries[at++];
      if (shift < 32) low |= (byte & 0x7f) << shift;
      if (shift === 28) high = (byte & 0x7f) >>> 4;
      if (shift > 28) high |= (byte & 0x7f) << (shift - 32);
    }
    if (bitOffset + entryBits > 8 * bytes.length) return false;
    const to = Math.floor(bitOffset / 8);
    if (entryBits === 8) bytes[to] = low;
    else if (entryBits === 16) view.setUint16(to, low, true);
    else if (entryBits === 6) putSixBits(bytes, bitOffset, low);
    else view.setInt32(to, low, true);
    if (entryBits === 64) view.setInt32(to + 4, high, true);
    bitOffset += entryBits;
  }
  output.bitOffset = bitOffset;
  return true;
}

function putSixBits(bytes: Uint8Array, bitOffset: number, value: number): void {
  const to = Math.floor(bitOffset / 8);
  const shifted = (value & 0x3f) << (bitOffset % 8);
  bytes[to] |= shifted;
  if (shifted > 0xff) bytes[to + 1] |= shifted >>> 8;
}
