// Deno and Node cannot give a buffer a deallocator. The pages of a wasm memory are its own mapping, which V8 unmaps whole
// and refuses to transfer, so ours is laid over them.
import { reserve } from "./garbage.ts";
import { HUGE_PAGE_BYTES, type Runtime } from "./runtime.ts";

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
