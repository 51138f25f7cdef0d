import { overlaying } from "./overlay.ts";
import type { Library, Runtime, SymbolTable } from "./runtime.ts";

/** The part of the `Deno` global that is used here, so that the file also type-checks without Deno's types. */
interface DenoApi {
  permissions: { querySync(descriptor: { name: "ffi" }): { state: string; partial: boolean } };
  dlopen<Table extends SymbolTable>(path: string, table: Table): { symbols: Library<Table> };
  UnsafePointer: { of(buffer: ArrayBufferLike): object; value(pointer: object): bigint; create(value: bigint): object };
  UnsafePointerView: { getArrayBuffer(pointer: object, byteLength: number): ArrayBuffer };
}

/** The adapter for Deno, or `undefined` without `--allow-ffi`. It never prompts. */
export function denoRuntime(): Runtime | undefined {
  const deno = (globalThis as unknown as { Deno: DenoApi }).Deno;
  const { state, partial } = deno.permissions.querySync({ name: "ffi" });
  if (state !== "granted" || partial) return undefined;
  const { UnsafePointer, UnsafePointerView } = deno;
  return {
    ...overlaying((buffer) => Number(UnsafePointer.value(UnsafePointer.of(buffer)))),
    load: (path, table) => deno.dlopen(path, table).symbols,
    borrow: (address, byteLength) =>
      new Uint8Array(UnsafePointerView.getArrayBuffer(UnsafePointer.create(BigInt(address)), byteLength)),
  };
}
