// Deno and Node cannot give a buffer a deallocator. A wasm memory, however, is a mapping of its own, which V8 unmaps whole
// when it is collected, and refuses to transfer. So ours are placed over the pages of such a memory.
import { leavesRoomForWorkers } from "./address_space.ts";
import { HUGE_PAGE_BYTES, type Runtime } from "./runtime.ts";

const WASM_PAGE_BYTES = 2 ** 16;
/** V8's limit on a wasm memory. */
const MAX_MEMORY_BYTES = 2 ** 34;
/**
 * V8 runs a full garbage collection for each large memory, whose time grows with the number of tensors. So files of at least
 * this size that are mapped in quick succession, as the shards of a model are, are packed into memories of the largest size.
 */
const MIN_PACKED_BYTES = 2 ** 30;
const SUCCESSION_MS = 1000;

/** The memory that is being filled with such files. It is held weakly, so that it goes with the last of their tensors. */
let packed: { readonly buffer: WeakRef<ArrayBufferLike>; usedBytes: number } | undefined;
let lastPackedAt = -Infinity;

/** Some bytes of a wasm memory, from `start` on. */
interface Reservation {
  readonly buffer: ArrayBufferLike;
  readonly start: number;
}

function reserveAlone(byteLength: number): Reservation | undefined {
  const buffer = reserve(byteLength);
  return buffer && { buffer, start: 0 };
}

function reservePacked(byteLength: number): Reservation | undefined {
  const isInSuccession = performance.now() - lastPackedAt < SUCCESSION_MS;
  if (!isInSuccession) packed = undefined;
  let buffer = packed?.buffer.deref();
  if (!packed || !buffer || packed.usedBytes + byteLength > buffer.byteLength) {
    buffer = reserve(isInSuccession ? MAX_MEMORY_BYTES : byteLength);
    if (!buffer) return undefined;
    packed = { buffer: new WeakRef(buffer), usedBytes: 0 };
  }
  const start = packed.usedBytes;
  packed.usedBytes += Math.ceil(byteLength / WASM_PAGE_BYTES) * WASM_PAGE_BYTES;
  lastPackedAt = performance.now();
  return { buffer, start };
}

/** The buffer of a new wasm memory, which V8 maps by itself and unmaps whole. */
export function reserve(byteLength: number): ArrayBufferLike | undefined {
  if (!leavesRoomForWorkers(byteLength)) return undefined;
  const pages = BigInt(Math.ceil(byteLength / WASM_PAGE_BYTES));
  const descriptor: unknown = { address: "i64", initial: pages, maximum: pages };
  try {
    return new WebAssembly.Memory(descriptor as WebAssembly.MemoryDescriptor).buffer;
  } catch {
    // Address space has run out, or is capped by `ulimit -v`.
    return undefined;
  }
}

/** How a runtime on V8 owns a mapping, given its way to find the address of a buffer. */
export function overlaying(addressOf: Runtime["addressOf"]): Pick<Runtime, "maxOwnedBytes" | "addressOf" | "own"> {
  return {
    maxOwnedBytes: MAX_MEMORY_BYTES - HUGE_PAGE_BYTES,
    addressOf,
    own(byteLength, { phase, mayShare }, mapAt) {
      const slack = byteLength >= HUGE_PAGE_BYTES ? HUGE_PAGE_BYTES : 0;
      const isPacked = mayShare && byteLength >= MIN_PACKED_BYTES;
      const reservation = isPacked ? reservePacked(byteLength + slack) : reserveAlone(byteLength + slack);
      if (!reservation) return undefined;
      const { buffer, start } = reservation;
      const base = addressOf(buffer);
      const byteOffset = start + (slack && (phase + slack - (base + start) % slack) % slack);
      return mapAt(base + byteOffset) === undefined ? undefined : new Uint8Array(buffer, byteOffset, byteLength);
    },
  };
}
