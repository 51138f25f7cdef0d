// Leaves whose elements are not contiguous: slices, and tensors that a checkpoint stores transposed or expanded.
import { FACTS } from "../format/dtype.ts";
import type { Form } from "../format/entries.ts";
import { UsageRangeError } from "../format/errors.ts";
import { formatShape } from "../format/text.ts";
import { type Bytes, bytesAt, formOf } from "./expression.ts";
import type { Region } from "./region.ts";

/** Items at equal distances. */
export interface GridAxis {
  readonly count: number;
  readonly strideBytes: number;
}

/** Where a tensor's bytes lie: runs of equal length, repeated along `axes`, outermost first. */
export interface Grid {
  readonly byteOffset: number;
  readonly runBytes: number;
  /** Empty if the tensor is contiguous. */
  readonly axes: readonly GridAxis[];
}

type Layout = Omit<Bytes<unknown>, "source">;

/** The strides of contiguous elements of `elementSize` whose axes lie in `order`, outermost first. */
export function denseStrides(shape: readonly number[], elementSize: number, order?: readonly number[]): number[] {
  const strides = shape.map(() => 0);
  for (let i = (order ?? shape).length - 1, stride = elementSize; i >= 0; i--) {
    const axis = order?.[i] ?? i;
    stride = (strides[axis] = stride) * shape[axis];
  }
  return strides;
}

/** The bytes of a leaf in as few and as long runs as possible. */
export function gridOf({ dtype, shape, strides, byteOffset, byteLength }: Layout): Grid {
  if (!strides || byteLength === 0) return { byteOffset, runBytes: byteLength, axes: [] };
  return gridOfAxes(byteOffset, FACTS[dtype].bits / 8, shape.map((count, i) => ({ count, strideBytes: strides[i] })));
}

/** The grid of items of `itemBytes` that lie along `all` axes, outermost first. Axes that continue each other become one. */
export function gridOfAxes(byteOffset: number, itemBytes: number, all: readonly GridAxis[]): Grid {
  const axes: { count: number; strideBytes: number }[] = [];
  let runBytes = itemBytes;
  for (let axis = all.length - 1; axis >= 0; axis--) {
    const { count, strideBytes } = all[axis], inner = axes.at(0);
    if (count === 1) continue;
    if (!inner && strideBytes === runBytes) runBytes *= count;
    else if (inner && strideBytes === inner.strideBytes * inner.count) inner.count *= count;
    else axes.unshift({ count, strideBytes });
  }
  return { byteOffset, runBytes, axes };
}

/** `leaf`, without its strides if they say that it is contiguous. */
export function compact<Source>(leaf: Bytes<Source>): Bytes<Source> {
  return gridOf(leaf).axes.length === 0 ? bytesAt(leaf.source, leaf.byteOffset, leaf) : leaf;
}

/** `region` of a leaf. */
export function sliceBytes<Source>(leaf: Bytes<Source>, region: Region): Bytes<Source> {
  const all = leaf.strides ?? denseStrides(leaf.shape, FACTS[leaf.dtype].bits / 8), strides: number[] = [];
  const { dtype, shape, byteLength } = formOf(leaf.dtype, region);
  let { byteOffset } = leaf;
  for (let axis = 0; byteLength > 0 && axis < region.length; axis++) {
    byteOffset += region[axis].start * all[axis];
    if (!region[axis].dropped) strides.push(region[axis].step * all[axis]);
  }
  return compact({ dtype, shape, byteLength, source: leaf.source, byteOffset, strides });
}

/** Throws unless `region` of a row-major tensor starts and ends on whole bytes. */
export function checkWholeBytes(form: Form, region: Region): void {
  if (FACTS[form.dtype].bits >= 8) return;
  const { byteOffset, runBytes, axes } = gridOf(sliceBytes(bytesAt(null, 0, form), region));
  if ([byteOffset, runBytes, ...axes.map((axis) => axis.strideBytes)].every(Number.isInteger)) return;
  throw new UsageRangeError(
    `Cannot slice ${form.dtype} ${formatShape(form.shape)} inside a byte. Move the bounds to whole bytes.`,
  );
}
