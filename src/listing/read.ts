// Reading tensors into memory that the result owns.
import { canLend } from "../../ffi/loan.ts";
import { adviseHugePages, allocate } from "../../ffi/mapping.ts";
import { memoryBytes } from "../../ffi/memory.ts";
import { PAGE_BYTES } from "../engine/buffers.ts";
import { chunksOf, MAX_READ_BYTES, type Placement } from "../engine/chunks.ts";
import { fillSync, Job } from "../engine/job.ts";
import type { JobOptions } from "../engine/job_options.ts";
import { STAGE_BYTES, wholePiece } from "../engine/task.ts";
import { ioLanes, TUNING } from "../engine/tuning.ts";
import { alignmentOf } from "../format/dtype.ts";
import type { ByName } from "../format/entries.ts";
import { Fault, UsageError } from "../format/errors.ts";
import { roundUp } from "../format/shape.ts";
import { quote } from "../format/text.ts";
import { isPlain } from "../tensor/expression.ts";
import { adopt, allocateBytes, type Tensor } from "../tensor/tensor.ts";
import type { ListedFiles } from "./listing.ts";
import { originOf, type Part, resolve } from "./part.ts";

/**
 * Tensors share buffers, because each large buffer costs V8 a full garbage collection. Keeping one tensor keeps its whole
 * buffer, so tensors share only with others of a similar size. Each row is a size class: its smallest tensor, and its
 * largest buffer.
 */
const CLASSES = [[2 ** 20, 2 ** 32 - 2 ** 22], [2 ** 16, 2 ** 24], [0, 2 ** 18]] as const;
/** Few long chunks cost the least bookkeeping. Two for each lane still balance the load. */
const CHUNKS_PER_LANE = 2;
/** Below this, asking how much memory there is would take a noticeable part of the read. */
const ALWAYS_FITS_BYTES = 2 ** 27;

/** A buffer of the result. */
interface Arena {
  byteLength: number;
  /** The name of its tensor, if it has only one. */
  only?: string;
  readonly tensors: PlannedRead<Arena>[];
  bytes?: Uint8Array;
}

/** A tensor that is being read, and its place in a destination. */
export interface PlannedRead<D = undefined> extends Placement<D> {
  readonly name: string;
  byteOffset: number;
  destination?: D;
}

/** `parts` in an order that reads each file once, front to back. */
export function inStoredOrder(parts: ByName<Part>, { listings }: ListedFiles): { names: string[]; parts: Part[] } {
  const rank = new Map(listings.map((listing, index) => [listing, index]));
  const names = [...parts.keys()];
  const all = [...parts.values()];
  const compare = (a: number, b: number): number => {
    const left = originOf(all[a]);
    const right = originOf(all[b]);
    return left.listing === right.listing
      ? left.byteOffset - right.byteOffset
      : rank.get(left.listing)! - rank.get(right.listing)!;
  };
  let ordered = 1;
  while (ordered < all.length && compare(ordered - 1, ordered) <= 0) ordered++;
  if (ordered >= all.length) return { names, parts: all };
  const order = [...names.keys()].sort(compare);
  return { names: order.map((i) => names[i]), parts: order.map((i) => all[i]) };
}

/** Resolves `parts` as of now, in the order of their bytes. Their places are still to be chosen. */
export function planReads<D = undefined>(parts: ByName<Part>, catalog: ListedFiles): PlannedRead<D>[] {
  const { names, parts: ordered } = inStoredOrder(parts, catalog);
  const plan: PlannedRead<D>[] = [];
  for (let i = 0; i < names.length; i++) {
    plan.push({ name: names[i], expression: resolve(ordered[i]), byteOffset: 0, destination: undefined });
  }
  return plan;
}

/** The fault for a tensor that does not fit in one buffer. */
export function tooLarge(name: string, byteLength: number): Fault {
  return new Fault(
    "tensor-too-large",
    `the tensor ${quote(name)} takes ${byteLength} bytes, more than this runtime can give one buffer. ` +
      "Read it in parts, with model.slice(name, [start, end]).",
    name,
  );
}

/** Memory for the tensor `name`, or for several. By default it fills a buffer that can be transferred. */
export function allocateFor(name: string | undefined, byteLength: number, make = allocateBytes): Uint8Array {
  try {
    return make(byteLength);
  } catch (error) {
    if (!(error instanceof RangeError)) throw error;
    if (name !== undefined) throw tooLarge(name, byteLength);
    throw new Fault(
      "out-of-memory",
      `${byteLength} bytes of memory cannot be had. Read fewer tensors, or map them with get().`,
    );
  }
}

function allocateShared(byteLength: number): Uint8Array {
  if (!("SharedArrayBuffer" in globalThis)) {
    throw new UsageError("There is no shared memory here: a page has it only if it is cross-origin isolated.");
  }
  const bytes = new Uint8Array(new SharedArrayBuffer(byteLength));
  adviseHugePages(bytes);
  return bytes;
}

