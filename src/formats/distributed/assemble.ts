// Joins the parts of a tensor that several ranks have saved into one expression.
import type { Resolved, Source } from "../../engine/source.ts";
import { alignmentOf } from "../../format/dtype.ts";
import { Fault } from "../../format/errors.ts";
import { byteLengthOf, type Description, elementCount } from "../../format/shape.ts";
import { formatShape, quote } from "../../format/text.ts";
import { type Bytes, bytesAt, concatOf } from "../../tensor/expression.ts";
import { LIMITS, overLimit } from "../faults.ts";

/** A rectangular part of a tensor. */
export interface Fragment {
  /** The index of its first element in the whole tensor. */
  readonly offsets: readonly number[];
  readonly expression: Resolved;
  /** The file that holds it. */
  readonly file: string;
}

/** The tensor that the fragments make up. Its name is for messages. */
export interface GlobalTensor extends Description {
  readonly name: string;
}

/** A half-open range of indices along each axis. */
interface IndexBounds {
  readonly low: readonly number[];
  readonly high: readonly number[];
}

/** The fault for parts that do not make up their tensor. `detail` follows the tensor's name in the message. */
export function partsMismatch({ name }: Pick<GlobalTensor, "name">, detail: string): Fault {
  return new Fault(
    "corrupt-checkpoint",
    `the tensor ${quote(name)} ${detail}. Check that the folder has the files of every rank, and of one save only.`,
    name,
  );
}

/** A tensor with no elements. */
function emptyOf({ dtype, shape }: Description): Resolved {
  return bytesAt(new Uint8Array(), 0, { dtype, shape, byteLength: 0 });
}

/** Joins fragments that cover `whole` exactly once. Throws a `Fault` that names a gap or an overlap. */
export function assemble(whole: GlobalTensor, fragments: readonly Fragment[]): Resolved {
  const { dtype, shape } = whole;
  const filled = fragments.filter(({ expression }) => expression.byteLength > 0);
  for (const fragment of filled) {
    const { expression: part, offsets, file } = fragment;
    const fits = part.shape.length === shape.length && offsets.length === shape.length &&
      boundsOf(fragment).high.every((end, axis) => end <= shape[axis]);
    if (fits && part.dtype === dtype) continue;
    const found = `${part.dtype} ${formatShape(part.shape)} at ${formatShape(offsets)}`;
    throw partsMismatch(whole, `is ${dtype} ${formatShape(shape)}, but its part in ${quote(file)} is ${found}`);
  }
  if (shape.includes(0)) return emptyOf(whole);
  return cover(whole, filled, { low: shape.map(() => 0), high: shape }, 0);
}

function boundsOf({ offsets, expression }: Fragment): IndexBounds {
  return { low: offsets, high: offsets.map((start, axis) => start + expression.shape[axis]) };
}

function formatBounds({ low, high }: IndexBounds): string {
  return `[${low.map((start, axis) => `${start}:${high[axis]}`).join(", ")}]`;
}

/**
 * Builds the expression for `box`. It splits the box into slabs along the first axis where that cuts no fragment, and
 * recurses into each slab.
 */
function cover(whole: GlobalTensor, fragments: readonly Fragment[], box: IndexBounds, depth: number): Resolved {
  if (fragments.length === 0) throw partsMismatch(whole, `has a gap: no file holds ${formatBounds(box)}`);
  if (depth > LIMITS.cuts) throw overLimit("cuts within cuts of one tensor", LIMITS.cuts);
  for (let axis = 0; axis < box.low.length; axis++) {
    const slabs = slabsOf(fragments, axis, box);
    if (slabs.length === 1) continue;
    const parts = slabs.map(({ start, end, members }) =>
      cover(whole, members, { low: box.low.with(axis, start), high: box.high.with(axis, end) }, depth + 1)
    );
    return concatOf(parts, axis);
  }
  if (fragments.length === 1) return fragments[0].expression;
  const [first, ...rest] = fragments;
  const { low, high } = boundsOf(first);
  const other = rest.find((fragment) => {
    const { low: starts, high: ends } = boundsOf(fragment);
    return low.every((start, axis) => start < ends[axis] && starts[axis] < high[axis]);
  });
  throw partsMismatch(
    whole,
    other
      ? `has an overlap: ${quote(first.file)} holds ${formatBounds(boundsOf(first))}, and ${quote(other.file)} holds ` +
        formatBounds(boundsOf(other))
      : `has parts in ${formatBounds(box)} that form no grid`,
  );
}

/** Splits the bounds along `axis` wherever that cuts no fragment. A gap becomes a slab with no members. */
function slabsOf(
  fragments: readonly Fragment[],
  axis: number,
  { low, high }: IndexBounds,
): { start: number; end: number; members: Fragment[] }[] {
  const slabs: { start: number; end: number; members: Fragment[] }[] = [];
  let reach = low[axis];
  for (const fragment of fragments.toSorted((a, b) => a.offsets[axis] - b.offsets[axis])) {
    const start = fragment.offsets[axis];
    if (start > reach) slabs.push({ start: reach, end: start, members: [] });
    if (start >= reach) slabs.push({ start, end: start, members: [] });
    slabs.at(-1)!.members.push(fragment);
    reach = Math.max(reach, start + fragment.expression.shape[axis]);
    slabs.at(-1)!.end = reach;
  }
  if (reach < high[axis]) slabs.push({ start: reach, end: high[axis], members: [] });
  return slabs;
}

/**
 * A tensor whose row-major elements are those of `runs`, one after another. A row that spans two runs is concatenated
 * along the next axis, so every leaf stays rectangular and the result can be sliced.
 */
export function fromRuns({ dtype, shape }: Description, runs: readonly Bytes<Source>[]): Resolved {
  if (shape.includes(0)) return emptyOf({ dtype, shape });
  const filled = runs.filter(({ byteLength }) => byteLength > 0);
  let index = 0;
  let used = 0;
  const take = (part: readonly number[]): Resolved => {
    const { source, byteOffset, byteLength: all } = filled[index];
    const byteLength = byteLengthOf(dtype, part);
    const leaf = bytesAt(source, byteOffset + used, { dtype, shape: part, byteLength });
    used += byteLength;
    if (used === all) {
      index++;
      used = 0;
    }
    return leaf;
  };
  const build = (within: readonly number[], axis: number): Resolved => {
    const itemBytes = elementCount(shape.slice(axis + 1)) * alignmentOf(dtype);
    const parts: Resolved[] = [];
    for (let done = 0; done < shape[axis];) {
      const count = Math.min(shape[axis] - done, Math.floor((filled[index].byteLength - used) / itemBytes));
      parts.push(count > 0 ? take(within.with(axis, count)) : build(within.with(axis, 1), axis + 1));
      done += count || 1;
    }
    return concatOf(parts, axis);
  };
  return shape.length === 0 ? take(shape) : build(shape, 0);
}
