import type { Dtype } from "../format/dtype.ts";
import type { Known } from "../format/options.ts";
import type { TensorInfo } from "../listing/part.ts";
import type { SliceSpec } from "../tensor/region.ts";
import type { CastOptions } from "../tensor/tensor.ts";

/** A choice for each tensor: by name, or from a function. `undefined` or `null` leaves a tensor as it is. */
export type PerTensor<T> =
  | Readonly<Record<string, T | null | undefined>>
  | ReadonlyMap<string, T | null | undefined>
  | ((name: string, info: TensorInfo) => T | null | undefined);

/** One process's share of a model under tensor parallelism. */
export interface Split {
  /** Which share, from 0. */
  readonly rank: number;
  /** How many shares. As in `torch.tensor_split`, the first ones are one longer if an axis does not divide. */
  readonly worldSize: number;
  /** The axis to cut. A tensor without one goes whole to every rank; a number applies to all tensors that have it. */
  readonly axis: number | PerTensor<number>;
}

/**
 * What to take from a model. The options apply in this order, and all use the names from before `rename`. The
 * companions of a quantized weight, such as its scales, are taken, cut and renamed with it.
 */
export interface SelectOptions extends CastOptions {
  /** The tensors to keep: a list, whose order the result takes, or a test. */
  readonly names?: Iterable<string> | ((name: string, info: TensorInfo) => boolean);
  /** The arguments of `Tensor.slice`. */
  readonly slices?: PerTensor<readonly SliceSpec[]>;
  /** Keeps one rank's share. */
  readonly split?: Split;
  /** Decodes every quantized weight or fails, and leaves its companions out. The weights become `dtype`, or F32. */
  readonly dequantize?: boolean | { readonly blockShape?: readonly number[] };
  /**
   * A single dtype must be a float. It applies to F64, F32, F16 and BF16 tensors that are no part of a quantized
   * weight.
   */
  readonly dtype?: Dtype | PerTensor<Dtype>;
  /** Tensors that `dtype` and `dequantize` leave alone. */
  readonly keep?: (name: string, info: TensorInfo) => boolean;
  /** New names. */
  readonly rename?: PerTensor<string>;
}

/** The names of those options. */
export const SELECT_OPTIONS: Known<SelectOptions> = {
  names: true,
  slices: true,
  split: true,
  dequantize: true,
  dtype: true,
  keep: true,
  rename: true,
  saturate: true,
};
