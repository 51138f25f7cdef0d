// Binds the functions of libc. A page has none, so the `browser` field of package.json has bundlers take no_ffi.ts.
import { bunRuntime } from "./bun.ts";
import { denoRuntime } from "./deno.ts";
import { nodeRuntime } from "./node.ts";
import { type Call, HOST, type Library, type Runtime, type SymbolTable, system } from "./runtime.ts";

// `open` is absent on purpose: it is variadic, which breaks on Apple arm64, and it would bypass Deno's permissions.
const SYMBOLS = {
  mmap: { parameters: ["usize", "usize", "i32", "i32", "i32", "i64"], result: "i64" },
  madvise: { parameters: ["usize", "usize", "i32"], result: "i32" },
} as const;

/** Deno compiles a stub for each function, so those that a first `get` does not need are bound when they are called for. */
const LATER_SYMBOLS = {
  munmap: { parameters: ["usize", "usize"], result: "i32" },
  mincore: { parameters: ["usize", "usize", "usize"], result: "i32" },
  memcpy: { parameters: ["usize", "usize", "usize"], result: "usize" },
  // One read gives less than 2 GiB, and a result of 64 bits would be a new `bigint` each time.
  pread: { parameters: ["i32", "usize", "usize", "i64"], result: "i32" },
  pwrite: { parameters: ["i32", "usize", "usize", "i64"], result: "i64" },
} as const;

const LINUX_SYMBOLS = {
  mremap: { parameters: ["usize", "usize", "usize", "i32", "usize"], result: "i64" },
  preadv2: { parameters: ["i32", "usize", "i32", "i64", "i32"], result: "i64" },
  process_vm_readv: { parameters: ["i32", "usize", "usize", "usize", "usize", "usize"], result: "i64" },
  ioctl: { parameters: ["i32", "usize", "usize"], result: "i32" },
  malloc_trim: { parameters: ["usize"], result: "i32" },
  getrlimit: { parameters: ["i32", "usize"], result: "i32" },
  dlsym: { parameters: ["usize", "usize"], result: "i64" },
  pthread_create: { parameters: ["usize", "usize", "usize", "usize"], result: "i32" },
  pthread_join: { parameters: ["usize", "usize"], result: "i32" },
  sem_post: { parameters: ["usize"], result: "i32" },
  sem_init: { parameters: ["usize", "i32", "u32"], result: "i32" },
  sysinfo: { parameters: ["usize"], result: "i32" },
} as const;

/** What differs between systems. x64 and arm64 agree on all of it. */
interface Platform {
  readonly path: string;
  readonly MAP_ANONYMOUS: number;
  readonly MAP_NORESERVE: number;
  readonly MADV_HUGEPAGE?: number;
}

const PLATFORMS: Readonly<Record<string, Platform | undefined>> = {
  // musl's loader answers to glibc's name as well.
  linux: { path: "libc.so.6", MAP_ANONYMOUS: 0x20, MAP_NORESERVE: 0x4000, MADV_HUGEPAGE: 14 },
  darwin: { path: "/usr/lib/libSystem.B.dylib", MAP_ANONYMOUS: 0x1000, MAP_NORESERVE: 0x40 },
};

/** libc with the runtime that reaches it. */
export interface Native extends Platform {
  readonly runtime: Runtime;
  readonly c: Library<typeof SYMBOLS>;
}

/** Gives `null` where this runtime cannot call C. */
export function loadLibc(): Native | null {
  const { arch, platform: name = "" } = system();
  const platform = (arch === "x64" || arch === "arm64") && PLATFORMS[name];
  if (!platform) return null;
  try {
    const runtime = { deno: denoRuntime, bun: bunRuntime, other: nodeRuntime }[HOST](platform.path);
    return runtime ? { ...platform, runtime, c: runtime.load(platform.path, SYMBOLS) } : null;
  } catch {
    // A static build has no loader, and Node may lack the permission.
    return null;
  }
}

const bound = new Map<string, Call | undefined>();

function bind({ runtime, path }: Native, name: string, signature: SymbolTable[string]): Call | undefined {
  try {
    if (!bound.has(name)) bound.set(name, runtime.load(path, { [name]: signature })[name]);
  } catch {
    bound.set(name, undefined);
  }
  return bound.get(name);
}

/** A call that every libc has. */
export function posixCall(libc: Native, name: keyof typeof LATER_SYMBOLS): Call {
  return bind(libc, name, LATER_SYMBOLS[name])!;
}

/** A call that only Linux has. An old libc may lack it too. */
export function linuxCall(libc: Native, name: keyof typeof LINUX_SYMBOLS): Call | undefined {
  return bound.get(name) ?? (system().platform === "linux" ? bind(libc, name, LINUX_SYMBOLS[name]) : undefined);
}
