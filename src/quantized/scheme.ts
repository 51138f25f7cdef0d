// Works out how a weight's codes and scale give its values, from names, dtypes, shapes, markers and the configuration.
import { FACTS, isWideFloat } from "../format/dtype.ts";
import { Fault } from "../format/errors.ts";
import { elementCount } from "../format/shape.ts";
import { formatShape, quote, quoteSome } from "../format/text.ts";
import type { Stored } from "../listing/part.ts";
import type { Blocks } from "../tensor/block_scales.ts";
import { blocksOf, isSameCover } from "./blocks.ts";
import type { Weight } from "./grouping.ts";
import { readMarkers } from "./markers.ts";
import { leafOf, PACKED_LEAF, type Role } from "./names.ts";
import { isReworkedByModelOpt, type QuantizationSettings } from "./settings.ts";

/** A weight whose layout is understood. */
export interface Scheme {
  /** Its scale, with the blocks that each factor covers. Absent if the weight has no scale. */
  readonly scale?: Blocks & { readonly stored: Stored };
  /** For packed values: the first axis along which indices of the codes are not indices of the values. */
  readonly packedAxis?: number;
  /** Why the values are not simply codes times the scale. Such a weight can be cut but not decoded. */
  readonly undecodable?: string;
}

/** What is known about a model's quantization apart from its tensors. */
export interface QuantizationContext {
  readonly settings: QuantizationSettings | undefined;
  /** Whether it is one shard that was opened without the others. */
  readonly isFragment: boolean;
  /** The caller's block shape, which overrides that of the settings. */
  readonly blockShape?: readonly number[];
}

/** Packed formats whose tensors do not follow the axes of the weight, each with a name that identifies it. */
const OPAQUE_FORMATS: readonly (readonly [RegExp, string])[] = [
  [/\.absmax$|quant_state/, "bitsandbytes"],
  [/qzeros$/, "GPTQ or AWQ"],
  [/weight_shape$/, "compressed-tensors"],
  [/W_q$/, "HQQ"],
  [/\._data$/, "quanto"],
];

/** The fault for a job that cannot be done on a quantized weight. */
export function refusal({ name, dtype, shape }: Stored, verb: string, reason: string): Fault {
  return new Fault(
    "scaled-weight",
    `the quantized weight ${quote(name)} ${dtype} ${formatShape(shape)} cannot be ${verb}: ${reason}.`,
    name,
  );
}

/** The scheme of `weight`, or the reason why it is not understood. */
export function schemeOf(weight: Weight<Stored>, context: QuantizationContext): Scheme | string {
  const { codes, companions } = weight;
  const { settings } = context;
  const withRole = (wanted: Role): Stored[] =>
    companions.filter(({ role }) => role === wanted).map(({ tensor }) => tensor);
  const names = [codes, ...companions.map(({ tensor }) => tensor)].map(({ name }) => name);
  const format = OPAQUE_FORMATS.find(([sign]) => names.some((name) => sign.test(name)))?.[1];
  if (format) return `it is stored by ${format}, in a layout that is not known here`;
  const [scale, ...moreScales] = withRole("scale");
  const unknown = [...withRole("unknown"), ...moreScales];
  const terms = withRole("term");
  if (unknown.length > 0) {
    return `the meaning of ${quoteSome(unknown.map(({ name }) => name), 3)} beside it is not known`;
  }
  const marker = readMarkers(weight);
  if (typeof marker === "string") return marker;
  if (marker?.isPlain === false) return `ComfyUI's ${marker.format} is stored rotated or in tiles. Dequantize it`;
  if (settings?.obstacle) return settings.obstacle;
  if (!scale) return schemeWithoutScale(weight, context, marker !== undefined || terms.length > 0);

  const odd = terms.find(({ shape }) => elementCount(shape) !== 1 && String(shape) !== String(scale.shape));
  if (odd) return `${quote(odd.name)} does not have the shape of its scale`;
  const packedAxis = packedAxisOf(codes, scale, settings);
  if (typeof packedAxis === "string") return packedAxis;
  const stated = context.blockShape ? [context.blockShape] : settings?.blockShapes;
  const blocks = packedAxis === undefined ? blocksOf(codes.shape, scale.shape, stated) : packedBlocksOf(codes, scale);
  if (typeof blocks === "string") return `its scale ${quote(scale.name)} is ${formatShape(scale.shape)}, and ${blocks}`;
  if (settings?.isUntrusted && !context.blockShape && packedAxis === undefined) {
    const sealed = blocksOf(codes.shape, scale.shape);
    if (typeof sealed === "string" || !isSameCover(sealed, blocks)) {
      return "only its config.json gives its blocks, and the seal does not cover that. Give the block shape";
    }
  }
  // One scale for every 16 bytes is also what MXFP4 looks like, with 32 packed values in each block.
  const isLikeFp4 = codes.dtype === "I8" && blocks.shape.at(-1)! > 1 && blocks.blockShape.at(-1) === 16;
  if (isLikeFp4 && packedAxis === undefined && !stated?.length) {
    return "its bytes may be pairs of FP4 values. If they are not, put its config.json beside it, or give the block shape";
  }
  const undecodable = packedAxis === undefined
    ? whyNotAProduct(codes, { scale, terms, settings })
    : "its values are packed in a way that is not decoded here";
  return { scale: { ...blocks, stored: scale }, packedAxis, undecodable };
}

