// From tensors with their places in destinations to chunks: the units of work, of progress and of abort.
import { FACTS } from "../format/dtype.ts";
import { costOf } from "../tensor/evaluate.ts";
import { type Bytes, type Cast, castOf, forEachLeaf, isPlain } from "../tensor/expression.ts";
import { STAGE_BYTES } from "../tensor/workspace.ts";
import type { Resolved, Source } from "./source.ts";
import type { Piece } from "./task.ts";

/** A tensor and its place in a destination of the type `D`. */
export interface Placement<D = undefined> {
  readonly expression: Resolved;
  readonly byteOffset: number;
  readonly destination?: D;
}

/** A range of one destination, with all that goes into it. */
export interface Stretch<D = undefined> {
  readonly destination: D | undefined;
  readonly byteOffset: number;
  byteLength: number;
  readonly pieces: Piece[];
  /** Its computed pieces as they were before any were joined. Only they can tell which tensor a fault lies in. */
  readonly unjoined: Piece[];
}

/** Tensors, or parts of them, that follow each other in their sources. */
export interface Chunk<D = undefined> {
  /** One for each destination. */
  readonly stretches: Stretch<D>[];
  /** The bytes of its pieces, which leaves out padding. */
  dataBytes: number;
}

/** Bounds the bookkeeping of a chunk of very small tensors. */
const MAX_PIECES = 512;
/** Bounds what a chunk reads, and so how long it takes and how much must be staged for it. */
export const MAX_READ_BYTES = 2 ** 26;

/** How many bytes of `expression` to make at a time: `most`, or a power of two if that would read too much. */
export function stepOf(expression: Resolved, most: number): number {
  const fitting = MAX_READ_BYTES * expression.byteLength / costOf(expression);
  return fitting >= most ? most : Math.max(8, 2 ** Math.floor(Math.log2(fitting)));
}

/** `least`, or the larger size of chunk that some of `expressions` need to be read efficiently. */
export function chunkBytesOf(expressions: Iterable<Resolved>, least: number): number {
  const consider = (leaf: Bytes<Source>): void => {
    const hint = leaf.strided?.isBoxed
      ? STAGE_BYTES
      : leaf.source instanceof Uint8Array
      ? 0
      : leaf.source.chunkHint ?? 0;
    least = Math.max(least, Math.min(STAGE_BYTES, hint));
  };
  for (const expression of expressions) forEachLeaf(expression, consider);
  return least;
}

/**
 * Cuts each destination at every multiple of `chunkBytes`, which must be a multiple of 8. The placements of a
 * destination come in ascending order. Neighbours in both source and destination become one piece if they are copied or cast alike.
 */
export function* chunksOf<D>(
  placements: Iterable<Placement<D>>,
  chunkBytes: number,
  maxPieces = MAX_PIECES,
): Generator<Chunk<D>> {
  let chunk: Chunk<D> = { stretches: [], dataBytes: 0 };
  for (const { expression, byteOffset, destination } of placements) {
    const step = expression.byteLength > 0 ? stepOf(expression, chunkBytes) : 0;
    for (let start = 0, end; start < expression.byteLength; start = end) {
      const position = byteOffset + start, cell = position - position % step;
      let stretch = chunk.stretches.findLast((stretch) => stretch.destination === destination);
      const isFull = stretch ? stretch.byteOffset < cell : chunk.dataBytes >= chunkBytes;
      if (isFull || (stretch && (stretch.pieces.length >= maxPieces || stretch.unjoined.length >= 4 * maxPieces))) {
        yield chunk;
        [chunk, stretch] = [{ stretches: [], dataBytes: 0 }, undefined];
      }
      if (!stretch) {
        chunk.stretches.push(stretch = { destination, byteOffset: position, byteLength: 0, pieces: [], unjoined: [] });
      }
      end = Math.min(expression.byteLength, cell + step - byteOffset);
      addPiece(stretch, { expression, start, end, at: position - stretch.byteOffset });
      chunk.dataBytes += end - start;
    }
  }
  if (chunk.stretches.length > 0) yield chunk;
}

/** The plain leaf that a piece copies or casts whole bytes of, if it is that simple. */
function simpleLeafOf({ expression }: Piece): Bytes<Source> | undefined {
  const leaf = expression.kind === "cast" ? expression.inputs[0] : expression;
  return isPlain(leaf) && (leaf === expression || FACTS[leaf.dtype].bits >= 8) ? leaf : undefined;
}

/** One piece in place of two, if the second goes on where the first ends. */
function joined(first: Piece, second: Piece): Piece | undefined {
  const [before, after] = [first.expression, second.expression], from = simpleLeafOf(first), to = simpleLeafOf(second);
  if (
    !from || from.source !== to?.source || before.kind !== after.kind ||
    second.at !== first.at + first.end - first.start
  ) return undefined;
  const isAlike = before.kind !== "cast" ||
    (before.dtype === after.dtype && from.dtype === to.dtype && before.saturate === (after as Cast).saturate);
  if (
    !isAlike || first.end < before.byteLength || second.start > 0 || from.byteOffset + from.byteLength !== to.byteOffset
  ) return undefined;
  const dtype = before.kind === "cast" ? from.dtype : "U8", byteLength = from.byteLength + to.byteLength;
  const leaf = {
    dtype,
    shape: [byteLength * 8 / FACTS[dtype].bits],
    byteLength,
    source: from.source,
    byteOffset: from.byteOffset,
  };
  const expression = before.kind === "cast"
    ? castOf<Bytes<Source>>(leaf, before.dtype, { saturate: before.saturate })
    : leaf;
  return { expression, start: first.start, end: first.end + second.end, at: first.at };
}

function addPiece(stretch: Stretch<unknown>, piece: Piece): void {
  const { pieces, unjoined } = stretch, both = pieces.length > 0 && joined(pieces[pieces.length - 1], piece);
  pieces[pieces.length - (both ? 1 : 0)] = both || piece;
  if (piece.expression.kind) unjoined.push(piece);
  stretch.byteLength = piece.at + piece.end - piece.start;
}
