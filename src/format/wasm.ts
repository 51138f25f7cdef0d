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
  return { exports: new WebAssembly.Instance(module, { env: { memory } }).exports as Exports, memory };
}

/** Compiles a module that `deno task generate` has made. Its bytes are JSON: Node 24 has no fast way from base 64. */
export function compile(json: string): WebAssembly.Module {
  try {
    return new WebAssembly.Module(new Uint8Array(JSON.parse(json)));
  } catch (cause) {
    throw new TensorfileError(
      "wasm-unavailable",
      "Cannot compute on tensors: WebAssembly is forbidden or turned off here. " +
        "If the page has a Content-Security-Policy, add 'wasm-unsafe-eval' to its script-src.",
      { cause },
    );
  }
}
