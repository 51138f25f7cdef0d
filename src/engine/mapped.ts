// A tensor that `get` has handed out is memory that may hold edits. Where it holds none, its file gives the same bytes
// faster: without a page fault, and without adding to the memory of the process.
import { isUnedited } from "../../ffi/edits.ts";
import { needs } from "../tensor/evaluate.ts";
import { type Bytes, mapLeaves } from "../tensor/expression.ts";
import { type BackingFile, hasMappings, mappingOf } from "../tensor/mappings.ts";
import { type ByteSource, someLeaf, type Source } from "./source.ts";
import type { Piece } from "./task.ts";
import { TUNING } from "./tuning.ts";

/** `pieces` with files in place of their unedited mappings, as of now. It is the same array if there are none. */
export function fromFiles(pieces: readonly Piece[]): readonly Piece[] {
  if (!hasMappings()) return pieces;
  const spans = new Map<ArrayBufferLike, { start: number; end: number }>();
  const widen = ({ source }: Bytes<Source>, start: number, end: number): void => {
    if (!isLargeMapped(source)) return;
    const span = spans.get(source.buffer) ?? { start: Infinity, end: 0 };
    spans.set(source.buffer, span);
    span.start = Math.min(span.start, source.byteOffset + start);
    span.end = Math.max(span.end, source.byteOffset + end);
  };
  for (const piece of pieces) {
    if (someLeaf(piece.expression, ({ source }) => isLargeMapped(source))) needs(piece.expression, piece, widen);
  }
  for (const [buffer, { start, end }] of spans) {
    if (end - start < TUNING.asyncReadBytes || !isUnedited(new Uint8Array(buffer, start, end - start))) {
      spans.delete(buffer);
    }
  }
  const moved = (leaf: Bytes<Source>): Bytes<Source> => {
    const { dtype, shape, byteLength, source, strided } = leaf;
    if (!isLargeMapped(source) || !spans.has(source.buffer)) return leaf;
    const { file, shift } = mappingOf(source)!;
    const byteOffset = leaf.byteOffset + source.byteOffset + shift;
    const stored = { dtype, shape, byteLength, source: file as BackingFile & ByteSource, byteOffset };
    return { ...stored, strided: strided && { ...strided, byteOffset } };
  };
  return spans.size === 0
    ? pieces
    : pieces.map((piece) => ({ ...piece, expression: mapLeaves(piece.expression, moved) }));
}

/** A small tensor is not worth a read of its own. */
function isLargeMapped(source: Source): source is Uint8Array {
  return source instanceof Uint8Array && source.length >= TUNING.sharedPieceBytes && mappingOf(source) !== undefined;
}
