import { UsageRangeError } from "../format/errors.ts";
import { KERNELS_BASE64 } from "../generated/kernels.ts";
import { type Input, readFrom } from "./read.ts";

/** Elements that are worked on at a time: few enough to stay in the processor's cache between kernels. */
export const BLOCK_ELEMENTS = 32768;

type KernelName =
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
  | "multiply"
  | "gather"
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

/** Kernels run on past `count` by up to 16 elements of 8 bytes. */
const PADDING_BYTES = 128;
/**
 * The most that a block can hold. Work of one kernel fills it: with few long steps, the JavaScript around them never runs
 * often enough to be compiled, which would take a second core longer than a small job does.
 */
export const BLOCK_BYTES = 2 ** 19;
const REGION_BYTES = BLOCK_BYTES + 4096;
/**
 * Regions start in the middle of a page. On AMD's Zen 3 and 4, a copy is over ten times slower if it lands 1 to 31 bytes
 * further into a page than it comes from, and most buffers start just inside one.
 */
const FIRST_REGION = 2 ** 14 + 2048;

/** Elements on their way through kernels, which write back and forth between two regions of wasm memory. */
export class Block {
  readonly #heap: Uint8Array;
  /** Where the elements are now. */
  address: number;
  #other: number;
  readonly #views: Uint8Array[] = [];

  constructor(heap: Uint8Array, address: number) {
    this.#heap = heap;
    this.address = address;
    this.#other = address + REGION_BYTES;
  }

  load(input: Input, byteOffset: number, byteLength: number): void {
    readFrom(input, this.view(0, byteLength), byteOffset);
    this.#heap.fill(0, this.address + byteLength, this.address + byteLength + PADDING_BYTES);
  }

  /** Applies `steps`, and returns whether all values were in range. The last one writes at `end`, if that is given. */
  run(steps: readonly Step[], count: number, end?: number): boolean {
    const padded = Math.ceil(count / 16) * 16;
    for (let i = 0; i < steps.length; i++) {
      const from = this.address;
      this.address = this.#other;
      this.#other = from;
      if (steps[i](from, i === steps.length - 1 ? end ?? this.address : this.address, padded)) return false;
    }
    return true;
  }

  /** A view of the elements' bytes, good until the next call. */
  view(byteOffset: number, byteLength: number): Uint8Array {
    const start = this.address + byteOffset;
    // Making a view costs as much as converting a thousand values, and a job needs only a few different ones.
    for (const view of this.#views) if (view.byteOffset === start && view.length === byteLength) return view;
    const view = this.#heap.subarray(start, start + byteLength);
    if (this.#views.push(view) > 4) this.#views.shift();
    return view;
  }
}

/** Room for the longest chunk of a read, and for aligning it to a huge page. Memory is only used once it is touched. */
const STAGE_BYTES = 2 ** 25 + 2 ** 21;
/** Each operation of an expression holds one block while its inputs are read, so this bounds how deep they nest. */
const BLOCKS = 16;

/** This thread's kernels and their memory. All use is synchronous, so one is enough. */
export interface Workspace {
  readonly kernels: Kernels;
  /** All of the wasm memory. Kernels can write only here. */
  readonly heap: Uint8Array;
  /** For the two sides of a measurement. */
  readonly left: Block;
  readonly right: Block;
  /** Room for one block of F32, for a kernel's own use. */
  readonly spare: Float32Array;
  readonly results: Float64Array;
  /** A large part of the heap, for results whose pages are then moved to their place. */
  readonly stage: Uint8Array;
  /** A block that nothing else is using. It must be given back. */
  takeBlock(): Block;
  giveBack(block: Block): void;
  /** Keeps a table of up to 1 KiB for good, and returns its address. */
  keepTable(values: Float32Array | Uint8Array): number;
}

let made: Workspace | undefined;

/** Compiles the kernels on first use. */
export function workspace(): Workspace {
  return made ??= makeWorkspace();
}

function makeWorkspace(): Workspace {
  const region = (index: number): number => FIRST_REGION + index * REGION_BYTES, stageAt = region(6 + 2 * BLOCKS);
  const memory = new WebAssembly.Memory({ initial: Math.ceil((stageAt + STAGE_BYTES) / 2 ** 16) });
  const text = atob(KERNELS_BASE64), code = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) code[i] = text.charCodeAt(i);
  const module = new WebAssembly.Module(code);
  const heap = new Uint8Array(memory.buffer), idle: Block[] = [];
  let tables = 0, blocks = 0;
  return {
    kernels: new WebAssembly.Instance(module, { env: { memory } }).exports as unknown as Kernels,
    heap,
    left: new Block(heap, region(0)),
    right: new Block(heap, region(2)),
    spare: new Float32Array(memory.buffer, region(4), BLOCK_BYTES / 2),
    results: new Float64Array(memory.buffer, 0, 8),
    stage: heap.subarray(stageAt),
    takeBlock() {
      if (idle.length > 0 || blocks < BLOCKS) return idle.pop() ?? new Block(heap, region(6 + 2 * blocks++));
      throw new UsageRangeError(
        `Cannot apply more than ${BLOCKS} casts in a row. Read or save the selection in between.`,
      );
    },
    giveBack: (block) => void idle.push(block),
    keepTable(values) {
      const address = ++tables * 1024;
      heap.set(new Uint8Array(values.buffer), address);
      return address;
    },
  };
}
