import { BLOCK_BYTES, workspace } from "./block.ts";
import type { Grid, GridAxis, Range } from "./expression.ts";
import { detached, type Input, type Read, readFrom } from "./read.ts";

/** A gap below a page is read along with its neighbours: that costs less than a system call, and no extra page. */
export const MAX_GAP_BYTES = 4096;
/** The least run that the kernel copies. */
const VECTOR_BYTES = 16;
/** Below this, a loop beats making a view for `set`. */
const SHORT_RUN_BYTES = 96;

/** A transposition goes through tiles that are long in the direction in which they are read. */
const TILE_ROWS = 1000, TILE_COLUMNS = 64, MAX_TILED_BYTES = 8;

/** One axis of a grid, with what lies under each of its indices. */
interface Level {
  readonly count: number;
  readonly strideBytes: number;
  /** Bytes of output. */
  readonly itemBytes: number;
  /** The input that they come from, relative to the first byte's offset. */
  readonly low: number;
  readonly high: number;
  /** Whether no gap within or between items is worth skipping. */
  readonly dense: boolean;
  readonly inner: Level | undefined;
}

/** Bytes in memory, with a second view for moving words at any alignment. */
interface Area {
  readonly bytes: Uint8Array;
  readonly words: DataView;
}

let tile: Area | undefined;

function areaOf(bytes: Uint8Array): Area {
  return { bytes, words: new DataView(bytes.buffer, bytes.byteOffset, bytes.length) };
}

/** Takes the parts of a range of a grid, in order. `from` is an offset in the input, and `at` one in the output. */
interface Walker {
  /** Whether items must be taken in windows, or else run by run. Bytes in memory need neither. */
  readonly isWindowed: boolean;
  run(from: number, byteLength: number, at: number): void;
  /** Whole items of `level`, with the range of the input that holds them. */
  items(level: Level, from: number, count: number, at: number, window: Range): void;
}

function topLevelOf({ axes, runBytes }: Grid): Level | undefined {
  return axes.reduceRight<Level | undefined>((inner, axis) => levelOf(axis, inner, runBytes), undefined);
}

function walkItems(level: Level, from: number, count: number, at: number, walker: Walker): void {
  const { strideBytes, itemBytes, low, high, inner } = level;
  const fitting = level.dense ? Math.floor((BLOCK_BYTES - (high - low)) / (Math.abs(strideBytes) || 1)) + 1 : 0;
  const batch = walker.isWindowed ? fitting : Infinity;
  for (let done = 0; done < count; done += Math.max(1, batch)) {
    const start = from + done * strideBytes, to = at + done * itemBytes;
    if (batch > 1) {
      const taken = Math.min(batch, count - done), reach = (taken - 1) * strideBytes;
      const window = { start: start + low + Math.min(0, reach), end: start + high + Math.max(0, reach) };
      walker.items(level, start, taken, to, window);
    } else if (inner) walkItems(inner, start, inner.count, to, walker);
    else walker.run(start, itemBytes, to);
  }
}

/** Walks a range of the output of `level`, which need not be whole items. */
function walk(level: Level | undefined, from: number, { start, end }: Range, at: number, walker: Walker): void {
  if (!level) return walker.run(from + start, end - start, at);
  const { itemBytes, strideBytes, inner } = level;
  while (start < end) {
    const item = from + Math.floor(start / itemBytes) * strideBytes, skip = start % itemBytes;
    const whole = skip === 0 ? Math.floor((end - start) / itemBytes) : 0;
    const length = whole > 0 ? whole * itemBytes : Math.min(itemBytes - skip, end - start);
    if (whole > 0) walkItems(level, item, whole, at, walker);
    else walk(inner, item, { start: skip, end: skip + length }, at, walker);
    start += length;
    at += length;
  }
}

/** Calls `visit` with each range of the input that `gathered` reads for `range`. */
export function gatherNeeds(grid: Grid, range: Range, visit: (start: number, end: number) => void): void {
  walk(topLevelOf(grid), grid.byteOffset, range, 0, {
    isWindowed: true,
    run: (from, byteLength) => visit(from, from + byteLength),
    items: (_level, _from, _count, _at, { start, end }) => visit(start, end),
  });
}

/** Presents the runs of `grid` as one sequence of bytes. */
export function gathered(input: Input, grid: Grid): Read {
  const top = topLevelOf(grid), memory = typeof input === "function" ? undefined : areaOf(input);
  return (bytes, start) => {
    const target = areaOf(bytes);
    walk(top, grid.byteOffset, { start, end: start + bytes.length }, 0, {
      isWindowed: !memory,
      run: (from, byteLength, at) => readFrom(input, bytes.subarray(at, at + byteLength), from),
      items(level, from, count, at, window) {
        if (memory && window.end > memory.bytes.length) throw detached();
        if (memory) return copyItems(level, memory, from, count, target, at);
        const { takeBlock, giveBack } = workspace(), block = takeBlock();
        try {
          const loaded = block.view(0, window.end - window.start);
          readFrom(input, loaded, window.start);
          copyFromWindow(level, loaded, from - window.start, count, target, at);
        } finally {
          giveBack(block);
        }
      },
    });
  };
}

