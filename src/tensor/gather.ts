import { type Input, type Read, readFrom } from "./read.ts";
import type { Grid, GridAxis } from "./region.ts";

/** A gap below a page is read along with its neighbours: that costs less than a system call, and no extra page. */
export const MAX_GAP_BYTES = 4096;
const WINDOW_BYTES = 2 ** 18;
/** Below this, a loop beats making a view for `set`. */
const SHORT_RUN_BYTES = 96;

/** A transposition goes in strips of this many columns, so that what it reads stays in the cache. */
const STRIP_COLUMNS = 64;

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
        copyItems(level, window, start - first, taken, target, to);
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
  const strip = Math.abs(strideBytes) < Math.abs(inner.strideBytes) ? STRIP_COLUMNS : inner.count;
  for (let first = 0; first < inner.count; first += strip) {
    const columns = Math.min(strip, inner.count - first),
      start = from + first * inner.strideBytes,
      to = at + first * inner.itemBytes;
    for (let i = 0; i < count; i++) {
      copyItems(inner, source, start + i * strideBytes, columns, target, to + i * itemBytes);
    }
  }
}

function copyRuns(
  { strideBytes, itemBytes }: Level,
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
