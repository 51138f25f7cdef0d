import { type Input, type Read, readFrom } from "./read.ts";
import type { Grid, GridAxis } from "./region.ts";

/** A gap below a page is read along with its neighbours: that costs less than a system call, and no extra page. */
export const MAX_GAP_BYTES = 4096;
const WINDOW_BYTES = 2 ** 18;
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

/** Windows that are not in use. There can be more than one, since an input may itself be gathered. */
const windows: Area[] = [];
let tile: Area | undefined;

function areaOf(bytes: Uint8Array): Area {
  return { bytes, words: new DataView(bytes.buffer, bytes.byteOffset, bytes.length) };
}

/** Presents the runs of `grid` as one sequence of bytes. */
export function gathered(input: Input, grid: Grid): Read {
  const top = grid.axes.reduceRight<Level | undefined>((inner, axis) => levelOf(axis, inner, grid.runBytes), undefined);
  const source = typeof input === "function" ? input : areaOf(input);

  /** Writes `count` whole items of `level`, the first of which is at `from`. */
  function items(level: Level, from: number, count: number, target: Area, at: number): void {
    const { strideBytes, itemBytes, low, high, inner } = level;
    if (typeof source !== "function") return copyItems(level, source, from, count, target, at);
    const batch = level.dense ? Math.floor((WINDOW_BYTES - (high - low)) / (Math.abs(strideBytes) || 1)) + 1 : 0;
    for (let done = 0; done < count; done += Math.max(1, batch)) {
      const start = from + done * strideBytes, to = at + done * itemBytes;
      if (batch > 1) {
        const taken = Math.min(batch, count - done), reach = (taken - 1) * strideBytes;
        const first = start + low + Math.min(0, reach);
        const window = windows.pop() ?? areaOf(new Uint8Array(WINDOW_BYTES));
        source(window.bytes.subarray(0, high - low + Math.abs(reach)), first);
        if (inner || strideBytes < itemBytes || itemBytes < SHORT_RUN_BYTES) {
          copyItems(level, window, start - first, taken, target, to);
        } else {
          // Closing the gaps in place makes no view per run, which would keep the collector busy.
          const { bytes } = window;
          for (let i = 1; i < taken; i++) bytes.copyWithin(i * itemBytes, i * strideBytes, i * strideBytes + itemBytes);
          target.bytes.set(bytes.subarray(0, taken * itemBytes), to);
        }
        windows.push(window);
      } else if (inner) items(inner, start, inner.count, target, to);
      else source(target.bytes.subarray(to, to + itemBytes), start);
    }
  }

  /** Writes the output bytes from `start` to `end` of `level`, which need not be whole items. */
  function range(level: Level | undefined, from: number, start: number, end: number, target: Area, at: number): void {
    if (!level) return readFrom(input, target.bytes.subarray(at, at + end - start), from + start);
    const { itemBytes, strideBytes, inner } = level;
    while (start < end) {
      const index = Math.floor(start / itemBytes), skip = start % itemBytes;
      const whole = skip === 0 ? Math.floor((end - start) / itemBytes) : 0;
      const length = whole > 0 ? whole * itemBytes : Math.min(itemBytes - skip, end - start);
      if (whole > 0) items(level, from + index * strideBytes, whole, target, at);
      else range(inner, from + index * strideBytes, skip, skip + length, target, at);
      start += length;
      at += length;
    }
  }

  return (target, byteOffset) => range(top, grid.byteOffset, byteOffset, byteOffset + target.length, areaOf(target), 0);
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
