// A tensor that `get` has handed out is memory that may hold edits. Where it holds none, its file gives the same bytes
// faster: without a page fault, and without adding to the memory of the process.
import { isUnedited } from "../../ffi/edits.ts";
import { needs } from "../tensor/evaluate.ts";
import { type Bytes, mapLeaves, type Range } from "../tensor/expression.ts";
import { type ByteSource, someLeaf, type Source } from "./source.ts";
import type { Piece } from "./task.ts";
import { TUNING } from "./tuning.ts";

/** The range of a buffer that maps a file. */
interface Origin extends Range {
  readonly file: ByteSource;
  /** What to add to an offset in the buffer for one in the file. */
  readonly shift: number;
}

let origins: WeakMap<ArrayBufferLike, Origin> | undefined;

/** Says that `bytes` are a private mapping of `file` from `byteOffset` on. */
export function noteMapping(bytes: Uint8Array, file: ByteSource, byteOffset: number): void {
  const start = bytes.byteOffset;
  origins ??= new WeakMap();
  origins.set(bytes.buffer, { start, end: start + bytes.length, file, shift: byteOffset - start });
}

/** `pieces` with files in place of their unedited mappings, as of now. It is the same array if there are none. */
export function fromFiles(pieces: readonly Piece[]): readonly Piece[] {
  if (!origins) return pieces;
  const spans = new Map<ArrayBufferLike, { start: number; end: number }>();
  const widen = ({ source }: Bytes<Source>, start: number, end: number): void => {
    if (!isMapped(source)) return;
    const span = spans.get(source.buffer) ?? spans.set(source.buffer, { start: Infinity, end: 0 }).get(source.buffer)!;
    span.start = Math.min(span.start, source.byteOffset + start);
    span.end = Math.max(span.end, source.byteOffset + end);
  };
  for (const piece of pieces) {
    if (someLeaf(piece.expression, ({ source }) => isMapped(source))) needs(piece.expression, piece, widen);
  }
  for (const [buffer, { start, end }] of spans) {
    if (end - start < TUNING.asyncReadBytes || !isUnedited(new Uint8Array(buffer, start, end - start))) {
      spans.delete(buffer);
    }
  }
  const moved = (leaf: Bytes<Source>): Bytes<Source> => {
    const { dtype, shape, byteLength, source, strided } = leaf;
    if (!isMapped(source) || !spans.has(source.buffer)) return leaf;
    const { file, shift } = origins!.get(source.buffer)!;
    const byteOffset = leaf.byteOffset + source.byteOffset + shift;
    return { dtype, shape, byteLength, source: file, byteOffset, strided: strided && { ...strided, byteOffset } };
  };
  return spans.size === 0
    ? pieces
    : pieces.map((piece) => ({ ...piece, expression: mapLeaves(piece.expression, moved) }));
}

/** A small tensor is not worth a read of its own, and asking a small array for its buffer is slow. */
function isMapped(source: Source): source is Uint8Array {
  if (!(source instanceof Uint8Array) || source.length < TUNING.sharedPieceBytes) return false;
  const origin = origins!.get(source.buffer);
  return origin !== undefined && source.byteOffset >= origin.start && source.byteOffset + source.length <= origin.end;
}
