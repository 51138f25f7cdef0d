// The changes that an adapter makes to its base, independent of the adapter's file format.

import { Fault } from "../../format/errors.ts";
import { quote } from "../../format/text.ts";
import type { Unresolved } from "../../listing/part.ts";

/** Part of a layer, as the base stores it. */
export interface LayerPiece {
  /** The name of the base's tensor. */
  readonly target: string;
  /** The index along axis 0, if that tensor is a stack of matrices. */
  readonly expert?: number;
  /** Whether the matrix is stored as inputs by outputs, as embeddings and GPT-2's layers are. */
  readonly isTransposed?: boolean;
  /** Only these of its outputs: rows, columns if it is transposed, or elements of a bias. */
  readonly outputs?: readonly [start: number, end: number];
}

/** A change that is given element by element. */
export interface DenseDelta {
  readonly kind: "dense";
  readonly values: Unresolved;
}

/**
 * LoRA's `up * down`. `up` is `[outputs, rank]` and `down` is `[rank, inputs, ...kernel]`, also with the axes after the
 * first as one. Either may have further axes of length 1.
 *
 * With `mid`, which is `[rank of up, rank of down, ...kernel]`, it is a Tucker decomposition. `down` is then
 * `[rank, inputs]`, and the element `[o, i, ...k]` is the sum over `p` and `q` of `up[o, p] * mid[p, q, ...k] * down[q, i]`.
 * LoHa and LoKr store the `up` of a Tucker decomposition as `[rank, outputs]`, so their reader must transpose it.
 */
export interface LowRankDelta {
  readonly kind: "lowRank";
  readonly up: Unresolved;
  readonly down: Unresolved;
  readonly mid?: Unresolved;
}

/** LoHa: the product of two factors, element by element. */
export interface HadamardDelta {
  readonly kind: "hadamard";
  readonly factors: readonly [LowRankDelta, LowRankDelta];
}

/** LoKr: the Kronecker product of a matrix and a second factor, which has the kernel's axes in a convolution. */
export interface KroneckerDelta {
  readonly kind: "kronecker";
  readonly factors: readonly [DenseDelta | LowRankDelta, DenseDelta | LowRankDelta];
}

/** What is added to a layer. Its first axis is the layer's outputs, however the base stores them. */
export type Delta = DenseDelta | LowRankDelta | HadamardDelta | KroneckerDelta;

/** DoRA's norms: after the delta is added, the weights of each output, or of each input, are rescaled to theirs. */
export interface Magnitude {
  readonly values: Unresolved;
  readonly axis: "outputs" | "inputs";
}

interface PlacedChange {
  /** The name of the adapter's tensor, for messages. */
  readonly from: string;
  /**
   * The layer that the adapter was trained on is these, joined along the outputs. An adapter for q on a fused qkv has
   * one piece with `outputs`, and one for a fused qkv on separate q, k and v has three. A stack of experts takes a
   * change for each expert.
   */
  readonly pieces: readonly LayerPiece[];
}

/** Adds `scale * delta`. */
export interface DeltaChange extends PlacedChange {
  readonly delta: Delta;
  readonly scale: number;
  readonly magnitude?: Magnitude;
}

/** Replaces the layer, whatever the adapter's strength. */
export interface ReplacementChange extends PlacedChange {
  readonly replacement: Unresolved;
  /** Allows it to have another number of rows than the base's tensor, or to be new. Its one piece is a whole tensor. */
  readonly mayResize?: boolean;
}

/** Replaces the row at each of `indices` by the corresponding one of `rows`. */
export interface RowsChange extends PlacedChange {
  readonly rows: Unresolved;
  readonly indices: readonly number[];
}

/** One change to one layer. */
export type AdapterChange = DeltaChange | ReplacementChange | RowsChange;

/** The fault for a tensor of an adapter. `detail` completes a sentence about it. */
export function adapterFault(name: string, detail: string): Fault {
  return new Fault("unsupported-job", `its tensor ${quote(name)} ${detail}.`, name);
}
