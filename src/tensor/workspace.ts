// One thread's kernels, and the wasm memory that they work in. allocator.ts lays that memory out.
import type { Dtype } from "../format/dtype.ts";
import { compile, instantiate, link } from "../format/wasm.ts";
import { KERNELS } from "../generated/kernels.ts";

/** The kernels that an `apply` node can name. */
export type UnitKernel =
  | "unpackStream"
  | "unpackRows"
  | "unpackDown"
  | "incrementFields"
  | "lookUp"
  | "scaleGroups"
  | "scaleColumns"
  | "scaleAll"
  | "rotateGroups"
  | "refusePadding"
  | `gguf${"Nibbles" | "Bytes" | "TwoBits" | "ThreeBits" | "FourBits" | "SixBits" | "NonLinear" | "Floats"}`
  | "ggufShortFloats"
  | `encode${"Floats" | "Bytes" | "Nibbles" | "WithMinima" | "SixBits"}`
  | "keepFiniteFloats"
  | "repackMxfp4"
  | "groupMaxima"
  | "columnMaxima"
  | "quantizeScales"
  | "quantizeCodes"
  | "nvfp4Scales"
  | "nvfp4Codes"
  | "weightedSum"
  | "lowRank"
  | "addLowRank"
  | "multiplyRows"
  | "outerProducts"
  | "columnSquares"
  | "setRowLengths";

type KernelName =
  | UnitKernel
  | "bf16ToF32"
  | "f16ToF32"
  | "fp8ToBf16"
  | "bytesToF32"
  | "unpack"
  | "f32ToF64"
  | "f32ToBf16"
  | "f32ToF16"
  | "f32ToFp8"
  | "bf16ToF16"
  | "f64ToF32"
  | "gather"
  | "transpose"
  | "widenInteger"
  | "narrowInteger"
  | "integerToF64"
  | "f64ToInteger"
  | "f64ToBool"
  | "moments"
  | "keepFinite"
  | "sameBytes"
  | "differences";

/** The functions in kernels/. */
export type Kernels = Readonly<Record<KernelName, (...values: (number | boolean)[]) => number>>;

/** A further module of kernels, which few programs need. It is plain data, so it reaches a worker with its expression. */
export interface KernelLibrary {
  readonly hex: string;
}

/** One conversion kernel with its settings. It may use `spare` as it likes. Returns non-zero if a value was out of range. */
export type Step = (from: number, to: number, count: number, spare: number) => number;

/**
 * Where the constants end. It is the middle of a page: on AMD's Zen 3 and 4, a copy is over ten times slower if it lands
 * 1 to 31 bytes further into a page than it comes from, and most buffers start just inside one.
 */
export const HEAP_START = 2 ** 14 + 2048;
/** The heap of nearly every job. V8 runs a full garbage collection for 64 MiB of new memory, and this stays below that. */
export const USUAL_HEAP_BYTES = 62 * 2 ** 20;
/** The most heap that an expression may need. */
export const MAX_HEAP_BYTES = 2 ** 31;
const WASM_PAGE_BYTES = 2 ** 16;
const TABLE_BYTES = 1024;

/** An instance of the kernels with its memory. */
export interface Workspace {
  readonly module: WebAssembly.Module;
  readonly kernels: Kernels;
  /** The wasm memory, which is all that kernels can reach. It costs nothing until it is touched. */
  readonly heap: Uint8Array;
  /** Where the kernels that reduce put their results. */
  readonly results: Float64Array;
  /** The conversions that have been set up, by source dtype, then by target, then by whether they saturate. */
  readonly routes: Partial<Record<Dtype, Partial<Record<Dtype, (readonly Step[])[]>>>>;
  /** The kernels of a library, which work in the same heap. */
  kernelsOf(library: KernelLibrary): Kernels;
  /** A view of the heap. Making one costs as much as converting a thousand values, so the last one is used again. */
  viewOf(address: number, byteLength: number): Uint8Array;
  /** Adds a table of up to 1 KiB to the constants, and returns its address. */
  keepTable(values: Float32Array | Uint8Array): number;
}

let current: Workspace | undefined;
/** A wasm memory cannot shrink, so a large one is held weakly between computations, for the collector to free. */
let lastLarge: WeakRef<Workspace> | undefined;

/** The workspace in use, which is made on first use. A worker is given the `module` that the calling thread has compiled. */
export function workspace(module?: WebAssembly.Module): Workspace {
  current ??= makeWorkspace(module ?? compile(KERNELS), USUAL_HEAP_BYTES);
  return current;
}

/** Calls `run`, during which `workspace()` has a heap of at least `heapBytes`. */
export function withLargerWorkspace<T>(heapBytes: number, run: () => T): T {
  const smaller = workspace();
  let larger = lastLarge?.deref();
  if (!larger || larger.heap.length < heapBytes) {
    // The margin spares a new heap for each tensor that needs a little more than the last.
    larger = makeWorkspace(smaller.module, 1.25 * heapBytes);
    lastLarge = new WeakRef(larger);
  }
  current = larger;
  try {
    return run();
  } finally {
    current = smaller;
  }
}

function makeWorkspace(module: WebAssembly.Module, heapBytes: number): Workspace {
  const { exports: kernels, memory } = instantiate<Kernels>(module, Math.ceil(heapBytes / WASM_PAGE_BYTES));
  const heap = new Uint8Array(memory.buffer);
  const libraries = new Map<string, Kernels>();
  let tableAt = 0;
  let view = heap;
  let viewAt = 0;
  return {
    module,
    kernels,
    heap,
    results: new Float64Array(memory.buffer, 0, 8),
    routes: {},
    kernelsOf({ hex }) {
      if (!libraries.has(hex)) libraries.set(hex, link<Kernels>(compile(hex), memory));
      return libraries.get(hex)!;
    },
    viewOf(address, byteLength) {
      if (address !== viewAt || byteLength !== view.length) view = heap.subarray(address, address + byteLength);
      viewAt = address;
      return view;
    },
    keepTable(values) {
      tableAt += TABLE_BYTES;
      heap.set(new Uint8Array(values.buffer), tableAt);
      return tableAt;
    },
  };
}
