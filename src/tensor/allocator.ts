// The layout of the heap for one computation. It is planned from the expression before anything is read:
//
//     constants | scratch, growing up ->      <- kept blocks, growing down |
//
// A scratch block holds nothing between two loads, so the blocks of operations that never run at the same time overlap.
// A kept block belongs to one operation, which can cache in it.
import { roundUp } from "../format/shape.ts";
import { HEAP_START, withLargerWorkspace, workspace } from "./workspace.ts";

/** Kernels run on past their last element, and `lookUp` builds its byte planes after its table. */
const PADDING_BYTES = 256;
/** Blocks are whole pages long, so that all start at the same offset in a page as `HEAP_START`. */
const PAGE_BYTES = 4096;

/** Something that overwrites scratch memory while it runs. */
export interface Footprint {
  /** It writes to no scratch memory from this address on. */
  readonly scratchEnd: number;
}

/** A block of scratch memory. */
export interface ScratchBlock extends Footprint {
  readonly address: number;
}

/** A kept block, with a note of what is cached in it. */
export interface KeptBlock<Content> {
  readonly address: number;
  /** Its owner sets this. The allocator clears it when the memory goes to another owner. */
  holds: Content | undefined;
}

/** Gives out addresses. It touches no memory, so it also measures a computation that would not fit. */
export class Allocator {
  readonly #scratchStart: number;
  readonly #heapEnd: number;
  readonly #slots: KeptBlock<unknown>[] = [];
  #scratchEnd: number;
  #keptStart: number;

  /** It allocates between the blocks of `outer`, a computation that is still running. */
  constructor(outer?: Allocator) {
    this.#scratchStart = outer ? outer.#scratchEnd : HEAP_START;
    this.#heapEnd = outer ? outer.#keptStart : workspace().heap.length - PAGE_BYTES + HEAP_START % PAGE_BYTES;
    this.#scratchEnd = this.#scratchStart;
    this.#keptStart = this.#heapEnd;
  }

  /** The size of the kept blocks. */
  get keptBytes(): number {
    return this.#heapEnd - this.#keptStart;
  }

  /** The length of a heap that holds all blocks. */
  get requiredBytes(): number {
    return workspace().heap.length + this.#scratchEnd - this.#keptStart;
  }

  /** A block that stays intact while any of `others` runs or is written to. */
  scratch(byteLength: number, others?: readonly Footprint[]): ScratchBlock {
    const address = others ? Math.max(this.#scratchStart, scratchEndOf(others)) : this.#scratchStart;
    const scratchEnd = address + roundUp(byteLength + PADDING_BYTES, PAGE_BYTES);
    this.#scratchEnd = Math.max(this.#scratchEnd, scratchEnd);
    return { address, scratchEnd };
  }

  /** A block that stays intact from one load to the next. */
  keep<Content>(byteLength: number): KeptBlock<Content> {
    this.#keptStart -= roundUp(byteLength + PADDING_BYTES, PAGE_BYTES);
    const slot = { address: this.#keptStart, holds: undefined };
    this.#slots.push(slot);
    return slot;
  }

  /**
   * Calls each of `builders`, and gives all their kept blocks the same memory. That suits operations which are used one
   * after another. `activate` must be called with the number of one before each use of it.
   */
  overlay<T>(builders: readonly (() => T)[]): { built: T[]; activate(index: number): void } {
    const start = this.#keptStart;
    const slotsOfEach: KeptBlock<unknown>[][] = [];
    let lowest = start;
    const built = builders.map((build) => {
      const firstSlot = this.#slots.length;
      this.#keptStart = start;
      const result = build();
      lowest = Math.min(lowest, this.#keptStart);
      slotsOfEach.push(this.#slots.slice(firstSlot));
      return result;
    });
    this.#keptStart = lowest;
    let active = 0;
    function activate(index: number): void {
      if (index === active) return;
      for (const slot of slotsOfEach[active]) slot.holds = undefined;
      active = index;
    }
    return { built, activate };
  }
}

/** The end of the scratch memory that any of `parts` writes to. */
export function scratchEndOf(parts: readonly Footprint[]): number {
  let scratchEnd = 0;
  for (let i = 0; i < parts.length; i++) scratchEnd = Math.max(scratchEnd, parts[i].scratchEnd);
  return scratchEnd;
}

/** Unwinds to the outermost computation, which starts again in a larger heap. */
class HeapTooSmall extends Error {
  readonly requiredBytes: number;

  constructor(requiredBytes: number) {
    super();
    this.requiredBytes = requiredBytes;
  }
}

/** The allocator of the innermost computation that is running. */
let running: Allocator | undefined;

/**
 * Runs a computation in a heap that is large enough. `prepare` allocates and touches no memory, and the function that
 * it returns does the work. Both are called again if a larger heap is needed, also by a computation inside this one.
 */
export function compute<T>(prepare: (allocator: Allocator) => () => T): T {
  const outer = running;
  try {
    const allocator = new Allocator(outer);
    const run = prepare(allocator);
    if (allocator.requiredBytes > workspace().heap.length) throw new HeapTooSmall(allocator.requiredBytes);
    running = allocator;
    return run();
  } catch (error) {
    if (outer || !(error instanceof HeapTooSmall)) throw error;
    running = undefined;
    return withLargerWorkspace(error.requiredBytes, () => compute(prepare));
  } finally {
    running = outer;
  }
}
