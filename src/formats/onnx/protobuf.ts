// The wire format of Protocol Buffers, read through a cursor so that large fields are passed over unread.
import type { Fault } from "../../format/errors.ts";
import type { Range } from "../../tensor/expression.ts";
import type { Cursor } from "../extent.ts";
import { corrupt, overLimit } from "../faults.ts";

/** How a field is encoded. */
export const WIRE = { varint: 0, fixed64: 1, delimited: 2, fixed32: 5 } as const;

const MAX_VARINT_BYTES = 10;
const MAX_TEXT_BYTES = 2 ** 24;
const UTF8 = new TextDecoder("utf-8", { fatal: true, ignoreBOM: true });

/** One field of a message. Its range is that of its value, without the tag and the length. */
export interface Field extends Range {
  readonly number: number;
  readonly wireType: number;
}

/** The fields of the message in `range`, in their order. A caller may move the cursor between them. Throws a `Fault`. */
export function* fieldsOf(cursor: Cursor, range: Range): Generator<Field> {
  let position = range.start;
  while (position < range.end) {
    cursor.position = position;
    const tag = readVarint(cursor);
    const number = Math.floor(tag / 8);
    const wireType = tag % 8;
    if (number === 0) throw corrupt(`byte ${position} does not start a field of a message`);
    const { start, end } = valueAt(cursor, wireType);
    if (end > range.end) {
      throw corrupt(`it is cut off: the field at byte ${position} needs ${end - range.end} more bytes`);
    }
    yield { number, wireType, start, end };
    position = end;
  }
}

function valueAt(cursor: Cursor, wireType: number): Range {
  const start = cursor.position;
  if (wireType === WIRE.fixed32) return { start, end: start + 4 };
  if (wireType === WIRE.fixed64) return { start, end: start + 8 };
  if (wireType !== WIRE.varint && wireType !== WIRE.delimited) {
    throw corrupt(`the field before byte ${start} is of no known kind`);
  }
  const value = readVarint(cursor);
  const after = cursor.position;
  return wireType === WIRE.varint ? { start, end: after } : { start: after, end: after + value };
}

/** Rounded past 2^53, so a negative number is one of about 2^64. */
function readVarint(cursor: Cursor): number {
  let value = 0;
  let scale = 1;
  for (let i = 0; i < MAX_VARINT_BYTES; i++) {
    const byte = cursor.u8();
    value += (byte & 0x7f) * scale;
    if (byte < 0x80) return value;
    scale *= 0x80;
  }
  throw corrupt(`the number before byte ${cursor.position} has more than ${MAX_VARINT_BYTES} bytes`);
}

/** `field`, which must be a message, a text or bytes. */
export function delimited(field: Field): Field {
  if (field.wireType === WIRE.delimited) return field;
  throw wrongKind(field);
}

/** The fault for a field that is not encoded as its type requires. */
export function wrongKind({ number, start }: Field): Fault {
  return corrupt(`the field ${number} at byte ${start} is not of the kind that ONNX defines`);
}

/** The value of a field that holds a whole number. */
export function numberOf(cursor: Cursor, field: Field): number {
  if (field.wireType !== WIRE.varint) throw wrongKind(field);
  cursor.position = field.start;
  return readVarint(cursor);
}

/** The values of a repeated field of whole numbers, which holds one or packs several. */
export function* repeatedNumbersOf(cursor: Cursor, field: Field): Generator<number> {
  if (field.wireType === WIRE.varint) return yield numberOf(cursor, field);
  cursor.position = delimited(field).start;
  while (cursor.position < field.end) yield readVarint(cursor);
  if (cursor.position > field.end) throw wrongKind(field);
}

/** The value of a field that holds a text. */
export function stringOf(cursor: Cursor, field: Field): string {
  const { start, end } = delimited(field);
  if (end - start > MAX_TEXT_BYTES) throw overLimit("the bytes of one text", MAX_TEXT_BYTES);
  cursor.position = start;
  const bytes = cursor.bytes(end - start);
  try {
    return UTF8.decode(bytes);
  } catch {
    throw corrupt(`the text at byte ${start} is not UTF-8`);
  }
}

/** The key and the value of a `StringStringEntryProto`. */
export function entryOf(cursor: Cursor, field: Field): [key: string, value: string] {
  const entry: [string, string] = ["", ""];
  for (const inner of fieldsOf(cursor, delimited(field))) {
    if (inner.number <= entry.length) entry[inner.number - 1] = stringOf(cursor, inner);
  }
  return entry;
}
