// From tensors with their places in destinations to chunks: the units of work, of progress and of abort.
import { FACTS } from "../format/dtype.ts";
import { costOf } from "../tensor/evaluate.ts";
import { type Bytes, bytesAt, type Cast, castOf, forEachLeaf, isPlain } from "../tensor/expression.ts";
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
  readonly byteLength: number;
  readonly pieces: Piece[];
  /** Its computed pieces as they were before any were joined. Only they can tell which tensor a fault lies in. */
  readonly unjoined: Piece[];
}

/** Tensors, or parts of them, that follow each other in their sources. */
export interface Chunk<D = undefined> {
  /** One for each destination. */
  readonly stretches: Stretch<D>[];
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
  let stretches: OpenStretch<D>[] = [], dataBytes = 0;
  for (const { expression, byteOffset, destination } of placements) {
    const step = expression.byteLength > 0 ? stepOf(expression, chunkBytes) : 0;
    for (let start = 0, end; start < expression.byteLength; start = end) {
      const position = byteOffset + start, cell = position - position % step;
      let stretch = stretches.findLast((stretch) => stretch.destination === destination);
      const isFull = stretch ? stretch.byteOffset < cell : dataBytes >= chunkBytes;
      if (isFull || (stretch && (stretch.pieces.length >= maxPieces || stretch.unjoined.length >= 4 * maxPieces))) {
        yield { stretches: stretches.map(closed), dataBytes };
        [stretches, dataBytes, stretch] = [[], 0, undefined];
      }
      if (!stretch) {
        stretches.push(stretch = { destination, byteOffset: position, pieces: [], unjoined: [], last: undefined });
      }
      end = Math.min(expression.byteLength, cell + step - byteOffset);
      addPiece(stretch, { expression, start, end, at: position - stretch.byteOffset });
      dataBytes += end - start;
    }
  }
  if (stretches.length > 0) yield { stretches: stretches.map(closed), dataBytes };
}

/** A stretch that is still growing. The last of its `pieces` is the first of a run that goes on to `last`. */
interface OpenStretch<D> extends Omit<Stretch<D>, "byteLength"> {
  last: Piece | undefined;
}

function addPiece(stretch: OpenStretch<unknown>, piece: Piece): void {
  if (!stretch.last || !continues(stretch.last, piece)) {
    endRun(stretch);
    stretch.pieces.push(piece);
  }
  stretch.last = piece;
  if (piece.expression.kind) stretch.unjoined.push(piece);
}

function endRun({ pieces, last }: OpenStretch<unknown>): void {
  if (last && last !== pieces.at(-1)) pieces.push(joined(pieces.pop()!, last));
}

function closed<D>(stretch: OpenStretch<D>): Stretch<D> {
  const { destination, byteOffset, pieces, unjoined } = stretch, { at, start, end } = stretch.last!;
  endRun(stretch);
  return { destination, byteOffset, byteLength: at + end - start, pieces, unjoined };
}

/** The plain leaf that a piece copies or casts whole bytes of, if it is that simple. */
function simpleLeafOf({ expression }: Piece): Bytes<Source> | undefined {
  const leaf = expression.kind === "cast" ? expression.inputs[0] : expression;
  return isPlain(leaf) && (leaf === expression || FACTS[leaf.dtype].bits >= 8) ? leaf : undefined;
}

/** Whether `second` goes on where `first` ends, in both source and destination, and is copied or cast alike. */
function continues(first: Piece, second: Piece): boolean {
  const before = first.expression, after = second.expression, from = simpleLeafOf(first), to = simpleLeafOf(second);
  return from !== undefined && from.source === to?.source && from.byteOffset + from.byteLength === to.byteOffset &&
    first.end === before.byteLength && second.start === 0 && second.at === first.at + first.end - first.start &&
    before.kind === after.kind &&
    (before.kind !== "cast" ||
      (before.dtype === after.dtype && from.dtype === to.dtype && before.saturate === (after as Cast).saturate));
}

/** One piece in place of a run of them, each of which continues the one before. */
function joined(first: Piece, last: Piece): Piece {
  const { expression: before, start, at } = first, from = simpleLeafOf(first)!, to = simpleLeafOf(last)!;
  const dtype = before.kind === "cast" ? from.dtype : "U8",
    byteLength = to.byteOffset + to.byteLength - from.byteOffset;
  const leaf = bytesAt(from.source, from.byteOffset, {
    dtype,
    shape: [byteLength * 8 / FACTS[dtype].bits],
    byteLength,
  });
  const expression = before.kind === "cast" ? castOf(leaf, before.dtype, { saturate: before.saturate }) : leaf;
  return { expression, start, end: start + last.at + last.end - at, at };
}
