// Floats of 4 and 8 bits with a scale for each short group: NVFP4, MXFP4 and MXFP8.

import { elementCount } from "../../format/shape.ts";
import type { Part } from "../../listing/part.ts";
import { applied, widened } from "../../tensor/apply.ts";
import { FP4_VALUES, lookedUp, powersOf, scaled, scaledByOne, unpacked, unpackedDown } from "../../tensor/decoding.ts";
import type { Expression } from "../../tensor/expression.ts";
import { reshaped, transposed } from "../../tensor/view.ts";
import { leafOf } from "../names.ts";
import { checkLayout, FLOATS, memberOf, type PackedFormat } from "./format.ts";

function fp4Of(codes: Part, shape: readonly number[]): Expression<Part> {
  return lookedUp(unpacked(codes, shape, { bits: 4 }), FP4_VALUES);
}

/** For bytes that each hold two FP4 codes: the shape of the values, and that of their scales. */
function shapesOf({ shape: bytes }: Part, group: number): [shape: number[], grid: number[]] {
  checkLayout(bytes.length >= 2, "it is no matrix");
  const shape = bytes.with(-1, 2 * bytes.at(-1)!);
  return [shape, shape.with(-1, shape.at(-1)! / group)];
}

/** compressed-tensors divides by its global scale. ModelOpt stores the reciprocal. */
export const NVFP4: PackedFormat = {
  claims: ({ codes, members }) =>
    codes.dtype === "U8" && (members.has("weight_global_scale") || members.has("weight_scale_2")),
  leaves: /^weight(?:_packed|_scale|_global_scale|_scale_2)?$/,
  layoutOf({ name, codes, members, settings }) {
    const isDivision = name.endsWith("weight_packed");
    const [shape, grid] = shapesOf(codes, 16);
    checkLayout(
      isDivision || settings?.method === "modelopt",
      "ModelOpt and ComfyUI have these names for different layouts, and no config.json names ModelOpt",
    );
    const scales = memberOf(members, "weight_scale", ["F8_E4M3"], grid);
    const global = memberOf(members, isDivision ? "weight_global_scale" : "weight_scale_2", FLOATS);
    checkLayout(elementCount(global.shape) === 1 && members.size === 3, "it does not have just one global scale");
    const decode = (): Expression<Part> =>
      scaled(fp4Of(codes, shape), { scales: scaledByOne(scales, global, { isDivision }), group: 16 });
    return { scheme: `${isDivision ? "compressed-tensors" : "ModelOpt"} NVFP4`, shape, decode };
  },
};

/** compressed-tensors has bytes for the codes and the scales. DeepSeek labels them I8 and F8_E8M0. */
export const MXFP4: PackedFormat = {
  claims: ({ name, codes, members }) =>
    name.endsWith("weight_packed")
      ? codes.dtype === "U8"
      : codes.dtype === "I8" && members.values().some(({ dtype }) => dtype === "F8_E8M0"),
  leaves: /^(?:weight(?:_packed|_scale|_scale_inv)?|scale)$/,
  layoutOf({ codes, members }) {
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
      settings?.method === "compressed-tensors",
      "its scale is encoded, and no config.json of compressed-tensors says how",
    );
    const { shape } = codes;
    const scales = memberOf(members, "weight_scale", ["U8"], shape.with(-1, Math.ceil(shape.at(-1)! / 32)));
    return {
      scheme: "compressed-tensors MXFP8",
      shape,
      decode: () => scaled(widened(codes), { scales: powersOf(scales), group: 32 }),
    };
  },
};

/** The MXFP4 experts of gpt-oss as transformers stores them. The unquantized model has them transposed. */
export const GPT_OSS: PackedFormat = {
  claims: ({ name, codes }) => name.endsWith("_blocks") && codes.dtype === "U8" && codes.shape.length === 4,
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
      const unitBytes = 4 * outputs;
      return applied("scaleColumns", [[values, unitBytes], [powersOf(transposed(scales)), unitBytes, 32]], {
        shape,
        unitBytes,
        numbers: [outputs],
      });
    }
    return { scheme: "gpt-oss MXFP4", shape, decode };
  },
};
