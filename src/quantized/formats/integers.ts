// Integers that are packed into words of 32 bits: compressed-tensors, GPTQ, AWQ and MLX.

import { membersOf } from "../../format/json.ts";
import { elementCount } from "../../format/shape.ts";
import { formatShape, quote } from "../../format/text.ts";
import type { Part } from "../../listing/part.ts";
import { widened } from "../../tensor/apply.ts";
import {
  FP4_VALUES,
  incremented,
  lookedUp,
  numbersOf,
  powersOf,
  scaled,
  unpacked,
  unpackedDown,
} from "../../tensor/decoding.ts";
import type { Expression } from "../../tensor/expression.ts";
import { shapeOf } from "../../tensor/region.ts";
import { literalOf, reshaped, strided, transposed } from "../../tensor/view.ts";
import { readRecord } from "../markers.ts";
import { moduleOf } from "../names.ts";
import { checkLayout, cutBy, FLOATS, groupLength, memberOf, type PackedFormat } from "./format.ts";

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
    const [bits, other] = [4, 8].filter((bits) => Math.ceil(columns * bits / 32) === words);
    checkLayout(
      bits && !other && String(codes.shape) === String([rows, words]),
      `it does not hold ${formatShape(shape)} codes of 4 or 8 bits`,
    );
    const isSingle = elementCount(members.get("weight_scale")?.shape ?? [0]) === 1 && rows > 1;
    const groups = isSingle ? 1 : members.get("weight_scale")?.shape[1] ?? 1;
    const perWord = 32 / bits;
    const scales = memberOf(members, "weight_scale", FLOATS, isSingle ? undefined : [rows, groups]);
    const group = groupLength(columns, groups, settings?.blockShapes.map((block) => block.at(-1)) ?? []);
    checkLayout(
      members.has("weight_zero_point") || !settings?.isAsymmetric,
      "its configuration says that it has a zero point, which is missing",
    );
    // Older versions did not pack the zero points.
    const isPlain = members.get("weight_zero_point")?.dtype === "I8";
    const zeros = members.has("weight_zero_point") &&
      memberOf(members, "weight_zero_point", ["I32", "I8"], [isPlain ? rows : Math.ceil(rows / perWord), groups]);
    const indices = members.has("weight_g_idx") && memberOf(members, "weight_g_idx", ["I32"], [columns]);
    return {
      scheme: `compressed-tensors INT${bits}`,
      shape,
      decode() {
        const padded = unpacked(codes, [rows, words * perWord], { bits });
        const isOffset = !zeros || isPlain;
        return scaled(
          numbersOf(words * perWord === columns ? padded : strided(padded, shape, [words * perWord, 1]), bits),
          {
            scales: isSingle ? strided(scales, [rows, 1], [0, 0]) : scales,
            group,
            zero: isOffset ? 2 ** (bits - 1) : 0,
            zeroPoints: isOffset ? zeros || undefined : numbersOf(unpackedDown(zeros, [rows, groups], { bits }), bits),
            indices: indices ? { of: indices, name } : undefined,
          },
        );
      },
      cut(region) {
        checkLayout(!indices || region[1].count === columns, REORDERED);
        const by = (part: Part, ...steps: number[]): Expression<Part> => cutBy(part, region, { shape, steps });
        const lengths = shapeOf(region);
        const data = record.dtype === "I64" ? BigInt64Array.from(lengths, BigInt) : Int32Array.from(lengths);
        return new Map<string, Expression<Part>>([
          ["weight_packed", by(codes, 1, perWord)],
          ["weight_scale", isSingle ? scales : by(scales, 1, group)],
          ["weight_shape", literalOf(record.dtype, data, record)],
          ...zeros ? [["weight_zero_point", by(zeros, isPlain ? 1 : perWord, group)] as const] : [],
        ]);
      },
    };
  },
};

const REORDERED = "its columns may belong to their groups in any order, so only its rows can be cut";

