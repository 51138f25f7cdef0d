// From tensors with their places in destinations to chunks: the units of work, of progress and of abort.
import { costOf } from "../tensor/evaluate.ts";
import { type Bytes, forEachLeaf, isPlain, rawBytesAt } from "../tensor/expression.ts";
import { STAGE_BYTES } from "../tensor/workspace.ts";
import type { Resolved, Source } from "./source.ts";
import { type Piece, wholePiece } from "./task.ts";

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
}

/** Tensors, or parts of them, that follow each other in their sources. */
export interface Chunk<D = undefined> {
  /** One for each destination. */
  readonly stretches: Stretch<D>[];
  /** The bytes of its pieces, which leaves out padding. */
  dataBytes: number;
}

/** Bounds the bookkeeping of a chunk of very small tensors. */
const MAX_PIECES = 2048;
/** Bounds what a chunk reads, and so how long it takes and how much must be staged for it. */
export const MAX_READ_BYTES = 2 ** 26;

/** How many bytes of `expression` to make at a time: `most`, or a power of two if that would read too much. */
export function stepOf(expression: Resolved, most: number): number {
  const fitting = MAX_READ_BYTES * expression.byteLength / costOf(expression);
  return fitting >= most ? most : 2 ** Math.floor(Math.log2(fitting));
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
 * destination come in ascending order. Plain neighbours in both source and destination become one piece.
 */
export function* chunksOf<D>(placements: Iterable<Placement<D>>, chunkBytes: number): Generator<Chunk<D>> {
  let chunk: Chunk<D> = { stretches: [], dataBytes: 0 }, count = 0;
  for (const { expression, byteOffset, destination } of placements) {
    const step = expression.byteLength > 0 ? stepOf(expression, chunkBytes) : 0;
    for (let start = 0, end; start < expression.byteLength; start = end) {
      const position = byteOffset + start, cell = position - position % step;
      let stretch = chunk.stretches.findLast((stretch) => stretch.destination === destination);
      const isFull = stretch ? stretch.byteOffset < cell : chunk.dataBytes >= chunkBytes;
      if (isFull || count >= MAX_PIECES) {
        yield chunk;
        [chunk, count, stretch] = [{ stretches: [], dataBytes: 0 }, 0, undefined];
      }
      if (!stretch) chunk.stretches.push(stretch = { destination, byteOffset: position, byteLength: 0, pieces: [] });
      end = Math.min(expression.byteLength, cell + step - byteOffset);
      count += addPiece(stretch, { expression, start, end, at: position - stretch.byteOffset });
      chunk.dataBytes += end - start;
    }
  }
  if (chunk.stretches.length > 0) yield chunk;
}

/** Returns by how many pieces the stretch has grown. */
function addPiece(stretch: Stretch<unknown>, piece: Piece): number {
  const { pieces } = stretch, last = pieces.at(-1), [before, after] = [last?.expression, piece.expression];
  const continues = piece.at === stretch.byteLength && before && isPlain(before) && isPlain(after) &&
    before.source === after.source && before.byteOffset + last!.end === after.byteOffset + piece.start;
  stretch.byteLength = piece.at + piece.end - piece.start;
  if (continues) {
    const joined = rawBytesAt(before.source, before.byteOffset + last!.start, stretch.byteLength - last!.at);
    pieces[pieces.length - 1] = wholePiece(joined, last!.at);
  } else pieces.push(piece);
  return continues ? 0 : 1;
}