/** A copy of one tensor, read on this thread. Throws a `Fault`. */
export function readPartSync(name: string, part: Part): Uint8Array {
  return fillSync([wholePiece(resolve(part))], allocateFor(name, part.byteLength));
}

/** Reads copies of `parts` on all cores. Throws a `Fault`. */
export async function readParts(
  parts: ByName<Part>,
  catalog: ListedFiles,
  options: JobOptions & { readonly shared?: boolean },
): Promise<Map<string, Tensor>> {
  const plan = planReads<Arena>(parts, catalog);
  const expressions = plan.map(({ expression }) => expression);
  // Every thread can write to shared memory as it is.
  const { shared = false } = options;
  const isBlank = !shared;
  using job = new Job({ expressions, isBlank }, options);
  checkFits(job.summary.totalBytes);
  const arenas = packArenas(plan);
  // Allocating all buffers now, with the largest last, sets off the fewest garbage collections.
  for (const arena of arenas.toReversed()) {
    arena.bytes = allocateFor(arena.only, arena.byteLength, shared ? allocateShared : allocate);
  }

  await fillInChunks(job, job.summary.isFetched ? [plan] : arenas.map(({ tensors }) => tensors), isBlank);

  // The keys go in first, so that the result has the model's order.
  const tensors = new Map<string, Tensor | undefined>();
  for (const name of parts.keys()) tensors.set(name, undefined);
  for (const { name, expression: { dtype, shape, byteLength }, byteOffset, destination } of plan) {
    tensors.set(name, adopt(dtype, shape, destination!.bytes!.subarray(byteOffset, byteOffset + byteLength)));
  }
  return tensors as Map<string, Tensor>;
}

/**
 * Reads the tensors of `lists`. With one list for each arena, chunks cover whole huge pages. With a single list in stored
 * order, neighbours are fetched in one request.
 */
function fillInChunks(job: Job, lists: readonly PlannedRead<Arena>[][], isBlank: boolean): Promise<void> {
  const { totalBytes, isFetched, leastChunkBytes } = job.summary;
  const lanes = Math.max(ioLanes(), job.lanes);
  const share = roundUp(1 + totalBytes / CHUNKS_PER_LANE / lanes, TUNING.chunkBytes);
  // Chunks longer than the stage need FFI, to be written in place. `canLend` loads libc, so a small read does not ask.
  const mostBytes = share > STAGE_BYTES && !isFetched && canLend() ? MAX_READ_BYTES : STAGE_BYTES;
  const chunkBytes = Math.max(Math.min(share, mostBytes), leastChunkBytes);
  return job.forEach(lists.values().flatMap((list) => chunksOf(list, chunkBytes)), lanes, async (chunk) => {
    await job.fill(chunk.segments.map(({ destination, byteOffset, byteLength, pieces, unjoined }) => (
      { pieces, unjoined, bytes: destination!.bytes!.subarray(byteOffset, byteOffset + byteLength), isBlank }
    )));
    return chunk.dataBytes;
  });
}

/** Linux overcommits: the allocation would succeed, and the process be killed later while it fills the memory. */
function checkFits(totalBytes: number): void {
  const limit = totalBytes > ALWAYS_FITS_BYTES ? memoryBytes() : Infinity;
  if (totalBytes <= limit) return;
  throw new Fault(
    "out-of-memory",
    `the copies would take ${totalBytes} bytes, and there are at most ${limit} of memory and swap. ` +
      "Take fewer tensors or one rank's share. Mapping and saving need no such memory.",
  );
}

/** Gives each tensor its place. Returns the buffers, from the class of the largest tensors down. */
function packArenas(plan: readonly PlannedRead<Arena>[]): Arena[] {
  const arenas = CLASSES.map((): Arena[] => []);
  for (const tensor of plan) {
    const { expression } = tensor;
    const { byteLength } = expression;
    const alignment = alignmentOf(expression.dtype);
    let rank = 0;
    while (byteLength < CLASSES[rank][0]) rank++;
    const most = CLASSES[rank][1];
    let arena = arenas[rank].at(-1);
    if (arena && arena.byteLength + byteLength <= most) arena.only = undefined;
    else {
      arena = { byteLength: 0, only: tensor.name, tensors: [] };
      arenas[rank].push(arena);
    }
    let byteOffset = roundUp(arena.byteLength, alignment);
    // At the same place within a page as in the file, or just before it, a large tensor is copied fastest, and can come
    // straight from the disk.
    if (rank === 0 && byteLength < most && isPlain(expression)) {
      const phase = (expression.byteOffset - expression.byteOffset % alignment) % PAGE_BYTES;
      byteOffset += (phase - byteOffset % PAGE_BYTES + PAGE_BYTES) % PAGE_BYTES;
    }
    tensor.byteOffset = byteOffset;
    tensor.destination = arena;
    arena.tensors.push(tensor);
    arena.byteLength = byteOffset + byteLength;
  }
  return arenas.flat();
}
