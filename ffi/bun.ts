import { type Library, nodeProcess, type Runtime, type SymbolTable } from "./runtime.ts";

/** The part of `bun:ffi` that is used here, so that the file also type-checks without Bun's types. */
export interface BunFfi {
  dlopen(path: string, table: object): { symbols: Record<string, { ptr: number }> };
  ptr(buffer: ArrayBufferLike): number;
  toArrayBuffer(address: number, offset: number, length: number, context?: number, deallocator?: number): ArrayBuffer;
}

const REFUSAL: PropertyDescriptor = {
  value(): never {
    throw new TypeError("Cannot transfer a buffer that tensors share. Transfer a copy: tensor.bytes.slice().");
  },
};

/** The adapter for Bun. */
export function bunRuntime(libcPath: string): Runtime {
  const ffi = nodeProcess()!.getBuiltinModule("bun:ffi") as BunFfi;
  const open = (path: string, table: SymbolTable): Record<string, { ptr: number }> => {
    const rows = Object.entries(table).map(([name, row]) => [name, { args: row.parameters, returns: row.result }]);
    return ffi.dlopen(path, Object.fromEntries(rows)).symbols;
  };
  const { munmap } = open(libcPath, { munmap: { parameters: ["usize", "usize"], result: "i32" } });
  return {
    maxOwnedBytes: 2 ** 32,
    load: <Table extends SymbolTable>(path: string, table: Table) => open(path, table) as unknown as Library<Table>,
    addressOf: (buffer) => ffi.ptr(buffer),
    borrow: (address, byteLength) => new Uint8Array(ffi.toArrayBuffer(address, 0, byteLength)),
    // Linux aligns large file mappings to huge pages, so no address needs to be requested.
    own(byteLength, _placing, mapAt) {
      const address = mapAt(0);
      if (address === undefined) return undefined;
      // A deallocator is called with the address and a context, which makes `munmap` one if the context is the length.
      const buffer = ffi.toArrayBuffer(address, 0, byteLength, byteLength, munmap.ptr);
      // A transfer is safe for the memory, but would empty every other tensor in the buffer.
      nodeProcess()!.getBuiltinModule("node:worker_threads").markAsUntransferable(buffer);
      return new Uint8Array(Object.defineProperties(buffer, { transfer: REFUSAL, transferToFixedLength: REFUSAL }));
    },
  };
}
