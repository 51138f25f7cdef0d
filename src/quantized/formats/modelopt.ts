// The layouts of ModelOpt's exporter. ComfyUI has the same names for others, so the configuration must name ModelOpt.
// A stack of experts such as `down_proj` has `down_proj_weight_scale` where a layer has `weight_scale`.

import { isWideFloat } from "../../format/dtype.ts";
import { formatShape, quote } from "../../format/text.ts";
import { originOf, type Part } from "../../listing/part.ts";
import { widened } from "../../tensor/apply.ts";
import { scaledByBlocks } from "../../tensor/block_scales.ts";
import {
  FP4_VALUES,
  INT4_VALUES,
  lookedUp,
  powersOf,
  scaled,
  scaledByColumns,
  scaledByEach,
  unpackedDown,
} from "../../tensor/decoding.ts";
import type { Expression } from "../../tensor/expression.ts";
import { wholeRegion } from "../../tensor/region.ts";
import { blocksOf } from "../blocks.ts";
import type { NamedDescription } from "../grouping.ts";
import { leafOf, moduleOf } from "../names.ts";
import { isReworkedByModelOpt } from "../settings.ts";
import { fp4Of } from "./floats.ts";
import {
  checkLayout,
  FLOATS,
  globalScaleOf,
  groupLength,
  memberOf,
  type PackedFormat,
  type PackedLayout,
  type PackedWeight,
} from "./format.ts";

/** A weight of ModelOpt, with its scale and the leaf that its global scale would have. */
interface ScaledWeight extends PackedWeight {
  readonly scales: Part;
  readonly globalLeaf: string;
}

/** What AWQ and SmoothQuant multiply a layer's inputs by. Dequantizing moves that into the weight's columns. */
const INPUT_FACTORS = "pre_quant_scale";

/** All but a layer of FP8 or INT8 with a plain scale, which needs nothing that is ModelOpt's own. */
export const MODELOPT: PackedFormat = {
  claims({ name, codes, members, settings, marker }) {
    const scales = members.get(scaleLeafOf(name));
    if (settings?.method !== "modelopt" || !scales) return false;
    const isPlain = codes.dtype !== "U8" && isWideFloat(scales.dtype) && scales.shape.length <= codes.shape.length;
    return !isPlain || members.has(INPUT_FACTORS) || marker?.isPlain === false || leafOf(name) !== "weight";
  },
  leaves: /^\w+$/,
  layoutOf(weight) {
    const { name, codes, members } = weight;
    const scaleLeaf = scaleLeafOf(name);
    const globalLeaf = `${scaleLeaf}_2`;
    const known = [leafOf(name), scaleLeaf, globalLeaf, `${leafOf(name)}_input_scale`, INPUT_FACTORS, "comfy_quant"];
    const unknown = members.keys().find((leaf) => !known.includes(leaf));
    checkLayout(unknown === undefined, `the meaning of ${quote(moduleOf(name) + unknown)} beside it is not known`);
    checkLayout(
      weight.marker?.isPlain !== false,
      "it has ModelOpt's configuration and ComfyUI's marker, whose layouts differ",
    );
    checkLayout(codes.shape.length >= 2, "it is no matrix");
    const { scheme, shape, decode } = layoutBeforeFactors({ ...weight, scales: members.get(scaleLeaf)!, globalLeaf });
    const factors = members.has(INPUT_FACTORS) && memberOf(members, INPUT_FACTORS, FLOATS, shape.slice(1));
    checkLayout(!factors || shape.length === 2, `it is a stack, and has a ${INPUT_FACTORS}`);
    return {
      scheme: `ModelOpt ${scheme}`,
      shape,
      decode: () => factors ? scaledByColumns(decode(), factors) : decode(),
    };
  },
};

/** Whether a tensor may be part of one of those layouts, or of ModelOpt's KV cache. */
export function mayNeedModelOptConfig({ name, dtype, shape }: NamedDescription): boolean {
  if (name.endsWith("weight_scale") && shape.length > 2) return true;
  return dtype === "U8" ? /weight(?:_scale)?$/.test(name) : /(?:_weight|pre_quant|\.v)_scale$/.test(name);
}

function scaleLeafOf(name: string): string {
  const leaf = leafOf(name);
  return leaf === "weight" ? "weight_scale" : `${leaf}_weight_scale`;
}

