import { overlaying } from "./overlay.ts";
import { type Library, nodeProcess, type Runtime, type SymbolTable } from "./runtime.ts";

/** The part of `node:ffi` that is used here, so that the file also type-checks with the types of Node 24. */
interface NodeFfi {
  DynamicLibrary: new (path: string) => {
    getFunction(name: string, signature: object): (...values: (number | bigint)[]) => number | bigint;
  };
  getRawPointer(buffer: ArrayBufferLike): bigint;
  toArrayBuffer(address: bigint, byteLength: number, copy: boolean): ArrayBuffer;
}

const TYPES = { i32: "int32", u32: "uint32", i64: "int64", usize: "uint64" } as const;

/** Node unloads a library once its object is collected. */
const libraries: object[] = [];

/** Loads the module without the warning that Node would print on its behalf. */
function loadQuietly(): NodeFfi | undefined {
  const process = nodeProcess()!;
  const { emitWarning } = process;
  process.emitWarning = () => {};
  try {
    return process.getBuiltinModule("node:ffi") as NodeFfi | undefined;
  } finally {
    process.emitWarning = emitWarning;
  }
}

/** The adapter for Node, or `undefined` before version 26. Without `--allow-ffi` under `--permission`, loading throws. */
export function nodeRuntime(): Runtime | undefined {
  const ffi = loadQuietly();
  if (!ffi) return undefined;
  return {
    ...overlaying((buffer) => Number(ffi.getRawPointer(buffer))),
    load<Table extends SymbolTable>(path: string, table: Table) {
      const library = new ffi.DynamicLibrary(path);
      libraries.push(library);
      const calls = Object.entries(table).map(([name, { parameters, result }]) => {
        const types = parameters.map((type) => TYPES[type]);
        const isWide = types.map((type) => type.endsWith("64"));
        const call = library.getFunction(name, { arguments: types, return: TYPES[result] });
        // Early versions of Node 26 take no number for 64 bits.
        return [name, (...values: number[]) => call(...values.map((value, i) => isWide[i] ? BigInt(value) : value))];
      });
      return Object.fromEntries(calls) as Library<Table>;
    },
    borrow: (address, byteLength) => new Uint8Array(ffi.toArrayBuffer(BigInt(address), byteLength, false)),
  };
}
