import { TensorfileError } from "./errors.ts";

/** Compiles a module that `deno task generate` has made, and gives it a memory of so many pages of 64 KiB. */
export function instantiate<Exports>(base64: string, pages: number): { exports: Exports; memory: WebAssembly.Memory } {
  const module = compile(base64), memory = new WebAssembly.Memory({ initial: pages });
  return { exports: new WebAssembly.Instance(module, { env: { memory } }).exports as Exports, memory };
}

function compile(base64: string): WebAssembly.Module {
  const text = atob(base64), code = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) code[i] = text.charCodeAt(i);
  try {
    return new WebAssembly.Module(code);
  } catch (cause) {
    throw new TensorfileError(
      "wasm-unavailable",
      "Cannot compute on tensors: WebAssembly is forbidden or turned off here. " +
        "If the page has a Content-Security-Policy, add 'wasm-unsafe-eval' to its script-src.",
      { cause },
    );
  }
}
