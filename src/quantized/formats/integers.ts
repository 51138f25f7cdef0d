// Integers that are packed into words of 32 bits: compressed-tensors and MLX.

import { membersOf } from "../../format/json.ts";
import { elementCount } from "../../format/shape.ts";
import { formatShape, quote } from "../../format/text.ts";
import type { Part } from "../../listing/part.ts";
import { widened } from "../../tensor/apply.ts";
import { FP4_VALUES, lookedUp, numbersOf, powersOf, scaled, unpacked, unpackedRows } from "../../tensor/decoding.ts";
import type { Expression } from "../../tensor/expression.ts";
import { shapeOf } from "../../tensor/region.ts";
import { literalOf, reshaped, strided, transposed } from "../../tensor/view.ts";
import { readRecord } from "../markers.ts";
import { moduleOf } from "../names.ts";
import {
  checkLayout,
  type Coverage,
  cutBy,
  FLOATS,
  groupLength,
  memberOf,
  type PackedFormat,
  REORDERED,
} from "./format.ts";

/**
 * The `pack-quantized` format of compressed-tensors. Codes and zero points are offset by half their range, to be
 * unsigned.
 */
export const PACKED_INTEGERS: PackedFormat = {
  claims: ({ name, codes }) => name.endsWith("weight_packed") && codes.dtype === "I32",
  leaves: /^weight_(?:packed|scale|zero_point|shape|g_idx)$/,
  layoutOf({ name, codes, members, settings }) {
    checkLayout(
      [undefined, "compressed-tensors"].includes(settings?.method),
      `its configuration names the method ${quote(String(settings?.method))}`,
    );
    const record = memberOf(members, "weight_shape", ["I64", "I32"], [2]);
    const bytes = readRecord(record);
    checkLayout(bytes, "its weight_shape cannot be read here");
    const shape = Array.from<number | bigint, number>(
      new (record.dtype === "I64" ? BigInt64Array : Int32Array)(bytes.slice().buffer),
      Number,
    );
    const [rows, columns] = shape;
    const words = codes.shape[1];
    // Several widths fill the same words only in rows of under 32 codes.
    const fitting = [1, 2, 3, 4, 5, 6, 7, 8].filter((bits) => Math.ceil(columns * bits / 32) === words);
    const [bits, other] = fitting.length > 1 ? fitting.filter((bits) => settings?.widths.includes(bits)) : fitting;
    checkLayout(
      bits && !other && String(codes.shape) === String([rows, words]),
      `it does not hold ${formatShape(shape)} codes of one width from 1 to 8 bits`,
    );
    const isSingle = elementCount(members.get("weight_scale")?.shape ?? [0]) === 1 && rows > 1;
    const groups = isSingle ? 1 : members.get("weight_scale")?.shape[1] ?? 1;
    const scales = memberOf(members, "weight_scale", FLOATS, isSingle ? undefined : [rows, groups]);
    const group = groupLength(columns, groups, settings?.blockShapes.map((block) => block.at(-1)) ?? []);
    checkLayout(
      members.has("weight_zero_point") || !settings?.isAsymmetric,
      "its configuration says that it has a zero point, which is missing",
    );
    // A single zero point is not packed, and in older versions none is.
    const isPlain = members.get("weight_zero_point")?.dtype === "I8";
    const zeros = members.has("weight_zero_point") &&
      memberOf(
        members,
        "weight_zero_point",
        ["I32", "I8"],
        isPlain ? scales.shape : [Math.ceil(rows * bits / 32), groups],
      );
    const indices = members.has("weight_g_idx") && memberOf(members, "weight_g_idx", ["I32"], [columns]);
    return {
      scheme: `compressed-tensors INT${bits}`,
      shape,
      decode() {
        const spread = (part: Part): Expression<Part> => isSingle ? strided(part, [rows, 1], [0, 0]) : part;
        const zeroPointsOf = (part: Part): Expression<Part> =>
          isPlain ? spread(part) : transposed(unpackedRows(transposed(part), rows, bits));
        return scaled(numbersOf(unpackedRows(codes, columns, bits), bits), {
          scales: spread(scales),
          group,
          zero: !zeros || isPlain ? 2 ** (bits - 1) : 0,
          zeroPoints: zeros ? zeroPointsOf(zeros) : undefined,
          indices: indices ? { of: indices, name } : undefined,
        });
      },
      cut(region) {
        checkLayout(!indices || region[1].count === columns, REORDERED);
        const ofGroups = (part: Part, packing?: Coverage["packing"]): Expression<Part> =>
          elementCount(part.shape) === 1 && !packing
            ? part
            : cutBy(part, region, { shape, groups: [1, group], packing });
        const lengths = shapeOf(region);
        const data = record.dtype === "I64" ? BigInt64Array.from(lengths, BigInt) : Int32Array.from(lengths);
        return new Map<string, Expression<Part>>([
          ["weight_packed", cutBy(codes, region, { shape, packing: { axis: 1, bits } })],
          ["weight_scale", ofGroups(scales)],
          ["weight_shape", literalOf(record.dtype, data, record)],
          ...zeros ? [["weight_zero_point", ofGroups(zeros, isPlain ? undefined : { axis: 0, bits })] as const] : [],
        ]);
      },
    };
  },
};

