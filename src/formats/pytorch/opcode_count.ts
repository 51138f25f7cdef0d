// Counts the opcodes of a pickle without building its values. Those take about a hundred times the memory of their
// opcodes, so a pickle that is over the limit must be refused before they are built.
import { Fault } from "../../format/errors.ts";
import { Cursor } from "../extent.ts";

/**
 * The opcodes that have an argument. It is `size` bytes, `size` lines, or a length field of `size` bytes and its data.
 */
const ARGUMENTS: readonly (readonly [opcodes: string, kind: "bytes" | "lines" | "counted", size: number])[] = [
  ["\x80Kqh\x82", "bytes", 1],
  ["M\x83", "bytes", 2],
  ["Jrj\x84", "bytes", 4],
  ["\x95G", "bytes", 8],
  ["ILFSVpgP", "lines", 1],
  ["ci", "lines", 2],
  ["\x8a\x8cUC", "counted", 1],
  ["\x8bXTB", "counted", 4],
  ["\x8d\x8e\x96", "counted", 8],
];
const BY_BYTE = Array.from(
  { length: 256 },
  (_, byte) => ARGUMENTS.find(([opcodes]) => opcodes.includes(String.fromCharCode(byte))),
);

/** The opcode that ends a pickle. */
export const STOP = 0x2e;

/**
 * Whether more than `most` opcodes lie between the cursor `from` and the end of its pickle. The cursor is not moved.
 */
export function hasMoreOpcodes(from: Cursor, most: number): boolean {
  if (from.extent.byteLength - from.position <= most) return false;
  try {
    return skipsMore(new Cursor(from.extent, from.position), most);
  } catch (error) {
    // The pickle is truncated. Leave that error to the real reader, which also records the globals that come before it.
    if (error instanceof Fault) return false;
    throw error;
  }
}

function skipsMore(cursor: Cursor, most: number): boolean {
  for (let count = 1;; count++) {
    const opcode = cursor.u8();
    if (opcode === STOP) return false;
    if (count > most) return true;
    const argument = BY_BYTE[opcode];
    if (!argument) continue;
    const [, kind, size] = argument;
    if (kind === "lines") {
      for (let line = 0; line < size; line++) cursor.line();
    } else {
      const length = kind === "bytes" ? size : readLength(cursor, size);
      cursor.position += length;
    }
  }
}

function readLength(cursor: Cursor, fieldBytes: number): number {
  if (fieldBytes === 1) return cursor.u8();
  return fieldBytes === 4 ? cursor.u32() : cursor.u64();
}