/** The kernel makes no view for each run, which would keep the garbage collector busy. */
function copyFromWindow(level: Level, window: Uint8Array, from: number, count: number, target: Area, at: number): void {
  const { kernels, heap, spare } = workspace(), { strideBytes, itemBytes, inner } = level, { bytes } = target;
  const byteLength = count * itemBytes, inHeap = bytes.buffer === heap.buffer;
  if (inner || itemBytes < VECTOR_BYTES || byteLength > BLOCK_BYTES) {
    return copyItems(level, areaOf(window), from, count, target, at);
  }
  const to = inHeap ? bytes.byteOffset + at : spare.byteOffset;
  kernels.gather(window.byteOffset + from, to, count, strideBytes, itemBytes);
  if (!inHeap) bytes.set(heap.subarray(to, to + byteLength), at);
}

function levelOf({ count, strideBytes }: GridAxis, inner: Level | undefined, runBytes: number): Level {
  const reach = inner ? (inner.count - 1) * inner.strideBytes : 0;
  const low = (inner?.low ?? 0) + Math.min(0, reach), high = (inner?.high ?? runBytes) + Math.max(0, reach);
  const dense = (inner?.dense ?? true) && Math.abs(strideBytes) - (high - low) < MAX_GAP_BYTES;
  return { count, strideBytes, itemBytes: inner ? inner.count * inner.itemBytes : runBytes, low, high, dense, inner };
}

function copyItems(level: Level, source: Area, from: number, count: number, target: Area, at: number): void {
  const { strideBytes, itemBytes, inner } = level;
  if (!inner) return copyRuns(level, source, from, count, target, at);
  const transposes = !inner.inner && strideBytes === inner.itemBytes && strideBytes <= MAX_TILED_BYTES;
  if (transposes && count > 1) return transpose(inner, source, from, count, target, at);
  for (let i = 0; i < count; i++) {
    copyItems(inner, source, from + i * strideBytes, inner.count, target, at + i * itemBytes);
  }
}

/** Walking down a column of a matrix would miss the cache at every step, since its rows are often a power of two apart. */
function transpose(columns: Level, source: Area, from: number, rows: number, target: Area, at: number): void {
  const { count, strideBytes, itemBytes } = columns;
  tile ??= areaOf(new Uint8Array(TILE_ROWS * TILE_COLUMNS * MAX_TILED_BYTES));
  for (let row = 0; row < rows; row += TILE_ROWS) {
    const height = Math.min(TILE_ROWS, rows - row);
    const fetch = { strideBytes, itemBytes: height * itemBytes },
      spread = { strideBytes: height * itemBytes, itemBytes };
    for (let column = 0; column < count; column += TILE_COLUMNS) {
      const width = Math.min(TILE_COLUMNS, count - column);
      copyRuns(fetch, source, from + row * itemBytes + column * strideBytes, width, tile, 0);
      const start = at + (row * count + column) * itemBytes;
      if (itemBytes === 2 && (target.bytes.byteOffset + start) % 2 === 0) {
        const { buffer, byteOffset } = target.bytes;
        spreadHalves(new Uint16Array(buffer, byteOffset + start, (height - 1) * count + width), count, height, width);
        continue;
      }
      for (let i = 0; i < height; i++) {
        copyRuns(spread, tile, i * itemBytes, width, target, start + i * count * itemBytes);
      }
    }
  }
}

/** Writes out a tile of 16-bit values, the usual case, in a loop that the engines compile to plain moves. */
function spreadHalves(target: Uint16Array, rowLength: number, height: number, width: number): void {
  const halves = new Uint16Array(tile!.bytes.buffer);
  for (let row = 0; row < height; row++) {
    for (let column = 0, to = row * rowLength, from = row; column < width; column++, from += height) {
      target[to++] = halves[from];
    }
  }
}

function copyRuns(
  { strideBytes, itemBytes }: Pick<Level, "strideBytes" | "itemBytes">,
  source: Area,
  from: number,
  count: number,
  target: Area,
  at: number,
): void {
  const input = source.words, output = target.words, end = at + count * itemBytes;
  if (itemBytes === 2) {
    for (; at < end; at += 2, from += strideBytes) output.setUint16(at, input.getUint16(from, true), true);
  } else if (itemBytes === 4) {
    for (; at < end; at += 4, from += strideBytes) output.setInt32(at, input.getInt32(from, true), true);
  } else if (itemBytes >= SHORT_RUN_BYTES) {
    const { buffer, byteOffset } = source.bytes;
    for (; at < end; at += itemBytes, from += strideBytes) {
      target.bytes.set(new Uint8Array(buffer, byteOffset + from, itemBytes), at);
    }
  } else {
    for (; at < end; at += itemBytes, from += strideBytes) {
      let i = 0;
      for (; i + 4 <= itemBytes; i += 4) output.setInt32(at + i, input.getInt32(from + i, true), true);
      for (; i < itemBytes; i++) output.setUint8(at + i, input.getUint8(from + i));
    }
  }
}
