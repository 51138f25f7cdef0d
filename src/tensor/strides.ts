// Leaves whose elements are not contiguous: slices, and tensors that a checkpoint stores transposed or expanded.
import { FACTS } from "../format/dtype.ts";
import type { Form } from "../format/entries.ts";
import { UsageRangeError } from "../format/errors.ts";
import { formatShape } from "../format/text.ts";
import { type Bytes, bytesAt, formOf, type Grid, type GridAxis } from "./expression.ts";
import { MAX_GAP_BYTES } from "./gather.ts";
import type { Region } from "./region.ts";

/** The strides of contiguous elements of `elementSize` whose axes lie in `order`, outermost first. */
export function denseStrides(shape: readonly number[], elementSize: number, order?: readonly number[]): number[] {
  const strides = shape.map(() => 0);
  let stride = elementSize;
  for (let i = (order ?? shape).length - 1; i >= 0; i--) {
    const axis = order?.[i] ?? i;
    strides[axis] = stride;
    stride *= shape[axis];
  }
  return strides;
}

/** The grid of items of `itemBytes` that lie along `all` axes, outermost first. Axes that continue each other become one. */
export function gridOfAxes(byteOffset: number, itemBytes: number, all: readonly GridAxis[]): Grid {
  const axes: { count: number; strideBytes: number }[] = [];
  let runBytes = itemBytes;
  for (let axis = all.length - 1; axis >= 0; axis--) {
    const { count, strideBytes } = all[axis];
    const inner = axes.at(0);
    if (count === 1) continue;
    if (!inner && strideBytes === runBytes) runBytes *= count;
    else if (inner && strideBytes === inner.strideBytes * inner.count) inner.count *= count;
    else axes.unshift({ count, strideBytes });
  }
  return { byteOffset, runBytes, axes };
}

/** Elements that lie `strides` apart along each axis, counted in bytes. */
export function stridedAt<Source>(
  source: Source,
  byteOffset: number,
  form: Form,
  strides: readonly number[],
): Bytes<Source> {
  const { dtype, shape, byteLength } = form;
  if (byteLength === 0) return bytesAt(source, byteOffset, form);
  const all: GridAxis[] = [];
  for (let axis = 0; axis < shape.length; axis++) {
    all[axis] = { count: shape[axis], strideBytes: strides[axis] };
  }
  const { runBytes, axes } = gridOfAxes(byteOffset, FACTS[dtype].bits / 8, all);
  if (axes.length === 0) return { dtype, shape, byteLength, source, byteOffset };
  let span = runBytes;
  let isPermuted = false;
  let inner = 0;
  for (let i = axes.length - 1; i >= 0; i--) {
    const step = Math.abs(axes[i].strideBytes);
    span += (axes[i].count - 1) * step;
    isPermuted ||= step <= inner;
    inner = step;
  }
  const readBytes = Math.max(byteLength, Math.min(span, byteLength / runBytes * (runBytes + MAX_GAP_BYTES)));
  return {
    dtype,
    shape,
    byteLength,
    source,
    byteOffset,
    strided: { byteOffset, runBytes, axes, strides, readBytes, isPermuted },
  };
}

/** `region` of a leaf. */
export function sliceBytes<Source>(leaf: Bytes<Source>, region: Region): Bytes<Source> {
  const all = leaf.strided?.strides ?? denseStrides(leaf.shape, FACTS[leaf.dtype].bits / 8);
  const strides: number[] = [];
  const form = formOf(leaf.dtype, region);
  let { byteOffset } = leaf;
  if (form.byteLength === 0) return bytesAt(leaf.source, byteOffset, form);
  for (let axis = 0; axis < region.length; axis++) {
    byteOffset += region[axis].start * all[axis];
    if (!region[axis].dropped) strides.push(region[axis].step * all[axis]);
  }
  return stridedAt(leaf.source, byteOffset, form, strides);
}

/** Throws unless `region` of a row-major tensor starts and ends on whole bytes. */
export function checkWholeBytes(form: Form, region: Region): void {
  if (FACTS[form.dtype].bits >= 8) return;
  const part = sliceBytes(bytesAt(null, 0, form), region);
  const { runBytes = part.byteLength, axes = [] } = part.strided ?? {};
  if ([part.byteOffset, runBytes, ...axes.map((axis) => axis.strideBytes)].every(Number.isInteger)) return;
  throw new UsageRangeError(
    `Cannot slice ${form.dtype} ${formatShape(form.shape)} inside a byte. Move the bounds to whole bytes.`,
  );
}
