import { UsageRangeError } from "../format/errors.ts";
import { compile, instantiate } from "../format/wasm.ts";
import { KERNELS } from "../generated/kernels.ts";
import { detached, type Input } from "./read.ts";

/** The elements that several kernels in a row work on at a time: few enough to stay in the processor's cache. */
export const BLOCK_ELEMENTS = 32768;
/**
 * The bytes that a single kernel works on at a time. Long steps keep the JavaScript around them from running so often
 * that it is compiled, which would take longer than a small job does.
 */
export const BLOCK_BYTES = 2 ** 19;
/** The size of the stage, and of the largest box of a permuted tensor. */
export const STAGE_BYTES = 2 ** 24;

/** The kernels that an `apply` node can name. */
export type UnitKernel =
  | "unpackStream"
  | "unpackDown"
  | "incrementFields"
  | "lookUp"
  | "scaleGroups"
  | "scaleColumns"
  | "scaleAll"
  | `gguf${"Nibbles" | "Bytes" | "TwoBits" | "ThreeBits" | "FourBits" | "SixBits" | "NonLinear" | "Floats"}`
  | "groupMaxima"
  | "columnMaxima"
  | "quantizeScales"
  | "quantizeCodes"
  | "weightedSum"
  | "addLowRank"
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

/** One conversion kernel with its settings. Returns non-zero if a value was out of range. */
export type Step = (from: number, to: number, count: number) => number;

/**
 * Writes a range of some sequence of bytes to an `address` of the heap. It may spoil the 128 bytes after that, because
 * kernels run on to a multiple of 16 elements. So memory is filled in ascending order, and ends in padding.
 */
export type Load = (address: number, byteOffset: number, byteLength: number) => void;

const PADDING_BYTES = 128;
const REGION_BYTES = BLOCK_BYTES + 4096;
/**
 * Regions start in the middle of a page. On AMD's Zen 3 and 4, a copy is over ten times slower if it lands 1 to 31 bytes
 * further into a page than it comes from, and most buffers start just inside one.
 */
const FIRST_REGION = 2 ** 14 + 2048;
/** V8 runs a full garbage collection for 64 MiB of new memory, and the heap stays below that. */
const FRAMES = 11;
const ROOMS_AT = FIRST_REGION + (2 + 2 * FRAMES) * REGION_BYTES;
const STAGE_AT = ROOMS_AT + 2 * (STAGE_BYTES + 4096);
/** The stage has room to be aligned to a huge page. */
const HEAP_BYTES = STAGE_AT + STAGE_BYTES + 2 ** 21 + 2 ** 16;

/** Room for two blocks, for one kernel's own use or for a window that is being gathered from. */
export const SPARE_AT = FIRST_REGION;
/** Where boxes, and the tiles of `apply` nodes, are given room. Two of the largest boxes fit. */
export const ROOMS: { readonly start: number; readonly end: number } = { start: ROOMS_AT, end: STAGE_AT };

/** The frames before this one are for whoever consumes the result of an expression. */
export const FIRST_DEPTH = 2;

/** The two regions of a block each that a conversion has to itself if `depth` others are waiting for it. */
export function frameAt(depth: number): [number, number] {
  if (depth >= FRAMES) {
    throw new UsageRangeError("Cannot apply so many casts in a row. Read or save the selection in between.");
  }
  return [FIRST_REGION + (2 + 2 * depth) * REGION_BYTES, FIRST_REGION + (3 + 2 * depth) * REGION_BYTES];
}

/** This thread's kernels and their memory. All use is synchronous, so one is enough. */
export interface Workspace {
  readonly module: WebAssembly.Module;
  readonly kernels: Kernels;
  /** The wasm memory, which is all that kernels can reach. It costs nothing until it is touched. */
  readonly heap: Uint8Array;
  readonly results: Float64Array;
  /** A large part of the heap, for results whose pages are then moved to their place. */
  readonly stage: Uint8Array;
  /** Keeps a table of up to 1 KiB for good, and returns its address. */
  keepTable(values: Float32Array | Uint8Array): number;
}

let made: Workspace | undefined;
let copied: Uint8Array | undefined;

/** Makes the workspace on first use. A worker is given the `module` that the calling thread has compiled. */
export function workspace(module?: WebAssembly.Module): Workspace {
  return made ??= makeWorkspace(module ?? compile(KERNELS));
}

function makeWorkspace(module: WebAssembly.Module): Workspace {
  const { exports: kernels, memory } = instantiate<Kernels>(module, Math.ceil(HEAP_BYTES / 2 ** 16));
  const heap = new Uint8Array(memory.buffer);
  let tables = 0;
  return {
    module,
    kernels,
    heap,
    results: new Float64Array(memory.buffer, 0, 8),
    stage: heap.subarray(STAGE_AT, -PADDING_BYTES),
    keepTable(values) {
      const address = ++tables * 1024;
      heap.set(new Uint8Array(values.buffer), address);
      return address;
    },
  };
}

/** `input` as it is loaded into the heap. */
export function loadOf(input: Input): Load {
  const { heap } = workspace();
  if (typeof input === "function") {
    return input.loader?.() ??
      ((address, byteOffset, byteLength) => input(heap.subarray(address, address + byteLength), byteOffset));
  }
  return (address, byteOffset, byteLength) => {
    if (byteOffset + byteLength > input.length) throw detached();
    heap.set(input.subarray(byteOffset, byteOffset + byteLength), address);
  };
}

/** Loads elements for a kernel, with zeros after them where it would run on. */
export function loadPadded(load: Load, address: number, byteOffset: number, byteLength: number): void {
  load(address, byteOffset, byteLength);
  if (byteLength % PADDING_BYTES > 0) made!.heap.fill(0, address + byteLength, address + byteLength + PADDING_BYTES);
}

/**
 * Applies `steps` to the `count` elements in the first region of `frame`, back and forth between its two. The last step
 * writes at `end` if that is given. Returns where the result is, or -1 if a value was out of range.
 */
export function runSteps(steps: readonly Step[], frame: readonly number[], count: number, end?: number): number {
  let from = frame[0];
  for (let i = 0; i < steps.length; i++) {
    const to = i === steps.length - 1 && end !== undefined ? end : frame[1 - i % 2];
    if (steps[i](from, to, Math.ceil(count / 16) * 16)) return -1;
    from = to;
  }
  return from;
}

/** Fills `target` from `byteOffset` of what `load` gives: in place if it lies on the stage, and else block by block. */
export function loadInto(target: Uint8Array, load: Load, byteOffset: number): void {
  const { heap } = workspace();
  const { length } = target;
  const address = FIRST_REGION + 2 * REGION_BYTES;
  // Asking a small array for its buffer would move it out of the JavaScript heap, which takes longer than the work.
  if (length > BLOCK_ELEMENTS && target.buffer === heap.buffer) return load(target.byteOffset, byteOffset, length);
  for (let done = 0; done < length; done += BLOCK_BYTES / 2) {
    const byteLength = Math.min(BLOCK_BYTES / 2, length - done);
    load(address, byteOffset + done, byteLength);
    // Making a view costs as much as converting a thousand values, and most calls need the same one as the last.
    if (copied?.length !== byteLength) copied = heap.subarray(address, address + byteLength);
    target.set(copied, done);
  }
}
