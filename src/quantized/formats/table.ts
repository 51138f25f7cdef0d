// The formats whose values are more than codes times one scale. The others are in ../scheme.ts.

import { isConv1d } from "../../architectures/conv1d.ts";
import { elementCount } from "../../format/shape.ts";
import { formatShape, quoteSome } from "../../format/text.ts";
import type { Part, Stored } from "../../listing/part.ts";
import type { Weight } from "../grouping.ts";
import { readMarkers } from "../markers.ts";
import { moduleOf } from "../names.ts";
import type { QuantizationContext } from "../scheme.ts";
import { SECTION_KEY, settingsOf } from "../settings.ts";
import { BITSANDBYTES_4, BITSANDBYTES_8 } from "./bitsandbytes.ts";
import { COMFY_ROTATED, COMFY_TILED } from "./comfy.ts";
import { GPT_OSS, MXFP4, MXFP8, NVFP4 } from "./floats.ts";
import { checkLayout, LayoutError, type PackedFormat, type PackedLayout } from "./format.ts";
import { GPTQ_AND_AWQ } from "./gptq.ts";
import { MLX, PACKED_INTEGERS, ZERO_POINTS } from "./integers.ts";
import { MODELOPT } from "./modelopt.ts";

/** The first that claims a weight has it. */
const FORMATS: readonly PackedFormat[] = [
  MODELOPT,
  COMFY_ROTATED,
  COMFY_TILED,
  BITSANDBYTES_4,
  BITSANDBYTES_8,
  GPTQ_AND_AWQ,
  PACKED_INTEGERS,
  MLX,
  NVFP4,
  MXFP4,
  MXFP8,
  GPT_OSS,
  ZERO_POINTS,
];
/** A row of values and its inputs must fit in the heap several times over. */
export const MAX_ROW_LENGTH: number = 2 ** 18;

/**
 * The layout of `weight`, the reason why that is not settled, or `undefined` if no format here claims it. `partOf` gives
 * each of its tensors as a selection has it.
 */
export function layoutOf(
  weight: Weight<Stored>,
  context: QuantizationContext,
  partOf: (tensor: Stored) => Part | undefined = (tensor) => tensor,
): PackedLayout | string | undefined {
  const { name } = weight.codes;
  const start = moduleOf(name).length;
  const tensors = [
    weight.codes,
    ...weight.companions.filter(({ role }) => role !== "activation").map(({ tensor }) => tensor),
  ];
  const members = new Map(
    tensors.flatMap((tensor) => partOf(tensor) ? [[tensor.name.slice(start), partOf(tensor)!]] : []),
  );
  // A seal does not cover the configuration beside it.
  const settings = context.settings?.isUntrusted
    ? settingsOf(weight.codes.listing.metadata[SECTION_KEY])
    : context.settings;
  const marked = readMarkers(weight);
  const marker = typeof marked === "string" ? undefined : marked;
  const claimed = { name, codes: partOf(weight.codes)!, members, settings, marker, biasShape: weight.bias?.shape };
  const format = FORMATS.find(({ claims }) => claims(claimed));
  if (!format) return undefined;
  return catchLayoutError(() => {
    const obstacle = typeof marked === "string" ? marked : context.settings?.blocker;
    const unknown = [...members.keys()].filter((leaf) => !format.leaves.test(leaf));
    checkLayout(obstacle === undefined, obstacle!);
    checkLayout(
      unknown.length === 0,
      `the meaning of ${quoteSome(unknown.map((leaf) => moduleOf(name) + leaf), 3)} beside it is not known`,
    );
    checkLayout(claimed.codes.shape.length > 0, "it is a single number");
    const layout = format.layoutOf(claimed);
    const { shape } = layout;
    checkLayout(
      elementCount(shape) > 0 && shape.at(-1)! <= MAX_ROW_LENGTH,
      `its values would be ${formatShape(shape)}, which is empty or has rows of over ${MAX_ROW_LENGTH}`,
    );
    // Quantizers for transformers put a linear layer in the place of a Conv1D. MLX names no method, and has no Conv1D.
    const wasConv1d = settings?.method !== undefined && shape.length === 2 &&
      isConv1d(settings.modelType, moduleOf(name));
    return wasConv1d ? { ...layout, isTransposedUnquantized: true } : layout;
  });
}

/** The result of `work`, or the reason that it has thrown. */
export function catchLayoutError<T>(work: () => T): T | string {
  try {
    return work();
  } catch (error) {
    if (error instanceof LayoutError) return error.message;
    throw error;
  }
}
