// Reading the runs of a grid in order. Where they lie close together, a window of the input is loaded and the runs are
// copied out of it; elsewhere each run is loaded by itself.
import type { ScratchBlock } from "./allocator.ts";
import type { Grid, Range } from "./expression.ts";
import { BLOCK_BYTES, type HeapLoader, type Load } from "./load.ts";
import { workspace } from "./workspace.ts";

/** A gap below a page is read along with its neighbours: that costs less than a system call, and no extra page. */
export const MAX_GAP_BYTES = 4096;
/** The same for bytes in memory, where a run by itself costs only a view. */
const MAX_MEMORY_GAP_BYTES = 1024;

/** One axis of a grid, with what lies under each of its indices. */
export interface Level {
  readonly count: number;
  readonly strideBytes: number;
  /** Bytes of output. */
  readonly itemBytes: number;
  /** The input that they come from, relative to the first byte's offset. */
  readonly low: number;
  readonly high: number;
  /** Whether no gap within or between items is worth skipping. */
  readonly isDense: boolean;
  readonly inner: Level | undefined;
}

/** Takes the parts of a range of a grid, in order. `from` is an offset in the input, and `to` a place in the output. */
export interface Walker {
  /** A run, or a part of one. */
  run(to: number, from: number, byteLength: number): void;
  /** `count` whole items of `level`. */
  items(level: Level, from: number, count: number, to: number): void;
}

/** The outermost level of a grid, or none if it is one run. */
export function levelsOf({ axes, runBytes }: Grid, maxGapBytes: number): Level | undefined {
  let inner: Level | undefined;
  for (let axis = axes.length - 1; axis >= 0; axis--) {
    const { count, strideBytes } = axes[axis];
    const reach: number = inner ? (inner.count - 1) * inner.strideBytes : 0;
    const low: number = (inner?.low ?? 0) + Math.min(0, reach);
    const high: number = (inner?.high ?? runBytes) + Math.max(0, reach);
    const isDense: boolean = (inner?.isDense ?? true) && Math.abs(strideBytes) - (high - low) < maxGapBytes;
    inner = {
      count,
      strideBytes,
      itemBytes: inner ? inner.count * inner.itemBytes : runBytes,
      low,
      high,
      isDense,
      inner,
    };
  }
  return inner;
}

/** Walks the output of `level` from `start` to `end`, which need not be whole items. */
export function walkGrid(
  level: Level | undefined,
  from: number,
  start: number,
  end: number,
  to: number,
  walker: Walker,
): void {
  if (!level) return walker.run(to, from + start, end - start);
  const { itemBytes, strideBytes, inner } = level;
  while (start < end) {
    const item = from + Math.floor(start / itemBytes) * strideBytes;
    const skip = start % itemBytes;
    const whole = skip === 0 ? Math.floor((end - start) / itemBytes) : 0;
    const length = whole > 0 ? whole * itemBytes : Math.min(itemBytes - skip, end - start);
    if (whole > 0) walker.items(level, item, whole, to);
    else walkGrid(inner, item, skip, skip + length, to, walker);
    start += length;
    to += length;
  }
}

/** A walker that loads dense items a window at a time, to `windowAt`, and has `copy` pick them out of the heap there. */
function windowed(load: Load, copy: Walker["items"], windowAt: number): Walker {
  function items(level: Level, from: number, count: number, to: number): void {
    const { strideBytes, itemBytes, low, high, inner } = level;
    const batch = level.isDense ? Math.floor((BLOCK_BYTES - (high - low)) / (Math.abs(strideBytes) || 1)) + 1 : 0;
    if (batch > 1) {
      for (let done = 0; done < count; done += batch) {
        const taken = Math.min(batch, count - done);
        const reach = (taken - 1) * strideBytes;
        const lead = low + Math.min(0, reach);
        load(windowAt, from + done * strideBytes + lead, high - low + Math.abs(reach));
        copy(level, windowAt - lead, taken, to + done * itemBytes);
      }
    } else if (inner) {
      for (let i = 0; i < count; i++) items(inner, from + i * strideBytes, inner.count, to + i * itemBytes);
    } else for (let i = 0; i < count; i++) load(to + i * itemBytes, from + i * strideBytes, itemBytes);
  }
  return { run: load, items };
}

/** Copies whole items of `level` within the heap. */
export function copyItems(level: Level, from: number, count: number, to: number): void {
  const { strideBytes, itemBytes, inner } = level;
  const { kernels } = workspace();
  if (!inner) kernels.gather(from, to, count, strideBytes, itemBytes);
  else if (!inner.inner && strideBytes === inner.itemBytes) {
    kernels.transpose(from, to, count, inner.count, inner.strideBytes, strideBytes);
  } else for (let i = 0; i < count; i++) copyItems(inner, from + i * strideBytes, inner.count, to + i * itemBytes);
}

/** Calls `visit` with each range of the input that `gathered` reads for `range`. */
export function gatherNeeds(grid: Grid, { start, end }: Range, visit: (start: number, end: number) => void): void {
  const walker = windowed((_, from, byteLength) => visit(from, from + byteLength), () => {}, 0);
  walkGrid(levelsOf(grid, MAX_GAP_BYTES), grid.byteOffset, start, end, 0, walker);
}

/** Loads the runs of `grid` as one sequence of bytes. `window` holds a block, outside the footprint of `input`. */
export function gathered(
  input: Load,
  grid: Grid,
  { window, isInMemory }: { window: ScratchBlock; isInMemory?: boolean },
): HeapLoader {
  const top = levelsOf(grid, isInMemory ? MAX_MEMORY_GAP_BYTES : MAX_GAP_BYTES);
  const walker = windowed(input, copyItems, window.address);
  return {
    load: (address, start, byteLength) => walkGrid(top, grid.byteOffset, start, start + byteLength, address, walker),
    scratchEnd: window.scratchEnd,
  };
}
