import type process from "node:process";

/** The runtime that this is. Deno and Bun also pass for Node, so that is what is left, along with browsers. */
export const HOST: "deno" | "bun" | "other" = detectHost();

function detectHost(): typeof HOST {
  if ("Deno" in globalThis) return "deno";
  return "Bun" in globalThis ? "bun" : "other";
}

/** Absent in a browser, where an import of it would not even load. In a worker, Deno takes 20 ms to make it. */
export function nodeProcess(): typeof process | undefined {
  return globalThis.process;
}

/** The operating system and the processor as Node spells them, and the process's number. Empty in a browser. */
export function system(): { platform?: string; arch?: string; pid?: number } {
  const { Deno: deno } = globalThis as { Deno?: { build: { os: string; arch: string }; pid: number } };
  if (!deno) return nodeProcess() ?? {};
  const { os, arch } = deno.build;
  return { platform: os === "windows" ? "win32" : os, arch: { x86_64: "x64", aarch64: "arm64" }[arch], pid: deno.pid };
}

/** A C type. Addresses travel as `usize`, so no runtime's pointer object leaves its adapter. */
export type CType = "i32" | "u32" | "i64" | "usize";

/** Signatures by C name. */
export type SymbolTable = Readonly<Record<string, { readonly parameters: readonly CType[]; readonly result: CType }>>;

/** A C function. A 64-bit result is a `bigint` on some runtimes. */
export type Call = (...values: number[]) => number | bigint;

/** The functions of a symbol table. */
export type Library<Table extends SymbolTable> = { readonly [Name in keyof Table]: Call };

/** Calls `mmap` at `address`, or anywhere if that is 0. Returns the address, or `undefined` on failure. */
export type MapAt = (address: number) => number | undefined;

/** What differs between Deno, Bun and Node. */
export interface Runtime {
  /** The most bytes that `own` can give. */
  readonly maxOwnedBytes: number;
  load<Table extends SymbolTable>(path: string, table: Table): Library<Table>;
  addressOf(buffer: ArrayBufferLike): number;
  /** A view of memory that something else keeps alive. It must never reach a user. */
  borrow(address: number, byteLength: number): Uint8Array;
  /**
   * Makes a mapping that the engine unmaps once nothing can reach it. Unmapping at any other time would crash code
   * that still holds the buffer. `phase` is the wanted address modulo the size of a huge page. With `mayShare`, the
   * buffer may hold other mappings too.
   */
  own(byteLength: number, placing: { phase: number; mayShare: boolean }, mapAt: MapAt): Uint8Array | undefined;
}

/** The size of a huge page on x64, and on arm64 with 4 KiB pages. */
export const HUGE_PAGE_BYTES = 2 ** 21;
/** A multiple of the page size on every supported platform. */
export const PAGE_MULTIPLE = 2 ** 16;

/** The text of a file in `/proc` or `/sys`. Empty if there is none, or no permission. */
export function readSystemFile(path: string): string {
  if (!isAllowed({ name: "read", path })) return "";
  // Deno takes 1.5 ms to hand out its first built-in module.
  const { Deno: deno } = globalThis as { Deno?: { readTextFileSync(path: string): string } };
  try {
    return deno?.readTextFileSync(path) ?? nodeProcess()!.getBuiltinModule("node:fs").readFileSync(path, "utf8");
  } catch {
    // There is no such file, or Deno lets only a program with all permissions look there.
    return "";
  }
}

/** Whether Deno, or Node under `--permission`, has granted something. Asking for it instead would prompt, or throw. */
export function isAllowed(permission: { name: string; path?: string; variable?: string; kind?: string }): boolean {
  const { Deno: deno } = globalThis as { Deno?: { permissions: { querySync(of: object): { state: string } } } };
  if (deno) return deno.permissions.querySync(permission).state === "granted";
  return permission.name !== "read" || (nodeProcess()?.permission?.has("fs.read", permission.path) ?? true);
}
