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

/** The region that holds all of `shape`. */
export function wholeRegion(shape: readonly number[]): Region {
  return shape.map((count) => ({ start: 0, step: 1, count, dropped: false }));
}

/** The shape of the tensor that `region` gives. */
export function shapeOf(region: Region): number[] {
  const shape: number[] = [];
  for (let axis = 0; axis < region.length; axis++) if (!region[axis].dropped) shape.push(region[axis].count);
  // An array that has grown by `push` has spare capacity, and its copy has none. With a million tensors, that matters.
  return shape.slice();
}

/** The region that `specs` take from the leading axes of `shape`. */
export function regionOfSpecs(shape: readonly number[], specs: readonly SliceSpec[]): Region {
  if (!Array.isArray(specs)) throw new UsageError("A slice must be an array with one member per axis.");
  if (specs.length > shape.length) {
    throw new UsageRangeError(`Cannot slice ${specs.length} axes of the shape ${formatShape(shape)}.`);
  }
  return shape.map((length, axis) => resolve(specs[axis] ?? null, length, axis));
}

/** The region that taking `outer` and then `inner` from the result amounts to. */
export function composeRegions(outer: Region, inner: Region): Region {
  let axis = 0;
  return outer.map((span) => {
    if (span.dropped) return span;
    const { start, step, count, dropped } = inner[axis++];
    return { start: span.start + start * span.step, step: count > 1 ? span.step * step : 1, count, dropped };
  });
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
  const start = clamp(range[0], step > 0 ? low : high);
  const end = clamp(range[1], step > 0 ? high : low);
  const count = Math.max(0, Math.ceil((end - start) / step));
  return { start, step: count > 1 ? step : 1, count, dropped: false };
}
