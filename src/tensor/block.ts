import { KERNELS_BASE64 } from "./kernels_wasm.ts";
import { type Input, readFrom } from "./read.ts";

/** Elements that are worked on at a time: few enough to stay in the processor's cache between kernels. */
export const BLOCK_ELEMENTS = 16384;

type KernelName =
  | "bf16ToF32"
  | "f16ToF32"
  | "bytesToF32"
  | "unpack"
  | "f32ToF64"
  | "f32ToBf16"
  | "f32ToSmall"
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
// The extra bytes also keep the regions from sharing cache sets.
const REGION_BYTES = BLOCK_ELEMENTS * 8 + 2 * PADDING_BYTES + 64;
const TABLE_BYTES = 2 ** 14;

/** Elements on their way through kernels, which write back and forth between two regions of wasm memory. */
export class Block {
  readonly #heap: Uint8Array;
  /** Where the elements are now. */
  address: number;
  #other: number;

  constructor(heap: Uint8Array, address: number) {
    this.#heap = heap;
    this.address = address;
    this.#other = address + REGION_BYTES;
  }

  load(input: Input, byteOffset: number, byteLength: number): void {
    readFrom(input, this.view(0, byteLength), byteOffset);
    this.#heap.fill(0, this.address + byteLength, this.address + byteLength + PADDING_BYTES);
  }

  /** Applies `steps`, and returns whether all values were in range. */
  run(steps: readonly Step[], count: number): boolean {
    const padded = Math.ceil(count / 16) * 16;
    for (const step of steps) {
      const from = this.address;
      this.address = this.#other;
      this.#other = from;
      if (step(from, this.address, padded)) return false;
    }
    return true;
  }

  /** A view of the elements' bytes, good until the next call. */
  view(byteOffset: number, byteLength: number): Uint8Array {
    return new Uint8Array(this.#heap.buffer, this.address + byteOffset, byteLength);
  }
}

/** This thread's kernels and their memory. All use is synchronous, so one is enough. */
export interface Workspace {
  readonly kernels: Kernels;
  /** For casts, and for the two sides of a measurement, whose inputs may themselves be casts. */
  readonly cast: Block;
  readonly left: Block;
  readonly right: Block;
  /** Room for one block of F64, for a kernel's own use. */
  readonly spare: Float32Array;
  readonly results: Float64Array;
  /** Keeps a table of 256 values for good, and returns its address. */
  keepTable(values: readonly number[]): number;
}

let made: Workspace | undefined;

/** Compiles the kernels on first use. */
export function workspace(): Workspace {
  return made ??= makeWorkspace();
}

function makeWorkspace(): Workspace {
  const region = (index: number): number => TABLE_BYTES + index * REGION_BYTES;
  const memory = new WebAssembly.Memory({ initial: Math.ceil(region(7) / 2 ** 16) });
  const module = new WebAssembly.Module(Uint8Array.from(atob(KERNELS_BASE64), (byte) => byte.charCodeAt(0)));
  const heap = new Uint8Array(memory.buffer);
  let tables = 0;
  return {
    kernels: new WebAssembly.Instance(module, { env: { memory } }).exports as unknown as Kernels,
    cast: new Block(heap, region(0)),
    left: new Block(heap, region(2)),
    right: new Block(heap, region(4)),
    spare: new Float32Array(memory.buffer, region(6), BLOCK_ELEMENTS * 2),
    results: new Float64Array(memory.buffer, 0, 8),
    keepTable(values) {
      const address = ++tables * 1024;
      new Float32Array(memory.buffer, address, 256).set(values);
      return address;
    },
  };
}
