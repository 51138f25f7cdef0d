import { alignmentOf } from "../format/dtype.ts";
import type { ByName } from "../format/entries.ts";
import { Fault } from "../format/errors.ts";
import { roundUp } from "../format/shape.ts";
import { quote } from "../format/text.ts";
import { adopt, type Tensor } from "../tensor/tensor.ts";
import { Execution, type JobOptions, readSupplySync } from "./execution.ts";
import type { Host } from "./host.ts";
import { type Part, storedOf } from "./part.ts";
import { type Chunk, chunksOf, isPlain, type Supply, supplyOf } from "./plan.ts";
import type { Catalog, Stored } from "./source.ts";

/** Tensors share buffers of up to this size, because each large buffer costs Deno a full collection. */
const ARENA_BYTES = 2 ** 32 - 2 ** 22;
/** Long chunks leave the cores to the copying, and short ones share a small job out evenly. */
const MIN_CHUNK_BYTES = 2 ** 22, MAX_CHUNK_BYTES = 2 ** 25, CHUNKS = 48;
/** Enough reads in flight to keep a fast disk busy. */
const READ_LANES = 8;
/** The unit of the page cache, and of reads that bypass it. */
export const PAGE_BYTES = 4096;
const LARGE_BYTES = 2 ** 20;
/** Below this, asking how much memory there is would take a noticeable part of the read. */
const ALWAYS_FITS_BYTES = 2 ** 27;

/** A tensor that is being read, and its place in a destination. */
export interface Planned {
  readonly name: string;
  readonly part: Part;
  readonly supply: Supply;
  byteOffset: number;
}

interface Arena {
  readonly placements: Planned[];
  byteLength: number;
}

/** Resolves `part` to its source as of now. */
export function resolve(part: Part): Supply {
  return supplyOf(part, readSupplySync);
}

/** The names of `parts` in an order that reads each file once, front to back. */
export function inStoredOrder(parts: ByName<Part>, { stores }: Catalog): string[] {
  const rank = new Map(stores.map((store, index) => [store, index]));
  const names = [...parts.keys()], stored = Array.from(parts.values(), storedOf);
  const compare = (left: Stored, right: Stored): number =>
    left.store === right.store ? left.byteOffset - right.byteOffset : rank.get(left.store)! - rank.get(right.store)!;
  return names.map((_, i) => i).sort((a, b) => compare(stored[a], stored[b])).map((i) => names[i]);
}

/** Resolves `parts` as of now, in the order of their bytes. Their places are still to be chosen. */
export function planReads(parts: ByName<Part>, catalog: Catalog): Planned[] {
  return inStoredOrder(parts, catalog).map((name) => {
    const part = parts.get(name)!;
    return { name, part, supply: resolve(part), byteOffset: 0 };
  });
}

/** The fault for a tensor that does not fit in one buffer. */
export function tooLarge(name: string, byteLength: number): Fault {
  return new Fault(
    "tensor-too-large",
    `the tensor ${quote(name)} takes ${byteLength} bytes, more than this runtime can give one buffer. ` +
      "Slice it: model.slice(name, [start, end]), or read({ slices }).",
  );
}

/** Memory for the tensor `name`, or for several. */
export function allocateFor(host: Pick<Host, "allocate">, name: string | undefined, byteLength: number): Uint8Array {
  try {
    return host.allocate(byteLength);
  } catch (error) {
    if (!(error instanceof RangeError)) throw error;
    if (name !== undefined) throw tooLarge(name, byteLength);
    throw new Fault(
      "out-of-memory",
      `${byteLength} bytes of memory cannot be had. Read fewer tensors, or map them with get().`,
    );
  }
}

/** Reads `parts` into memory that the result owns. Throws a `Fault`. */
export async function readParts(
  parts: ByName<Part>,
  catalog: Catalog,
  options: JobOptions,
): Promise<Map<string, Tensor>> {
  const { host } = catalog, plan = planReads(parts, catalog);
  const totalBytes = plan.reduce((sum, { supply }) => sum + supply.byteLength, 0);
  checkFits(totalBytes, host);
  using execution = new Execution(host, { supplies: plan.map(({ supply }) => supply), totalBytes }, options);
  const arenas = packArenas(plan);
  const buffers = arenas.map(({ placements, byteLength }) =>
    allocateFor(host, placements.length === 1 ? placements[0].name : undefined, byteLength)
  );

  const chunkBytes = Math.min(MAX_CHUNK_BYTES, roundUp(1 + totalBytes / CHUNKS, MIN_CHUNK_BYTES));

  function* tasks(): Generator<[Chunk, Uint8Array]> {
    for (const [i, { placements }] of arenas.entries()) {
      for (const chunk of chunksOf(placements, chunkBytes)) yield [chunk, buffers[i]];
    }
  }
  await execution.forEach(tasks(), Math.max(READ_LANES, execution.busyLanes), async ([chunk, buffer]) => {
    await execution.fill(chunk.pieces, buffer.subarray(chunk.byteOffset, chunk.byteOffset + chunk.byteLength), true);
    return chunk.dataBytes;
  });

  // The keys go in first, so that the result has the model's order.
  const tensors = new Map<string, Tensor | undefined>();
  for (const name of parts.keys()) tensors.set(name, undefined);
  arenas.forEach(({ placements }, i) => {
    for (const { name, part, byteOffset } of placements) {
      tensors.set(name, adopt(part.dtype, part.shape, buffers[i].subarray(byteOffset, byteOffset + part.byteLength)));
    }
  });
  return tensors as Map<string, Tensor>;
}

/** The system promises any amount of memory, and kills the process once it has touched too much of it. */
function checkFits(totalBytes: number, host: Host): void {
  const limit = totalBytes > ALWAYS_FITS_BYTES ? host.memoryBytes?.() ?? Infinity : Infinity;
  if (totalBytes <= limit) return;
  throw new Fault(
    "out-of-memory",
    `the copies would take ${totalBytes} bytes, and there are at most ${limit} of memory and swap. ` +
      "Take fewer tensors or one rank's share. Mapping and saving need no such memory.",
  );
}

function packArenas(plan: readonly Planned[]): Arena[] {
  const arenas: Arena[] = [];
  for (const tensor of plan) {
    const { supply } = tensor, alignment = alignmentOf(supply.dtype);
    let arena = arenas.at(-1);
    if (!arena || arena.byteLength + supply.byteLength > ARENA_BYTES) {
      arenas.push(arena = { placements: [], byteLength: 0 });
    }
    let byteOffset = roundUp(arena.byteLength, alignment);
    // At the same place within a page as in the file, or just before it, a large tensor is copied fastest, and can come
    // straight from the disk.
    if (supply.byteLength >= LARGE_BYTES && supply.byteLength < ARENA_BYTES && isPlain(supply)) {
      const phase = (supply.byteOffset - supply.byteOffset % alignment) % PAGE_BYTES;
      byteOffset += (phase - byteOffset % PAGE_BYTES + PAGE_BYTES) % PAGE_BYTES;
    }
    tensor.byteOffset = byteOffset;
    arena.placements.push(tensor);
    arena.byteLength = byteOffset + supply.byteLength;
  }
  return arenas;
}
