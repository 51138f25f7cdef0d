// Decides which layers of a base store their weight transposed, as [inputs, outputs]. PEFT knows that from each layer's
// class, but its saved `fan_in_fan_out` describes only the last layer that it wrapped.

import { findTransposed, hasTransposedName, HEAD_NAME } from "../../architectures/conventions.ts";
import { quote } from "../../format/text.ts";
import { type AdapterChange, adapterFault, type DeltaChange, type LayerPiece, type LowRankDelta } from "./change.ts";
import type { BaseLayers } from "./layer_finder.ts";

type ProductChange = DeltaChange & { readonly delta: LowRankDelta };

/** Sets `isTransposed` on each product that lacks it. `flag` is the adapter's `fan_in_fan_out`. Throws a `Fault`. */
export function withTransposition(changes: readonly AdapterChange[], base: BaseLayers, flag: boolean): AdapterChange[] {
  const isOpen = (change: AdapterChange): change is ProductChange =>
    "delta" in change && change.delta.kind === "lowRank" && change.delta.down.shape.length === 2 &&
    isWholeTensor(change.pieces);
  const open = changes.filter(isOpen);
  const isLikeGpt2 = findTransposed(base.tensors) !== undefined;
  const contrary = open.find((change) => !HEAD_NAME.test(change.pieces[0].target) && byShapes(change, base) === !flag);

  function isTransposed(change: ProductChange): boolean {
    const [{ target }] = change.pieces;
    const kind = base.architecture?.find(target).kind;
    if (kind !== undefined) return kind === "transposed";
    const settled = byShapes(change, base);
    if (settled !== undefined) return settled;
    if (isLikeGpt2 || HEAD_NAME.test(target)) return hasTransposedName(target);
    if (!contrary) return flag;
    throw adapterFault(
      change.from,
      `is for a square layer that may be stored either way round: fan_in_fan_out is ${flag}, which does not hold for ` +
        `${quote(contrary.pieces[0].target)}. Put the base's config.json beside it, or merge with PEFT`,
    );
  }

  return changes.map((change) =>
    isOpen(change) ? { ...change, pieces: [{ ...change.pieces[0], isTransposed: isTransposed(change) }] } : change
  );
}

/** Layers that are joined, split or stacked are never transposed, unless their pieces say so already. */
function isWholeTensor([piece, ...others]: readonly LayerPiece[]): boolean {
  return others.length === 0 && piece.isTransposed === undefined && piece.expert === undefined && !piece.outputs;
}

/** Whether the shapes show that the weight is transposed. For a square one they cannot, which gives `undefined`. */
function byShapes(
  { pieces: [{ target }], delta: { up, down } }: ProductChange,
  { tensors }: BaseLayers,
): boolean | undefined {
  const shape = tensors.get(target)?.shape ?? [];
  if (shape.length !== 2) return false;
  return shape[0] === shape[1] ? undefined : shape[0] === down.shape[1] && shape[1] === up.shape[0];
}
