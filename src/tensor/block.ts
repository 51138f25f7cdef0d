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
const REGION_BYTES = BLOCK_ELEMENTS * 8 + 4096;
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

/** This thread's kernels and their memory. All use is synchronous, so one is enough. */
export interface Workspace {
  readonly kernels: Kernels;
  /** The blocks that no cast is using. A cast whose input is itself a cast holds its own while that one runs. */
  readonly casts: Block[];
  /** For the two sides of a measurement. */
  readonly left: Block;
  readonly right: Block;
  /** Room for one block of F64, for a kernel's own use. */
  readonly spare: Float32Array;
  readonly results: Float64Array;
  /** Memory that a cast can fill without a further copy. */
  readonly stage: Uint8Array;
  /** Keeps a table of up to 1 KiB for good, and returns its address. */
  keepTable(values: Float32Array | Uint8Array): number;
}

let made: Workspace | undefined;

/** Compiles the kernels on first use, which also sets the size of the stage. */
export function workspace(stageBytes = 0): Workspace {
  return made ??= makeWorkspace(stageBytes);
}

function makeWorkspace(stageBytes: number): Workspace {
  const region = (index: number): number => FIRST_REGION + index * REGION_BYTES;
  const memory = new WebAssembly.Memory({ initial: Math.ceil((region(9) + stageBytes) / 2 ** 16) });
  const module = new WebAssembly.Module(Uint8Array.from(atob(KERNELS_BASE64), (byte) => byte.charCodeAt(0)));
  const heap = new Uint8Array(memory.buffer);
  let tables = 0;
  return {
    kernels: new WebAssembly.Instance(module, { env: { memory } }).exports as unknown as Kernels,
    casts: [new Block(heap, region(7)), new Block(heap, region(0))],
    left: new Block(heap, region(2)),
    right: new Block(heap, region(4)),
    spare: new Float32Array(memory.buffer, region(6), BLOCK_ELEMENTS * 2),
    results: new Float64Array(memory.buffer, 0, 8),
    stage: heap.subarray(region(9)),
    keepTable(values) {
      const address = ++tables * 1024;
      heap.set(new Uint8Array(values.buffer), address);
      return address;
    },
  };
}
