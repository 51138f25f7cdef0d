// From tensors with their places in destinations to chunks: the units of work, of progress and of abort.
import { FACTS } from "../format/dtype.ts";
import { costOf } from "../tensor/evaluate.ts";
import { type Bytes, bytesAt, type Cast, castOf, isPlain } from "../tensor/expression.ts";
import { narrowed } from "../tensor/narrowing.ts";
import type { Resolved, Source } from "./source.ts";
import type { Piece } from "./task.ts";

/** A tensor and its place in a destination of the type `D`. */
export interface Placement<D = undefined> {
  readonly expression: Resolved;
  readonly byteOffset: number;
  readonly destination?: D;
}

/** A range of one destination, with all that goes into it. */
export interface Segment<D = undefined> {
  readonly destination: D | undefined;
  readonly byteOffset: number;
  readonly byteLength: number;
  readonly pieces: Piece[];
  /** Its computed pieces before neighbours were joined. A joined piece has no tensor name, so errors are found with these. */
  readonly unjoined: Piece[];
}

/** Tensors, or parts of them, that follow each other in their sources. */
export interface Chunk<D = undefined> {
  /** One for each destination. */
  readonly segments: Segment<D>[];
  /** The bytes of its pieces, which leaves out padding. */
  readonly dataBytes: number;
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

/**
 * Cuts each destination at every multiple of `chunkBytes`, which must be a multiple of 8. The placements of a
 * destination come in ascending order. Neighbours in both source and destination become one piece if they are copied or cast alike.
 */
export function* chunksOf<D>(
  placements: Iterable<Placement<D>>,
  chunkBytes: number,
  maxPieces = MAX_PIECES,
): Generator<Chunk<D>> {
  const open = new Map<D | undefined, OpenSegment<D>>();
  let dataBytes = 0;
  const close = (): Chunk<D> => {
    const chunk = { segments: Array.from(open.values(), closed), dataBytes };
    open.clear();
    dataBytes = 0;
    return chunk;
  };
  for (const { expression, byteOffset, destination } of placements) {
    const step = expression.byteLength > 0 ? stepOf(expression, chunkBytes) : 0;
    const leaf = simpleLeafOf(expression);
    for (let start = 0; start < expression.byteLength;) {
      const position = byteOffset + start;
      const cell = position - position % step;
      let segment = open.get(destination);
      const isFull = segment
        ? segment.byteOffset < cell || segment.pieces.length >= maxPieces || segment.unjoined.length >= 4 * maxPieces
        : dataBytes >= chunkBytes;
      if (isFull) yield close();
      if (isFull || !segment) {
        segment = { destination, byteOffset: position, pieces: [], unjoined: [], last: undefined, leaf: undefined };
        open.set(destination, segment);
      }
      const end = Math.min(expression.byteLength, cell + step - byteOffset);
      const needed = leaf ? expression : narrowed(expression, { start, end });
      addPiece(segment, { expression: needed, start, end, at: position - segment.byteOffset }, leaf);
      dataBytes += end - start;
      start = end;
    }
  }
  if (open.size > 0) yield close();
}

/** A segment that is still growing. Its final piece starts a run of neighbours, which ends at `last` and will be joined. */
interface OpenSegment<D> extends Omit<Segment<D>, "byteLength"> {
  last: Piece | undefined;
  /** The simple leaf of `last`. */
  leaf: Bytes<Source> | undefined;
}

/** A piece joins the run if it goes on where that ends, in both source and destination, and is copied or cast alike. */
function addPiece(segment: OpenSegment<unknown>, piece: Piece, to: Bytes<Source> | undefined): void {
  const { pieces, last, leaf: from } = segment;
  const before = last?.expression;
  const after = piece.expression;
  const continues = last && from && from.source === to?.source && from.byteOffset + from.byteLength === to.byteOffset &&
    last.end === before!.byteLength && piece.start === 0 && piece.at === last.at + last.end - last.start &&
    before!.kind === after.kind &&
    (after.kind !== "cast" ||
      (before!.dtype === after.dtype && from.dtype === to.dtype && (before as Cast).saturate === after.saturate));
  if (!continues) {
    if (last && last !== pieces[pieces.length - 1]) pieces.push(joined(pieces.pop()!, last));
    pieces.push(piece);
  }
  segment.last = piece;
  segment.leaf = to;
  if (after.kind) segment.unjoined.push(piece);
}

function closed<D>({ destination, byteOffset, pieces, unjoined, last }: OpenSegment<D>): Segment<D> {
  if (last !== pieces.at(-1)) pieces.push(joined(pieces.pop()!, last!));
  return { destination, byteOffset, byteLength: last!.at + last!.end - last!.start, pieces, unjoined };
}

/** The plain leaf that an expression copies or casts whole bytes of, if it is that simple. */
function simpleLeafOf(expression: Resolved): Bytes<Source> | undefined {
  const leaf = expression.kind === "cast" ? expression.inputs[0] : expression;
  return isPlain(leaf) && (leaf === expression || FACTS[leaf.dtype].bits >= 8) ? leaf : undefined;
}

/** One piece in place of a run of them, each of which continues the one before. */
function joined(first: Piece, last: Piece): Piece {
  const { expression: before, start, at } = first;
  const from = simpleLeafOf(before)!;
  const to = simpleLeafOf(last.expression)!;
  const dtype = before.kind === "cast" ? from.dtype : "U8";
  const byteLength = to.byteOffset + to.byteLength - from.byteOffset;
  const leaf = bytesAt(from.source, from.byteOffset, {
    dtype,
    shape: [byteLength * 8 / FACTS[dtype].bits],
    byteLength,
  });
  const expression = before.kind === "cast" ? castOf(leaf, before.dtype, { saturate: before.saturate }) : leaf;
  return { expression, start, end: start + last.at + last.end - at, at };
}
