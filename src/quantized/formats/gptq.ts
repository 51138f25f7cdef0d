// GPTQ and AWQ, and auto-round, which writes their layouts. They store the transpose, and have the same names.

import { membersOf } from "../../format/json.ts";
import { quote } from "../../format/text.ts";
import type { Part } from "../../listing/part.ts";
import {
  incremented,
  lookedUp,
  numbersOf,
  scaled,
  unpacked,
  unpackedDown,
  unpackedRows,
} from "../../tensor/decoding.ts";
import type { Expression } from "../../tensor/expression.ts";
import { literalOf, transposed } from "../../tensor/view.ts";
import { isSet, type QuantizationSettings, statedValuesOf } from "../settings.ts";
import { checkLayout, cutBy, FLOATS, groupLength, memberOf, type PackedFormat, REORDERED } from "./format.ts";

/** `gptq` stores each zero point minus 1, and `gptq_v2` does not. `gemm` is AWQ's layout. */
type Variant = "gptq" | "gptq_v2" | "gemm";

/** What auto-round calls them. */
const PACKING_FORMATS: ReadonlyMap<string, Variant> = new Map([
  ["auto", "gptq"],
  ["auto_round:auto_gptq", "gptq"],
  ["auto_round:gptq", "gptq"],
  ["auto_round", "gptq_v2"],
  ["auto_round:gptqmodel", "gptq_v2"],
  ["auto_round:auto_awq", "gemm"],
  ["auto_round:awq", "gemm"],
]);

function variantOf({ method, section }: QuantizationSettings): Variant {
  const stated = (fallback: string, ...keys: string[]): string =>
    String(keys.map((key) => section.get(key)).find(isSet) ?? fallback).toLowerCase();
  function known(name: string, variant: Variant | undefined): Variant {
    checkLayout(variant && !section.get("is_marlin_format"), `its layout is ${quote(name)}, which is not known here`);
    return variant;
  }
  if (method === "auto-round") {
    const name = stated("auto", "packing_format", "backend");
    return known(name, PACKING_FORMATS.get(name));
  }
  checkLayout(
    method === "awq" || method === "gptq",
    `its configuration names the method ${quote(String(method))}, whose layout is not known here`,
  );
  const variants: Variant[] = method === "awq" ? ["gemm"] : ["gptq", "gptq_v2"];
  const name = stated(variants[0], method === "awq" ? "version" : "checkpoint_format", "format");
  return known(name, variants.find((variant) => variant === name));
}

/**
 * The widths that are one stream of bits. GPTQModel has planes of bits for 5 to 7, and its versions disagree on what
 * the first variant subtracts from a zero point of 3 bits.
 */
function widthsOf(variant: Variant, { method }: QuantizationSettings, isGptqModel: boolean): number[] {
  if (variant === "gemm") return [4];
  if (method === "auto-round") return [2, 3, 4, 5, 6, 7, 8];
  return isGptqModel && variant === "gptq" ? [2, 4, 8] : [2, 3, 4, 8];
}

/**
 * The zero points as rows by groups. In the first variant 0 wraps around. GPTQModel subtracts from the whole word at
 * once, so a 0 also borrows from the next field, and adding the 1 back must carry.
 */
function zeroPointsOf(
  zeros: Part,
  { rows, bits, variant, carries }: { rows: number; bits: number; variant: Variant; carries: boolean },
): Expression<Part> {
  const shape = [rows, zeros.shape[0]];
  if (32 % bits === 0) {
    const words = variant === "gptq" ? incremented(zeros, { bits, carries }) : zeros;
    return numbersOf(unpackedDown(transposed(words), shape, { bits, isAwq: variant === "gemm" }), bits);
  }
  const values = Array.from({ length: 256 }, (_, code) => (code + Number(variant === "gptq")) % 2 ** bits);
  return lookedUp(transposed(unpackedRows(zeros, rows, bits)), values);
}

/** Each layer's bits and groups follow from its shapes, so layers may differ. */
export const GPTQ_AND_AWQ: PackedFormat = {
  claims: ({ members }) => members.has("qweight") && members.has("qzeros"),
  leaves: /^(?:qweight|qzeros|scales|g_idx)$/,
  layoutOf({ name, members, settings }) {
    checkLayout(settings, "it is stored by GPTQ or AWQ, and only its config.json says how. Put that beside it");
    const { method, section } = settings;
    const variant = variantOf(settings);
    const isAwq = variant === "gemm";
    const carries = /gptqmodel/i.test(String(membersOf(section.get("meta")).get("quantizer")));
    const scales = memberOf(members, "scales", FLOATS);
    const [groups, rows] = scales.shape;
    const zeroWords = memberOf(members, "qzeros", ["I32"]).shape[1];
    const bits = 32 * zeroWords / rows;
    checkLayout(
      scales.shape.length === 2 && widthsOf(variant, settings, carries).includes(bits),
      `it is ${carries ? "GPTQModel's " : ""}${method} with ${bits} bits, which is not decoded here`,
    );
    const [codeRows] = members.get("qweight")!.shape;
    const columns = isAwq ? codeRows : codeRows * 32 / bits;
    const shape = [rows, columns];
    checkLayout(Number.isInteger(columns), `its words do not hold whole codes of ${bits} bits`);
    const codes = memberOf(members, "qweight", ["I32"], [codeRows, isAwq ? zeroWords : rows]);
    const zeros = memberOf(members, "qzeros", ["I32"], [groups, zeroWords]);
    const group = groupLength(columns, groups, statedValuesOf(section, "group_size"));
    const indices = members.has("g_idx") && memberOf(members, "g_idx", ["I32"], [columns]);
    checkLayout(
      indices || !section.get("desc_act") || section.get("static_groups") || groups === 1,
      "its configuration has desc_act, and its g_idx is missing",
    );
    const family = isAwq ? "AWQ" : "GPTQ";
    return {
      scheme: `${method === "auto-round" ? method : family} INT${bits}`,
      shape,
      decode: () =>
        scaled(numbersOf((isAwq ? unpackedDown : unpacked)(transposed(codes), shape, { bits, isAwq }), bits), {
          scales: transposed(scales),
          group,
          zeroPoints: zeroPointsOf(zeros, { rows, bits, variant, carries }),
          indices: indices ? { of: indices, name } : undefined,
        }),
      cut(region) {
        const { count } = region[1];
        const stored = { shape, isTransposed: true };
        const parts = new Map([
          ["qweight", cutBy(codes, region, { ...stored, packing: { axis: isAwq ? 0 : 1, bits } })],
          ["qzeros", cutBy(zeros, region, { ...stored, groups: [1, group], packing: { axis: 0, bits } })],
          ["scales", cutBy(scales, region, { ...stored, groups: [1, group] })],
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
