// A tensor that `get` has handed out is memory that may hold edits. Where it holds none, its file gives the same bytes
// faster: without a page fault, and without adding to the memory of the process.
import { isUnedited } from "../../ffi/edits.ts";
import { needs } from "../tensor/evaluate.ts";
import { type Bytes, mapLeaves } from "../tensor/expression.ts";
import { type BackingFile, hasMappings, type Mapping, mappingOf } from "../tensor/mappings.ts";
import { type ByteSource, someLeaf, type Source } from "./source.ts";
import type { Piece } from "./task.ts";
import { TUNING } from "./tuning.ts";

/** `pieces` with files in place of their unedited mappings, as of now. It is the same array if there are none. */
export function fromFiles(pieces: readonly Piece[]): readonly Piece[] {
  if (!hasMappings()) return pieces;
  const unedited = new Set<Mapping>();
  for (const [mapping, bytes] of mappedSpansOf(pieces)) {
    if (bytes.length >= TUNING.asyncReadBytes && isUnedited(bytes)) unedited.add(mapping);
  }
  if (unedited.size === 0) return pieces;

  function moved(leaf: Bytes<Source>): Bytes<Source> {
    const { dtype, shape, byteLength, source, strided } = leaf;
    const mapping = largeMappingOf(source);
    if (!mapping || !unedited.has(mapping)) return leaf;
    const file = mapping.file as BackingFile & ByteSource;
    const byteOffset = leaf.byteOffset + (source as Uint8Array).byteOffset + mapping.shift;
    return { dtype, shape, byteLength, source: file, byteOffset, strided: strided && { ...strided, byteOffset } };
  }
  return pieces.map((piece) => ({ ...piece, expression: mapLeaves(piece.expression, moved) }));
}

/** For each mapping that `pieces` read, a view from the first byte that they need of it to the last. */
function mappedSpansOf(pieces: readonly Piece[]): Map<Mapping, Uint8Array> {
  const spans = new Map<Mapping, { buffer: ArrayBufferLike; start: number; end: number }>();
  function widen({ source }: Bytes<Source>, start: number, end: number): void {
    const mapping = largeMappingOf(source);
    if (!mapping) return;
    const { buffer, byteOffset } = source as Uint8Array;
    const span = spans.get(mapping) ?? { buffer, start: Infinity, end: 0 };
    span.start = Math.min(span.start, byteOffset + start);
    span.end = Math.max(span.end, byteOffset + end);
    spans.set(mapping, span);
  }
  for (const piece of pieces) {
    if (someLeaf(piece.expression, ({ source }) => largeMappingOf(source))) needs(piece.expression, piece, widen);
  }
  return new Map(
    Array.from(spans, ([mapping, { buffer, start, end }]) => [mapping, new Uint8Array(buffer, start, end - start)]),
  );
}

/** A small tensor is not worth a read of its own. */
function largeMappingOf(source: Source): Mapping | undefined {
  return source instanceof Uint8Array && source.length >= TUNING.sharedPieceBytes ? mappingOf(source) : undefined;
}
