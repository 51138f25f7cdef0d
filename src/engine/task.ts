// The synchronous work on a part of a job. The same code runs on the calling thread and on the pool's.
import type { Hash } from "node:crypto";
import { countGarbage } from "../../ffi/garbage.ts";
import { fillLoan, type Loan } from "../../ffi/loan.ts";
import { HUGE_PAGE_BYTES } from "../../ffi/runtime.ts";
import { compute } from "../tensor/allocator.ts";
import { compare, type Distance, type Tolerance } from "../tensor/compare.ts";
import { costOf, evaluate, evaluateInto, needs } from "../tensor/evaluate.ts";
import { type Bytes, isPlain, type Range } from "../tensor/expression.ts";
import type { Input } from "../tensor/read.ts";
import { measure, type Moments, type Values } from "../tensor/statistics.ts";
import { workspace } from "../tensor/workspace.ts";
import { digestChunks, feed, sha256 } from "./digests.ts";
import { mappedReader, planStaging, readRanges } from "./ranges.ts";
import type { Resolved, Source } from "./source.ts";

/** A range of an expression's bytes. */
export interface Piece<S = Source> extends Range {
  readonly expression: Resolved<S>;
  /** Where it goes in the target, if there is one. */
  readonly at: number;
}

/** What a task is given beside its pieces, and what it gives, by its kind. */
interface TaskKinds {
  /** Puts the pieces in their places in a target, and zeroes the gaps. */
  fill: { given: object; gives: undefined };
  measure: { given: object; gives: Moments[] };
  /** Compares each piece of the first half with its partner in the second. */
  compare: { given: { tolerance: Tolerance }; gives: Distance[] };
  /** Hashes each chunk of one piece. */
  digest: { given: { chunkBytes: number }; gives: Uint8Array };
  /** Adds one piece to a running hash, which lives on one thread. The last gives the digest. */
  stream: { given: { id: number; isEnd: boolean }; gives: Uint8Array | undefined };
}

/** The kinds of task. */
export type TaskKind = keyof TaskKinds;
/** Work that is plain data but for its sources, which become handles on the way to another thread. */
export type Task<S = Source, K extends TaskKind = TaskKind> = {
  [Each in K]: { readonly kind: Each; readonly pieces: readonly Piece<S>[] } & TaskKinds[Each]["given"];
}[K];
/** The result of a task. */
export type Outcome<K extends TaskKind = TaskKind> = TaskKinds[K]["gives"];

/** How much of a result is computed in the heap before its pages are moved to their place. */
export const STAGE_BYTES = 2 ** 24;
/** Neighbouring pieces that each read at most this much are read together, so many at a time. */
const SMALL_BYTES = 2 ** 14;
const BATCH_PIECES = 128;
/** For fewer than this, planning the reads takes longer than making them. */
const MIN_BATCHED = 64;

/** About what setting up the evaluation of one piece allocates. */
const PIECE_GARBAGE_BYTES = 2048;

/** The memory that batches are read into. A comparison needs two. */
const batchBuffers = [new Uint8Array(), new Uint8Array()];
const streams = new Map<number, Hash>();

/** All of `expression`, for the place `at`. */
export function wholePiece<S>(expression: Resolved<S>, at = 0): Piece<S> {
  return { expression, start: 0, end: expression.byteLength, at };
}

/** The ranges that `pieces` need of each source that passes `test`. */
export function needsOf<S>(pieces: readonly Piece<S>[], test: (source: S) => unknown): Map<S, Range[]> {
  const bySource = new Map<S, Range[]>();
  const visit = ({ source }: Bytes<S>, start: number, end: number): void => {
    if (test(source)) (bySource.get(source) ?? bySource.set(source, []).get(source)!).push({ start, end });
  };
  for (const piece of pieces) needs(piece.expression, piece, visit);
  return bySource;
}

/** Does `task` on this thread. Throws a `Fault`. */
export function runTask<S>(task: Task<S>, inputOf: (source: S) => Input, target?: Uint8Array | Loan): Outcome {
  const { pieces } = task;
  const [first] = pieces;
  countGarbage(pieces.length * PIECE_GARBAGE_BYTES);
  switch (task.kind) {
    case "fill":
      if (target instanceof Uint8Array) return void fill(pieces, inputOf, target);
      return void fillThroughStage(pieces, inputOf, target!);
    case "measure":
      return Array.from(valuesOf(pieces, inputOf), measure);
    case "compare": {
      const rights = valuesOf(pieces.slice(pieces.length / 2), inputOf, 1);
      const lefts = valuesOf(pieces.slice(0, pieces.length / 2), inputOf);
      return Array.from(lefts, (left) => compare(left, rights.next().value!, task.tolerance));
    }
    case "digest":
      return digestChunks(bytesOf(first, inputOf), { ...first, chunkBytes: task.chunkBytes });
    case "stream": {
      const hash = feed(streams.get(task.id) ?? sha256(), bytesOf(first, inputOf), first);
      if (!task.isEnd) return void streams.set(task.id, hash);
      streams.delete(task.id);
      return new Uint8Array(hash.digest());
    }
  }
}