/** GPTQ and AWQ store the transpose, and have the same names for different layouts. */
export const GPTQ_AND_AWQ: PackedFormat = {
  claims: ({ members }) => members.has("qweight") && members.has("qzeros"),
  leaves: /^(?:qweight|qzeros|scales|g_idx)$/,
  layoutOf({ name, members, settings }) {
    const { method, section = new Map() } = settings ?? {};
    const isAwq = method === "awq";
    checkLayout(settings, "it is stored by GPTQ or AWQ, and only its config.json says how. Put that beside it");
    checkLayout(
      isAwq || method === "gptq",
      `its configuration names the method ${quote(String(method))}, whose layout is not known here`,
    );
    const kind = String(
      isAwq
        ? section.get("version") ?? section.get("format") ?? "gemm"
        : section.get("checkpoint_format") ?? section.get("format") ?? "gptq",
    ).toLowerCase();
    checkLayout(
      (isAwq ? ["gemm"] : ["gptq", "gptq_v2"]).includes(kind) && !section.get("is_marlin_format"),
      `its layout is ${quote(kind)}, which is not known here`,
    );
    const scales = memberOf(members, "scales", FLOATS);
    const [groups, rows] = scales.shape;
    const bits = 32 * memberOf(members, "qzeros", ["I32"]).shape[1] / rows;
    const perWord = 32 / bits;
    checkLayout(
      scales.shape.length === 2 && (isAwq ? [4] : [2, 4, 8]).includes(bits),
      `it is ${method} with ${bits} bits, which is not decoded here`,
    );
    const columns = members.get("qweight")!.shape[0] * (isAwq ? 1 : perWord);
    const shape = [rows, columns];
    const codes = memberOf(members, "qweight", ["I32"], isAwq ? [columns, rows / perWord] : [columns / perWord, rows]);
    const zeros = memberOf(members, "qzeros", ["I32"], [groups, rows / perWord]);
    const group = groupLength(columns, groups, [section.get("group_size")]);
    const indices = members.has("g_idx") && memberOf(members, "g_idx", ["I32"], [columns]);
    checkLayout(
      indices || !section.get("desc_act") || section.get("static_groups") || groups === 1,
      "its configuration has desc_act, and its g_idx is missing",
    );
    // GPTQ v1 stores each zero point minus 1, so 0 wraps around. GPTQModel subtracts from the whole word at once, so a
    // 0 also borrows from the next field, and adding the 1 back must carry.
    const carries = /gptqmodel/i.test(String(membersOf(section.get("meta")).get("quantizer")));
    const trueZeros = kind === "gptq" ? incremented(zeros, { bits, carries }) : zeros;
    return {
      scheme: `${isAwq ? "AWQ" : "GPTQ"} INT${bits}`,
      shape,
      decode: () =>
        scaled(numbersOf((isAwq ? unpackedDown : unpacked)(transposed(codes), shape, { bits, isAwq }), bits), {
          scales: transposed(scales),
          group,
          zeroPoints: numbersOf(unpackedDown(transposed(trueZeros), [rows, groups], { bits, isAwq }), bits),
          indices: indices ? { of: indices, name } : undefined,
        }),
      cut(region) {
        const by = (part: Part, ...steps: number[]): Expression<Part> =>
          cutBy(part, region, { shape, steps, isTransposed: true });
        const { count } = region[1];
        const parts = new Map([
          ["qweight", isAwq ? by(codes, perWord, 1) : by(codes, 1, perWord)],
          ["qzeros", by(zeros, perWord, group)],
          ["scales", by(scales, 1, group)],
        ]);
        if (!indices || count === columns) return parts;
        checkLayout(section.get("desc_act") === false || groups === 1, REORDERED);
        return parts.set(
          "g_idx",
          literalOf("I32", Int32Array.from({ length: count }, (_, i) => Math.floor(i / group)), indices),
        );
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
