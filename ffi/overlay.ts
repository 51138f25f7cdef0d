// Deno and Node cannot give a buffer a deallocator. The pages of a wasm memory are its own mapping, which V8 unmaps whole
// and refuses to transfer, so ours is laid over them.
import { HUGE_PAGE_BYTES, type Runtime } from "./runtime.ts";

const WASM_PAGE_BYTES = 2 ** 16;

/** The buffer of a new wasm memory, which V8 maps by itself and unmaps whole. */
export function reserve(byteLength: number): ArrayBufferLike | undefined {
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
    maxOwnedBytes: 2 ** 34 - HUGE_PAGE_BYTES,
    addressOf,
    own(byteLength, phase, mapAt) {
      const slack = byteLength >= HUGE_PAGE_BYTES ? HUGE_PAGE_BYTES : 0;
      const buffer = reserve(byteLength + slack);
      if (!buffer) return undefined;
      const base = addressOf(buffer);
      const byteOffset = slack && (phase + slack - base % slack) % slack;
      return mapAt(base + byteOffset) === undefined ? undefined : new Uint8Array(buffer, byteOffset, byteLength);
    },
  };
}
