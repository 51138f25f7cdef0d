import { reserve } from "./garbage.ts";
import { HUGE_PAGE_BYTES, type Library, type Runtime, type SymbolTable } from "./runtime.ts";

/** The part of the `Deno` global that is used here, so that the file also type-checks without Deno's types. */
interface DenoApi {
  permissions: { querySync(descriptor: { name: "ffi" }): { state: string; partial: boolean } };
  dlopen<Table extends SymbolTable>(path: string, table: Table): { symbols: Library<Table> };
  UnsafePointer: { of(buffer: ArrayBufferLike): object; value(pointer: object): bigint; create(value: bigint): object };
  UnsafePointerView: { getArrayBuffer(pointer: object, byteLength: number): ArrayBuffer };
}

/** The adapter for Deno, or `undefined` elsewhere and without `--allow-ffi`. It never prompts. */
export function denoRuntime(): Runtime | undefined {
  const deno = (globalThis as unknown as { Deno?: DenoApi }).Deno;
  const permission = deno?.permissions.querySync({ name: "ffi" });
  if (!deno || permission?.state !== "granted" || permission.partial) return undefined;
  const { UnsafePointer, UnsafePointerView } = deno;
  const addressOf = (buffer: ArrayBufferLike): number => Number(UnsafePointer.value(UnsafePointer.of(buffer)));
  return {
    maxOwnedBytes: 2 ** 34 - HUGE_PAGE_BYTES,
    load: (path, table) => deno.dlopen(path, table).symbols,
    addressOf,
    borrow: (address, byteLength) =>
      new Uint8Array(UnsafePointerView.getArrayBuffer(UnsafePointer.create(BigInt(address)), byteLength)),
    // Deno cannot give a buffer a deallocator. The pages of a wasm memory are its own mapping, which V8 unmaps whole
    // and refuses to transfer, so ours is laid over them.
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