/**
 * MLX's shapes fit several bit widths, so its configuration is required. A layer may have settings of its own there.
 */
export const MLX: PackedFormat = {
  claims: ({ codes, members }) => codes.dtype === "U32" && members.has("scales"),
  leaves: /^(?:weight|scales|biases)$/,
  layoutOf({ name, codes, members, settings }) {
    checkLayout(
      settings && settings.method === undefined,
      "it is stored by MLX, and only its config.json gives its bits. Put that beside it",
    );
    const own = membersOf(settings.section.get(moduleOf(name).slice(0, -1)));
    const section = own.size > 0 ? own : settings.section;
    const [bits, group] = ["bits", "group_size"].map((key) => Number(section.get(key)));
    const mode = String(section.get("mode") ?? "affine");
    const widths = new Map([["affine", [2, 3, 4, 5, 6, 8]], ["mxfp4", [4]], ["nvfp4", [4]], ["mxfp8", [8]]]).get(mode);
    checkLayout(widths?.includes(bits), `MLX's mode ${quote(mode)} with ${bits} bits is not known here`);
    const isAffine = mode === "affine";
    const shape = codes.shape.with(-1, codes.shape.at(-1)! * 32 / bits);
    const grid = shape.with(-1, shape.at(-1)! / group);
    const scales = memberOf(members, "scales", isAffine ? FLOATS : ["U8"], grid);
    checkLayout(isAffine || !members.has("biases"), `it has biases, which ${mode} has not`);
    const biases = isAffine ? memberOf(members, "biases", FLOATS, grid) : undefined;
    return {
      scheme: `MLX ${isAffine ? `INT${bits}` : mode.toUpperCase()}`,
      shape,
      decode() {
        const bytes = unpacked(codes, shape, { bits });
        if (isAffine) return scaled(numbersOf(bytes, bits), { scales, biases, group });
        const values = bits === 8 ? widened(reshaped(codes, shape, "F8_E4M3")) : lookedUp(bytes, FP4_VALUES);
        return scaled(values, {
          scales: mode === "nvfp4" ? reshaped(scales, grid, "F8_E4M3") : powersOf(scales),
          group,
        });
      },
    };
  },
};

/** One-byte codes with scales and zero points, which is how compressed-tensors stores asymmetric INT8. */
export const ZERO_POINTS: PackedFormat = {
  claims: ({ codes, members }) => ["I8", "F8_E4M3"].includes(codes.dtype) && members.has("weight_zero_point"),
  leaves: /^weight(?:_scale|_zero_point)?$/,
  layoutOf({ codes, members, settings }) {
    checkLayout(
      settings?.method === "compressed-tensors",
      "only the configuration of compressed-tensors settles what its zero point means",
    );
    const { shape } = codes;
    const [rows, columns] = shape;
    const scales = memberOf(members, "weight_scale", FLOATS);
    const isSingle = elementCount(scales.shape) === 1;
    checkLayout(
      shape.length === 2 && (isSingle || (scales.shape.length === 2 && scales.shape[0] === rows)),
      "it has zero points, and no scale for each row",
    );
    const zeros = memberOf(members, "weight_zero_point", [codes.dtype], scales.shape);
    const group = groupLength(
      columns,
      isSingle ? 1 : scales.shape[1],
      settings.blockShapes.map((block) => block.at(-1)),
    );
    const spread = (part: Part): Expression<Part> => isSingle ? strided(part, [rows, 1], [0, 0]) : part;
    const decode = (): Expression<Part> =>
      scaled(widened(codes), { scales: spread(scales), zeroPoints: spread(zeros), group });
    return { scheme: `compressed-tensors ${codes.dtype === "I8" ? "INT8" : "FP8"}`, shape, decode };
  },
};
