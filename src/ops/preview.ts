import { FACTS } from "../format/dtype.ts";
import { UsageRangeError } from "../format/errors.ts";
import { checkOptions } from "../format/options.ts";
import { type Description, elementCount } from "../format/shape.ts";
import { type ModelSource, tensorsOf } from "../model/model_source.ts";
import type { SliceSpec } from "../tensor/region.ts";
import type { Tensor } from "../tensor/tensor.ts";

/** One element. A complex one is its real and imaginary parts. */
export type Scalar = number | bigint | boolean | { readonly real: number; readonly imaginary: number };

/** Values nested by axis. `null` stands for those that were left out between two ends. */
export type NestedValues = Scalar | readonly (NestedValues | null)[];

/** The values of a tensor, or the ends of each axis of a large one. */
export interface TensorPreview extends Description {
  /** What was read. */
  readonly values: NestedValues;
}

/** NumPy's defaults. */
const SUMMARY_ABOVE = 1000;
const EDGE_ITEMS = 3;
/** Up to this size, reading the whole tensor is faster than reading each shown value. */
const WHOLE_BYTES = 2 ** 22;
const MAX_SHOWN = 2 ** 22;

/** Reads what is to be shown of the tensor `name`, and little more. With `all`, nothing is left out. */
export async function preview(
  model: ModelSource,
  name: string,
  options: { readonly all?: boolean } = {},
): Promise<TensorPreview> {
  checkOptions("preview()", options, { all: true });
  const { all = false } = options;
  const { dtype, shape, byteLength } = model.info(name);
  const summary = !all && elementCount(shape) > SUMMARY_ABOVE;
  const isCut = (length: number): boolean => summary && length > 2 * EDGE_ITEMS;
  if (elementCount(shape) === 0) return { dtype, shape, values: [] };
  if (shape.length > 64 || elementCount(shape.map((length) => isCut(length) ? 2 * EDGE_ITEMS : length)) > MAX_SHOWN) {
    throw new UsageRangeError(`Cannot show more than ${MAX_SHOWN} values or 64 axes. Take a slice.`);
  }
  const read = async (specs: readonly SliceSpec[]): Promise<(index: number) => Scalar> =>
    valuesOf((await tensorsOf(model, { names: [name], slices: () => specs }).read()).get(name)!);
  const whole = !summary || byteLength <= WHOLE_BYTES ? await read([]) : undefined;

  async function valueAt(indices: readonly number[]): Promise<Scalar> {
    if (whole) return whole(indices.reduce((flat, index, axis) => flat * shape[axis] + index, 0));
    // A multiple of four elements is a whole number of bytes in every dtype, F4 and F6 included.
    const column = indices.at(-1)!;
    const first = column - column % 4;
    return (await read([...indices.slice(0, -1), [first, first + 4]]))(column - first);
  }

  async function nest(indices: readonly number[]): Promise<NestedValues> {
    if (indices.length === shape.length) return valueAt(indices);
    const length = shape[indices.length];
    const items: (NestedValues | null)[] = [];
    for (let index = 0; index < length; index++) {
      if (index === EDGE_ITEMS && isCut(length)) {
        items.push(null);
        index = length - EDGE_ITEMS;
      }
      items.push(await nest([...indices, index]));
    }
    return items;
  }
  return { dtype, shape, values: await nest([]) };
}

function valuesOf(tensor: Tensor): (index: number) => Scalar {
  const { kind } = FACTS[tensor.dtype];
  const { data } = kind === "float" ? tensor.to("F64") : tensor;
  if (kind === "complex") return (index) => ({ real: Number(data[2 * index]), imaginary: Number(data[2 * index + 1]) });
  return kind === "bool" ? (index) => data[index] !== 0 : (index) => data[index];
}
