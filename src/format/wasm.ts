import { TensorfileError } from "./errors.ts";

/** Gives a module a memory of so many pages of 64 KiB. */
export function instantiate<Exports>(
  module: WebAssembly.Module,
  pages: number,
): { exports: Exports; memory: WebAssembly.Memory } {
  let memory: WebAssembly.Memory;
  try {
    memory = new WebAssembly.Memory({ initial: pages });
  } catch (cause) {
    throw new TensorfileError(
      "out-of-memory",
      `Cannot compute on tensors: ${pages * 2 ** 16} bytes of WebAssembly memory cannot be had. ` +
        "The runtime reserves gigabytes of addresses for it, so raise any limit on those, such as `ulimit -v`.",
      { cause },
    );
  }
  return { exports: link(module, memory), memory };
}

/** The exports of a module that works in `memory`. */
export function link<Exports>(module: WebAssembly.Module, memory: WebAssembly.Memory): Exports {
  return new WebAssembly.Instance(module, { env: { memory } }).exports as Exports;
}

/** Node 24 has no `Uint8Array.fromHex`. The letters a to f have bit 6 set, and 1 to 6 in their low bits. */
function bytesOfHex(hex: string): Uint8Array<ArrayBuffer> {
  const bytes = new Uint8Array(hex.length / 2);
  for (let i = 0; i < bytes.length; i++) {
    const high = hex.charCodeAt(2 * i);
    const low = hex.charCodeAt(2 * i + 1);
    bytes[i] = 16 * ((high & 15) + 9 * (high >> 6)) + (low & 15) + 9 * (low >> 6);
  }
  return bytes;
}

/** Compiles a module that `deno task generate` has made. Its bytes are in hex, which gzip shrinks more than base 64. */
export function compile(hex: string): WebAssembly.Module {
  try {
    return new WebAssembly.Module(bytesOfHex(hex));
  } catch (cause) {
    throw new TensorfileError(
      "wasm-unavailable",
      "Cannot compute on tensors: WebAssembly is forbidden or turned off here. " +
        "If the page has a Content-Security-Policy, add 'wasm-unsafe-eval' to its script-src.",
      { cause },
    );
  }
}