function layoutBeforeFactors(weight: ScaledWeight): PackedLayout {
  const { codes, scales, members, globalLeaf } = weight;
  if (codes.dtype === "U8") return isWideFloat(scales.dtype) ? int4Layout(weight) : fp4Layout(weight);
  checkLayout(["F8_E4M3", "I8"].includes(codes.dtype), `ModelOpt has no codes of ${codes.dtype}`);
  checkLayout(!members.has(globalLeaf), `it has a ${globalLeaf}, which only 4 bits have`);
  return scales.dtype === "U8" ? mxfp8Layout(weight) : blockLayout(weight);
}

/** Throws unless the weight's scale has `shape`. */
function checkScales({ name, members, scales }: ScaledWeight, shape: readonly number[]): void {
  memberOf(members, scaleLeafOf(name), [scales.dtype], shape);
}

/** NVFP4 and MXFP4. The experts of Llama 4 and gpt-oss are inputs by outputs, and so are packed down their columns. */
function fp4Layout(weight: ScaledWeight): PackedLayout {
  const { codes, scales, members, globalLeaf } = weight;
  const isMx = scales.dtype === "U8";
  const axis = codes.shape.length === 3 && scales.shape.at(-1) === codes.shape.at(-1) ? -2 : -1;
  const shape = codes.shape.with(axis, 2 * codes.shape.at(axis)!);
  const group = isMx || 32 * scales.shape.at(axis)! === shape.at(axis) ? 32 : 16;
  checkLayout(isMx ? !members.has(globalLeaf) : scales.dtype === "F8_E4M3", "its scales are not those of FP4");
  checkScales(weight, shape.with(axis, shape.at(axis)! / group));
  const global = isMx ? undefined : globalScaleOf(members, globalLeaf, shape);
  checkLayout(
    isMx || !isReworkedByModelOpt(originOf(codes).listing.metadata),
    "ModelOpt has reworked its file for another loader, and does not record whether that has padded it or tiled its scales",
  );
  function decode(): Expression<Part> {
    const factors = global ? scaledByEach(scales, global) : powersOf(scales);
    if (axis === -1) return scaled(fp4Of(codes, shape), { scales: factors, group });
    return scaledByColumns(lookedUp(unpackedDown(codes, shape, { bits: 4 }), FP4_VALUES), factors, group);
  }
  return { scheme: isMx ? "MXFP4" : "NVFP4", shape, decode };
}

/** Signed nibbles, with two rows in each byte. A second scale is for the arithmetic in FP8, and not for the values. */
function int4Layout(weight: ScaledWeight): PackedLayout {
  const { codes, scales, settings } = weight;
  const shape = codes.shape.with(-2, 2 * codes.shape.at(-2)!);
  const groups = scales.shape.at(-1) ?? 1;
  checkScales(weight, shape.with(-1, groups));
  const group = groupLength(shape.at(-1)!, groups, [settings!.section.get("group_size")]);
  const decode = (): Expression<Part> =>
    scaled(lookedUp(unpackedDown(codes, shape, { bits: 4 }), INT4_VALUES), { scales, group });
  return { scheme: "INT4", shape, decode };
}

function mxfp8Layout(weight: ScaledWeight): PackedLayout {
  const { codes, scales } = weight;
  const { shape } = codes;
  checkLayout(codes.dtype === "F8_E4M3", "its scale is encoded, and its codes are not FP8");
  checkScales(weight, shape.with(-1, Math.ceil(shape.at(-1)! / 32)));
  return { scheme: "MXFP8", shape, decode: () => scaled(widened(codes), { scales: powersOf(scales), group: 32 }) };
}

/** A scale for each rectangle. Those of square blocks are shaped for broadcasting, as `[rows, 1, columns, 1]`. */
function blockLayout({ name, codes, scales, settings }: ScaledWeight): PackedLayout {
  const { shape } = codes;
  const [, rowAxis, , columnAxis] = scales.shape.slice(-4);
  const isBroadcast = scales.shape.length === shape.length + 2 && rowAxis === 1 && columnAxis === 1;
  const grid = isBroadcast ? scales.shape.slice(0, -1).toSpliced(-2, 1) : scales.shape;
  const size = settings!.section.get("group_size");
  const blocks = blocksOf(
    shape,
    grid,
    isBroadcast && typeof size === "number" ? [[size, size]] : settings!.blockShapes,
  );
  checkLayout(typeof blocks !== "string", `its scale is ${formatShape(scales.shape)}, and ${blocks}`);
  checkLayout(isWideFloat(scales.dtype), "its scale is encoded in a way that is not known here");
  const overflow = { saturate: false, name };
  return {
    scheme: `${codes.dtype === "I8" ? "INT8" : "FP8"}${isBroadcast ? " in blocks" : ""}`,
    shape,
    decode: () => scaledByBlocks<Part>(codes, { scales, blocks, region: wholeRegion(shape), overflow }),
  };
}
