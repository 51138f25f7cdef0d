// Floats of 4 and 8 bits with a scale for each short group: NVFP4, MXFP4 and MXFP8.

import { type Description, elementCount } from "../../format/shape.ts";
import type { Part } from "../../listing/part.ts";
import { widened } from "../../tensor/apply.ts";
import {
  FP4_VALUES,
  lookedUp,
  powersOf,
  scaled,
  scaledByColumns,
  scaledByOne,
  unpacked,
  unpackedDown,
} from "../../tensor/decoding.ts";
import type { Expression } from "../../tensor/expression.ts";
import { reshaped, transposed } from "../../tensor/view.ts";
import { leafOf } from "../names.ts";
import { statedValuesOf } from "../settings.ts";
import { checkLayout, FLOATS, memberOf, type PackedFormat } from "./format.ts";

/** The values of bytes that each hold two FP4 codes, the first in the low nibble. */
export function fp4Of(codes: Part, shape: readonly number[]): Expression<Part> {
  return lookedUp(unpacked(codes, shape, { bits: 4 }), FP4_VALUES);
}

/** For bytes that each hold two FP4 codes: the shape of the values, and that of their scales. */
function shapesOf({ shape: bytes }: Part, group: number): [shape: number[], grid: number[]] {
  checkLayout(bytes.length >= 2, "it is no matrix");
  const shape = bytes.with(-1, 2 * bytes.at(-1)!);
  return [shape, shape.with(-1, shape.at(-1)! / group)];
}

/** compressed-tensors divides by its global scale. A weight with ModelOpt's names comes here if nothing names ModelOpt. */
export const NVFP4: PackedFormat = {
  claims: ({ codes, members }) =>
    codes.dtype === "U8" && (members.has("weight_global_scale") || members.has("weight_scale_2")),
  leaves: /^weight(?:_packed|_scale|_global_scale|_scale_2)?$/,
  layoutOf({ name, codes, members }) {
    const [shape, grid] = shapesOf(codes, 16);
    checkLayout(
      name.endsWith("weight_packed"),
      "ModelOpt and ComfyUI have these names for different layouts, and neither a configuration nor a marker says which",
    );
    const scales = memberOf(members, "weight_scale", ["F8_E4M3"], grid);
    const global = memberOf(members, "weight_global_scale", FLOATS);
    checkLayout(elementCount(global.shape) === 1 && members.size === 3, "it does not have just one global scale");
    const decode = (): Expression<Part> =>
      scaled(fp4Of(codes, shape), { scales: scaledByOne(scales, global, { isDivision: true }), group: 16 });
    return { scheme: "compressed-tensors NVFP4", shape, decode };
  },
};

/** compressed-tensors has bytes for the codes and the scales. DeepSeek labels them I8 and F8_E8M0. */
export const MXFP4: PackedFormat = {
  claims: ({ name, codes, members }) =>
    name.endsWith("weight_packed")
      ? codes.dtype === "U8"
      : codes.dtype === "I8" && members.values().some(({ dtype }) => dtype === "F8_E8M0"),
  leaves: /^(?:weight(?:_packed|_scale|_scale_inv)?|scale)$/,
  layoutOf({ codes, members, settings }) {
    const types = settings ? statedValuesOf(settings.section, "data_type") : [];
    checkLayout(
      !types.some((type) => /mx_?int/.test(String(type))),
      "its configuration has MXINT4, whose tensors look like those of MXFP4",
    );
    const [shape, grid] = shapesOf(codes, 32);
    const isDeepSeek = codes.dtype === "I8";
    const leaf = members.keys().find((leaf) => leaf.includes("scale")) ?? "weight_scale";
    checkLayout(members.get(leaf)?.dtype !== "F8_E4M3", "its weight_global_scale is missing");
    checkLayout(members.size <= 2, "it has several scales");
    const scales = memberOf(members, leaf, ["U8", "F8_E8M0"], grid);
    const decode = (): Expression<Part> => scaled(fp4Of(codes, shape), { scales: powersOf(scales), group: 32 });
    return { scheme: `${isDeepSeek ? "DeepSeek" : "compressed-tensors"} MXFP4`, shape, decode };
  },
};

/**
 * ComfyUI uses the same names and dtypes with its scales in a tiled order, so the configuration must name the format.
 */
export const MXFP8: PackedFormat = {
  claims: ({ codes, members }) => codes.dtype === "F8_E4M3" && members.get("weight_scale")?.dtype === "U8",
  leaves: /^weight(?:_scale)?$/,
  layoutOf({ codes, members, settings }) {
    checkLayout(
      ["compressed-tensors", "auto-round"].includes(settings?.method ?? ""),
      "its scale is encoded, and neither a configuration nor a marker says how",
    );
    const { shape } = codes;
    const scales = memberOf(members, "weight_scale", ["U8"], shape.with(-1, Math.ceil(shape.at(-1)! / 32)));
    return {
      scheme: `${settings!.method} MXFP8`,
      shape,
      decode: () => scaled(widened(codes), { scales: powersOf(scales), group: 32 }),
    };
  },
};

/** Whether a tensor has the codes of a stack of gpt-oss's experts. */
export function isGptOssCodes({ name, dtype, shape }: Description & { name: string }): boolean {
  return name.endsWith("_blocks") && dtype === "U8" && shape.length === 4;
}

/** The MXFP4 experts of gpt-oss as transformers stores them. The unquantized model has them transposed. */
export const GPT_OSS: PackedFormat = {
  claims: ({ name, codes }) => isGptOssCodes({ ...codes, name }),
  leaves: /_(?:blocks|scales)$/,
  layoutOf({ name, codes, members }) {
    const [experts, outputs, groups, bytes] = codes.shape;
    const shape = [experts, 32 * groups, outputs];
    const scales = memberOf(members, leafOf(name).replace(/blocks$/, "scales"), ["U8"], [experts, outputs, groups]);
    checkLayout(bytes === 16 && members.size === 2, "its blocks are not those of MXFP4");
    function decode(): Expression<Part> {
      const values = lookedUp(
        unpackedDown(transposed(reshaped(codes, [experts, outputs, 16 * groups])), shape, { bits: 4 }),
        FP4_VALUES,
      );
      return scaledByColumns(values, powersOf(transposed(scales)), 32);
    }
    return { scheme: "gpt-oss MXFP4", shape, decode };
  },
};