/** Drops a running hash of this thread. */
export function forgetStream(id: number): void {
  streams.delete(id);
}

/** Kernels write only to the heap. The stage is a block of it whose pages can be moved to the result, which spares a copy. */
function fillThroughStage<S>(pieces: readonly Piece<S>[], inputOf: (source: S) => Input, loan: Loan): void {
  compute((allocator) => {
    // The extra lets it be aligned to a huge page.
    const byteLength = STAGE_BYTES + HUGE_PAGE_BYTES;
    const { address } = allocator.keep(byteLength);
    const stage = workspace().heap.subarray(address, address + byteLength);
    return () => fillLoan(loan, stage, (bytes, from) => fill(pieces, inputOf, bytes, from));
  });
}

/** Fills `target`, which is the part of the task's whole target that starts at `from`. */
function fill<S>(pieces: readonly Piece<S>[], inputOf: (source: S) => Input, target: Uint8Array, from = 0): void {
  let filled = 0;
  let batched = inputOf;
  let batchEnd = 0;
  for (let i = 0; i < pieces.length && filled < target.length; i++) {
    const { expression, start, end, at } = pieces[i];
    const first = Math.max(0, at - from);
    const last = at + end - start - from;
    if (last <= 0) continue;
    if (i >= batchEnd) {
      batched = batchedAt(pieces, i, inputOf);
      batchEnd = i + BATCH_PIECES;
    }
    if (first > filled) target.fill(0, filled, first);
    evaluateInto(target.subarray(first, last), expression, start + first + from - at, batched);
    filled = last;
  }
}

/** The values of each piece. Finish with one before asking for the next, which may reuse the buffer of their batch. */
function* valuesOf<S>(
  pieces: readonly Piece<S>[],
  inputOf: (source: S) => Input,
  side = 0,
): Generator<Values, undefined> {
  let batched = inputOf;
  for (let i = 0; i < pieces.length; i++) {
    const piece = pieces[i];
    const { expression, start, end } = piece;
    if (i % BATCH_PIECES === 0) batched = batchedAt(pieces, i, inputOf, side);
    yield {
      loaderIn: (allocator) => evaluate(expression, piece, { inputOf: batched, allocator }),
      dtype: expression.dtype,
      byteOffset: start,
      byteLength: end - start,
    };
  }
}

/** The bytes of a piece's expression: a view if they lie in memory as they are. */
function bytesOf<S>({ expression }: Piece<S>, inputOf: (source: S) => Input): Input {
  const input = isPlain(expression) && inputOf(expression.source);
  return input instanceof Uint8Array
    ? input.subarray((expression as Bytes<S>).byteOffset)
    : (target, start) => evaluateInto(target, expression, start, inputOf);
}

/** `inputOf` for the batch of pieces from `first` on, with what its small pieces need read ahead. */
function batchedAt<S>(
  pieces: readonly Piece<S>[],
  first: number,
  inputOf: (source: S) => Input,
  side = 0,
): typeof inputOf {
  const small = pieces.length < MIN_BATCHED
    ? []
    : pieces.slice(first, first + BATCH_PIECES).filter((piece) => workBytesOf(piece) <= SMALL_BYTES);
  if (small.length < MIN_BATCHED) return inputOf;
  const { byteLength, maps } = planStaging(needsOf(small, (source) => typeof inputOf(source) === "function"));
  if (batchBuffers[side].length < byteLength) batchBuffers[side] = new Uint8Array(byteLength);
  const buffer = batchBuffers[side];
  const batch = new Map<S, Input>();
  for (const [source, map] of maps) {
    readRanges(inputOf(source), map, buffer);
    batch.set(source, mappedReader(buffer, map, inputOf(source)));
  }
  return (source) => batch.get(source) ?? inputOf(source);
}

/** About how many bytes are read or written for a piece, whichever is more. */
export function workBytesOf({ expression, start, end }: Piece<unknown>): number {
  return end > start ? costOf(expression) * (end - start) / expression.byteLength : 0;
}
