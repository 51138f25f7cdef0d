import { type Dtype, FACTS } from "../format/dtype.ts";
import { UsageError, UsageRangeError } from "../format/errors.ts";
import { formatShape } from "../format/text.ts";

/**
 * What to take along one axis, as in NumPy: an index, which drops the axis; `null` for all of it; or
 * `[start, end, step]`, where `null` or an absent member means the default. Negative numbers count from the end.
 */
export type SliceSpec = number | null | readonly [start?: number | null, end?: number | null, step?: number | null];

/** The indices that are taken along one axis of a stored tensor. */
export interface Span {
  readonly start: number;
  readonly step: number;
  readonly count: number;
  /** Whether a single index was taken, so that the axis is absent from the result. */
  readonly dropped: boolean;
}

/** A part of a stored tensor: one span for each of its axes. */
export type Region = readonly Span[];

/** Items at equal distances. */
export interface GridAxis {
  readonly count: number;
  readonly strideBytes: number;
}

/** Where a region's bytes lie: runs of equal length, repeated along `axes`, outermost first. */
export interface Grid {
  readonly byteOffset: number;
  readonly runBytes: number;
  /** Empty if the region is contiguous. */
  readonly axes: readonly GridAxis[];
}

/** The region that holds all of `shape`. */
export function wholeRegion(shape: readonly number[]): Region {
  return shape.map((count) => ({ start: 0, step: 1, count, dropped: false }));
}

/** The shape of the tensor that `region` gives. */
export function shapeOf(region: Region): number[] {
  return region.filter((span) => !span.dropped).map((span) => span.count);
}

/** Applies `specs` to the leading axes that `region` still has. */
export function narrowRegion(region: Region, specs: readonly SliceSpec[]): Region {
  if (!Array.isArray(specs)) throw new UsageError("A slice must be an array with one member per axis.");
  let axis = 0;
  const narrowed = region.map((span) => {
    if (span.dropped) return span;
    const { start, step, count, dropped } = resolve(specs[axis] ?? null, span.count, axis++);
    return { start: span.start + start * span.step, step: count > 1 ? span.step * step : 1, count, dropped };
  });
  if (specs.length > axis) {
    throw new UsageRangeError(`Cannot slice ${specs.length} axes of the shape ${formatShape(shapeOf(region))}.`);
  }
  return narrowed;
}

/** Checks an index into `length` items, and counts a negative one from the end. */
export function resolveIndex(index: number, length: number, axis: number): number {
  if (Number.isInteger(index) && index >= -length && index < length) return index < 0 ? index + length : index;
  throw new UsageRangeError(`The index ${index} is not within axis ${axis}, which has length ${length}.`);
}

function resolve(spec: SliceSpec, length: number, axis: number): Span {
  if (typeof spec === "number") return { start: resolveIndex(spec, length, axis), step: 1, count: 1, dropped: true };
  const range = spec ?? [];
  if (!Array.isArray(range) || range.length > 3 || range.some((value) => !Number.isInteger(value ?? 0))) {
    throw new UsageError(`The slice of axis ${axis} must be an index, null, or [start, end, step] in whole numbers.`);
  }
  const step = range[2] ?? 1;
  if (step === 0) throw new UsageRangeError(`The slice of axis ${axis} has a step of 0.`);
  const [low, high] = step > 0 ? [0, length] : [-1, length - 1];
  const clamp = (bound: number | null | undefined, otherwise: number): number =>
    typeof bound === "number" ? Math.min(high, Math.max(low, bound < 0 ? bound + length : bound)) : otherwise;
  const start = clamp(range[0], step > 0 ? low : high), end = clamp(range[1], step > 0 ? high : low);
  return { start, step, count: Math.max(0, Math.ceil((end - start) / step)), dropped: false };
}

/** Finds the bytes of `region` in a row-major tensor, in as few and as long runs as possible. */
export function gridOf(dtype: Dtype, shape: readonly number[], region: Region): Grid {
  if (region.some((span) => span.count === 0)) return { byteOffset: 0, runBytes: 0, axes: [] };
  const elementBytes = FACTS[dtype].bits / 8, all: GridAxis[] = [];
  let byteOffset = 0;
  for (let axis = shape.length - 1, itemBytes = elementBytes; axis >= 0; itemBytes *= shape[axis--]) {
    const { start, step, count } = region[axis];
    byteOffset += start * itemBytes;
    all.push({ count, strideBytes: step * itemBytes });
  }
  const grid = gridOfAxes(byteOffset, elementBytes, all.reverse()), { runBytes, axes } = grid;
  if (![byteOffset, runBytes, ...axes.map((axis) => axis.strideBytes)].every(Number.isInteger)) {
    throw new UsageRangeError(
      `Cannot slice ${dtype} ${formatShape(shape)} inside a byte. Move the bounds to whole bytes.`,
    );
  }
  return grid;
}

/** The grid of elements that lie along `all` axes, outermost first. Axes that continue each other become one. */
export function gridOfAxes(byteOffset: number, elementBytes: number, all: readonly GridAxis[]): Grid {
  const axes: { count: number; strideBytes: number }[] = [];
  let runBytes = elementBytes;
  for (let axis = all.length - 1; axis >= 0; axis--) {
    const { count, strideBytes } = all[axis], inner = axes.at(0);
    if (count === 1) continue;
    if (!inner && strideBytes === runBytes) runBytes *= count;
    else if (inner && strideBytes === inner.strideBytes * inner.count) inner.count *= count;
    else axes.unshift({ count, strideBytes });
  }
  return { byteOffset, runBytes, axes };
}

/** A range of a grid's bytes in order, and the range that they lie in. */
export interface GridSpan {
  readonly start: number;
  end: number;
  low: number;
  high: number;
}

/** Cuts a range of a grid's bytes wherever a gap is too long to read through, or a span has grown too long. */
export function* spansOf(
  { byteOffset, runBytes, axes }: Grid,
  [start, end]: readonly [number, number],
  { maxGapBytes, maxBytes }: { maxGapBytes: number; maxBytes: number },
): Generator<GridSpan> {
  let span: GridSpan | undefined;
  while (start < end) {
    let low = byteOffset + start % runBytes;
    for (let axis = axes.length - 1, run = Math.floor(start / runBytes); axis >= 0; axis--) {
      low += run % axes[axis].count * axes[axis].strideBytes;
      run = Math.floor(run / axes[axis].count);
    }
    const length = Math.min(runBytes - start % runBytes, end - start, maxBytes), high = low + length;
    const near = span && low - span.high <= maxGapBytes && span.low - high <= maxGapBytes;
    if (span && near && Math.max(high, span.high) - Math.min(low, span.low) <= maxBytes) {
      span.low = Math.min(low, span.low);
      span.high = Math.max(high, span.high);
    } else {
      if (span) yield span;
      span = { start, end, low, high };
    }
    span.end = start += length;
  }
  if (span) yield span;
}
