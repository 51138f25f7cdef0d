// What a job is going to read, and what that means for how it is run.
import { Fault } from "../format/errors.ts";
import { formatShape } from "../format/text.ts";
import { BOX_BYTES, isBoxedLeaf } from "../tensor/boxes.ts";
import { costOf, heapBytesOf } from "../tensor/evaluate.ts";
import { type Bytes, forEachLeaf, isPlain } from "../tensor/expression.ts";
import { MAX_HEAP_BYTES } from "../tensor/workspace.ts";
import type { ByteSource, Resolved, Source } from "./source.ts";
import { STAGE_BYTES } from "./task.ts";
import { TUNING } from "./tuning.ts";

/** What a job is going to read. */
export interface Workload {
  readonly expressions: readonly Resolved[];
  /** What progress counts up to, if not the size of the expressions. */
  readonly totalBytes?: number;
  /** Whether it computes on every byte, and not only on those that are cast or sliced. */
  readonly scans?: boolean;
  /** Whether it fills memory that has never been touched. */
  readonly isBlank?: boolean;
  /** Whether its chunks wait for the caller, as for a stream, so that they must not keep other jobs waiting. */
  readonly waitsForCaller?: boolean;
}

/** What a workload adds up to. */
export interface WorkloadSummary {
  readonly totalBytes: number;
  /** About how much of it is computing that other threads could share. */
  readonly workBytes: number;
  /** Whether some of its sources must be fetched, and whether one can be read only from front to back. */
  readonly isFetched: boolean;
  readonly isSequential: boolean;

  /** The heap that a thread needs for the most demanding tensor, if any may need more than the usual one. */
  readonly heapBytes: number;
  /** With smaller chunks than this, some of it would be read inefficiently. */
  readonly leastChunkBytes: number;
}

/** Whether a tensor is a mere copy, which its source can make without this thread. */
export function isCopied(expression: Resolved): expression is Bytes<ByteSource> {
  return isPlain(expression) && (expression.source as ByteSource).readInto !== undefined;
}

/** The heap that `expression` needs. Throws a `Fault` if that is more than is allowed. */
export function checkedHeapBytesOf(expression: Resolved): number {
  const heapBytes = heapBytesOf(expression);
  if (heapBytes <= MAX_HEAP_BYTES) return heapBytes;
  throw new Fault(
    "unsupported-job",
    `computing a tensor of the shape ${
      formatShape(expression.shape)
    } would take ${heapBytes} bytes of working memory, and the limit is ${MAX_HEAP_BYTES}. ` +
      "Save the model after some of the steps, and go on from that file.",
  );
}

/** Goes through the tensors once, since there may be a million. */
export function summarize({ expressions, totalBytes, scans }: Workload): WorkloadSummary {
  const sources = new Set<ByteSource>();
  let sumBytes = 0;
  let workBytes = 0;
  let heapBytes = 0;
  let isBoxed = false;
  const note = ({ source, strided }: Bytes<Source>): void => {
    if (!(source instanceof Uint8Array)) sources.add(source);
    if (strided && isBoxedLeaf(strided)) isBoxed = true;
  };
  for (let i = 0; i < expressions.length; i++) {
    const expression = expressions[i];
    forEachLeaf(expression, note);
    sumBytes += expression.byteLength;
    heapBytes = Math.max(heapBytes, checkedHeapBytesOf(expression));
    const cost = scans || (isCopied(expression) && !expression.source.isHashed) ? 0 : costOf(expression);
    if (cost >= TUNING.sharedPieceBytes) workBytes += cost;
  }
  let isFetched = false;
  let isSequential = false;
  let hintBytes = isBoxed ? BOX_BYTES : 0;
  for (const { fetching, chunkHint = 0 } of sources) {
    isFetched ||= fetching !== undefined;
    isSequential ||= fetching?.sequential === true;
    hintBytes = Math.max(hintBytes, chunkHint);
  }
  totalBytes ??= sumBytes;
  const leastChunkBytes = Math.min(STAGE_BYTES, hintBytes);

  return {
    totalBytes,
    workBytes: scans ? totalBytes : workBytes,
    isFetched,
    isSequential,

    heapBytes,
    leastChunkBytes,
  };
}