function schemeWithoutScale(
  { codes }: Weight<Stored>,
  { settings, isFragment }: QuantizationContext,
  needsOne: boolean,
): Scheme | string {
  const leaf = leafOf(codes.name);
  const isMatrix = codes.shape.length >= 2;
  if (needsOne || PACKED_LEAF.test(leaf)) return "its scale is missing";
  if (isMatrix && isFragment) return "its scale may be in another shard. Open the whole model";
  if (isMatrix && settings) return "its configuration says that it has a scale, which is missing";
  return FACTS[codes.dtype].minifloat ? {} : { undecodable: "it holds integers, and has no scale beside it" };
}

function packedAxisOf(
  codes: Stored,
  scale: Stored,
  settings: QuantizationSettings | undefined,
): number | string | undefined {
  const { name, dtype, shape } = codes;
  const last = shape.length - 1;
  const unknown = "it is packed in a way that is not known here";
  // gpt-oss stores the transpose, so only the axis of the experts is the same.
  if (name.endsWith("blocks")) return dtype === "U8" && shape.length === 4 ? 1 : unknown;
  if (name.endsWith("weight_packed")) return dtype === "U8" ? last : unknown;
  if (PACKED_LEAF.test(leafOf(name))) return unknown;
  if (FACTS[dtype].kind === "float") return undefined;
  if (dtype === "U32" && scale.name.endsWith("scales")) return last;
  // ComfyUI uses ModelOpt's names for other layouts, so the configuration must name ModelOpt.
  if (dtype === "U8" && settings?.method === "modelopt" && ["F8_E4M3", "U8"].includes(scale.dtype)) {
    return isReworkedByModelOpt(codes.listing.metadata) ? unknown : last;
  }
  if (dtype !== "I8") return unknown;
  if (scale.dtype === "F8_E8M0") return last;
  const isSuspect = !isWideFloat(scale.dtype) || /_scale_inv$|weight_scales$/.test(scale.name) ||
    /fp[48]/.test(settings?.method ?? "");
  return isSuspect ? unknown : undefined;
}

/** Packed weights have a scale for every row, and whole groups along a row. */
function packedBlocksOf({ shape: weight }: Stored, { shape: scale }: Stored): Blocks | string {
  const shape = weight.map((_, axis) => scale[axis] ?? 1);
  const last = scale.length - 1;
  const blockShape = shape.map((blocks, axis) => blocks === weight[axis] ? 1 : weight[axis] / blocks);
  const fits = scale.length <= weight.length && last > 0 &&
    blockShape.every((length, axis) => axis < last ? length === 1 : Number.isInteger(length));
  return fits ? { shape, blockShape } : "their axes do not match";
}

function whyNotAProduct(
  codes: Stored,
  { scale, terms, settings }: { scale: Stored; terms: readonly Stored[]; settings: QuantizationSettings | undefined },
): string | undefined {
  if (terms.length > 0) return `it also needs ${quote(terms[0].name)}, and no decoder for that is built in`;
  if (settings?.isAsymmetric) return "its configuration says that it has a zero point, which is missing";
  if (isWideFloat(codes.dtype)) {
    return `it is not stored in a quantized dtype, so ${quote(scale.name)} may be applied already`;
  }
  if (FACTS[scale.dtype].kind !== "float" || scale.name.endsWith("SCB")) {
    return `its scale ${quote(scale.name)} is encoded, and no decoder for that is built in`;
  }
  if (scale.dtype === codes.dtype) return `${quote(scale.name)} has the same dtype, so it may be an ordinary parameter`;
}
