import { elementCount } from "../../format/shape.ts";
import { compareNames } from "../name_order.ts";
import type { QuantizedWeights } from "./weights.ts";

/** How much some tensors hold. */
export interface Totals {
  /** The number of tensors. */
  tensors: number;
  /** The number of values. A packed weight counts those that it stands for, and its companions count none. */
  parameters: number;
  /** Set if some weight is packed in an unknown way. Each of its stored elements then counts as one value. */
  isLowerBound?: true;
  /** The size of their data. */
  byteLength: number;
}

/** A tensor as a listing shows it. */
export interface ListedTensor {
  /** Its name in the model. */
  readonly name: string;
  /** Its dtype, or another format's name for its blocks, such as `Q4_K`. */
  readonly dtype: string;
  /** Its stored shape. For such blocks, that of their values. */
  readonly shape: readonly number[];
  /** The size of its data. */
  readonly byteLength: number;
}

/** What the headers say of a model. */
export interface Summary {
  /** Of all tensors. */
  readonly totals: Totals;
  /** By dtype, largest first. */
  readonly dtypes: ReadonlyMap<string, Totals>;
  /** In natural order. */
  readonly tensors: readonly ListedTensor[];
}

/** Counts and orders tensors. */
export function summarize(listed: readonly ListedTensor[], quantized?: QuantizedWeights): Summary {
  const tensors = listed.toSorted((a, b) => compareNames(a.name, b.name));
  const byDtype = Map.groupBy(tensors, ({ dtype }) => dtype);
  const dtypes = Array.from(byDtype, ([dtype, some]) => [dtype, totalsOf(some, quantized)] as const);
  return {
    totals: totalsOf(tensors, quantized),
    dtypes: new Map(dtypes.sort((a, b) => b[1].byteLength - a[1].byteLength)),
    tensors,
  };
}

function totalsOf(tensors: readonly ListedTensor[], quantized: QuantizedWeights | undefined): Totals {
  const totals: Totals = { tensors: tensors.length, parameters: 0, byteLength: 0 };
  for (const { name, shape, byteLength } of tensors) {
    totals.byteLength += byteLength;
    if (quantized?.companions.has(name)) continue;
    const weight = quantized?.weights.get(name);
    totals.parameters += weight?.parameters ?? elementCount(shape);
    if (weight && weight.parameters === undefined) totals.isLowerBound = true;
  }
  return totals;
}
