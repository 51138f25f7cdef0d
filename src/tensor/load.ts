// Moving bytes into the heap, through conversion kernels, and out again.
import type { Allocator, Footprint } from "./allocator.ts";
import { detached, type Input } from "./read.ts";
import { type Step, workspace } from "./workspace.ts";

/** The elements that several kernels in a row work on at a time: few enough to stay in the processor's cache. */
export const BLOCK_ELEMENTS = 32768;
/**
 * The bytes that a single kernel works on at a time. With smaller blocks, the JavaScript around the kernel would run often
 * enough to be compiled, which takes longer than a small job does.
 */
export const BLOCK_BYTES = 2 ** 19;
/** Kernels run on to a multiple of 16 elements, each of up to 8 bytes. */
const OVERRUN_BYTES = 128;
/** What the kernel `bf16ToF16` needs beside its input and its output. */
const SPARE_BYTES_PER_ELEMENT = 7;

/**
 * Writes a range of some sequence of bytes to an `address` of the heap. It may overwrite the 128 bytes after that, because
 * kernels run on. So memory is filled in ascending order, and ends in padding.
 */
export type Load = (address: number, byteOffset: number, byteLength: number) => void;

/** A way to load some bytes. The address that it is given must lie outside its footprint. */
export interface HeapLoader extends Footprint {
  readonly load: Load;
}

/** Two blocks that a conversion goes back and forth between, and one for a kernel's own use. */
export interface Frame extends Footprint {
  readonly first: number;
  readonly second: number;
  readonly spare: number;
}

/** A frame for so many elements of up to `elementBytes`. Its two blocks stay intact while `others` run. */
export function allocateFrame(
  allocator: Allocator,
  { elements, elementBytes = 8 }: { elements: number; elementBytes?: number },
  others: readonly Footprint[],
): Frame {
  const spare = allocator.scratch(elements * SPARE_BYTES_PER_ELEMENT);
  const first = allocator.scratch(elements * elementBytes, others.concat(spare));
  const second = allocator.scratch(elements * elementBytes, [first]);
  return { first: first.address, second: second.address, spare: spare.address, scratchEnd: second.scratchEnd };
}

/** Loads `input` into the heap as it is. */
export function loaderOf(input: Input): HeapLoader {
  return { load: loadOf(input), scratchEnd: 0 };
}

function loadOf(input: Input): Load {
  const { heap } = workspace();
  if (typeof input === "function") {
    return input.loadInto?.(heap) ??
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
  const end = address + byteLength;
  if (byteLength % OVERRUN_BYTES > 0) workspace().heap.fill(0, end, end + OVERRUN_BYTES);
}

/**
 * Applies `steps` to the `count` elements in the first block of `frame`. The last step writes at `end` if that is given.
 * Returns where the result is, or -1 if a value was out of range.
 */
export function runSteps(steps: readonly Step[], frame: Frame, count: number, end?: number): number {
  let from = frame.first;
  for (let i = 0; i < steps.length; i++) {
    const other = i % 2 === 0 ? frame.second : frame.first;
    const to = i === steps.length - 1 && end !== undefined ? end : other;
    if (steps[i](from, to, Math.ceil(count / 16) * 16, frame.spare)) return -1;
    from = to;
  }
  return from;
}

/** A way to fill arrays with what `loader` gives: in place if they lie in the heap, and else block by block. */
export function readerOf(loader: HeapLoader, allocator: Allocator): (target: Uint8Array, byteOffset: number) => void {
  const { heap } = workspace();
  const { load } = loader;
  const step = BLOCK_BYTES / 2;
  const { address } = allocator.scratch(step, [loader]);
  return (target, byteOffset) => {
    const { length } = target;
    // Asking a small array for its buffer would move it out of the JavaScript heap, which takes longer than the work.
    if (length > BLOCK_ELEMENTS && target.buffer === heap.buffer) return load(target.byteOffset, byteOffset, length);
    for (let done = 0; done < length; done += step) {
      const byteLength = Math.min(step, length - done);
      load(address, byteOffset + done, byteLength);

      target.set(workspace().viewOf(address, byteLength), done);
    }
  };
}
