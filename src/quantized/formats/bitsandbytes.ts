import { alignmentOf } from "../../format/dtype.ts";
import { membersOf } from "../../format/json.ts";
import { elementCount } from "../../format/shape.ts";
import { formatShape } from "../../format/text.ts";
import type { Part } from "../../listing/part.ts";
import { widened } from "../../tensor/apply.ts";
import { lookedUp, scaled, scaledByOne, unpacked } from "../../tensor/decoding.ts";
import type { Expression } from "../../tensor/expression.ts";
import { shapeOf } from "../../tensor/region.ts";
import { literalOf, reshaped } from "../../tensor/view.ts";
import { readRecord } from "../markers.ts";
import { PACKING_RECORD } from "../names.ts";
import { checkLayout, cutBy, FLOATS, memberOf, type PackedFormat } from "./format.ts";

const STATE_LEAF = /^weight\.quant_state\.bitsandbytes__(?:nf4|fp4)$/;

/**
 * NF4 and FP4. The blocks run over the flattened weight, whose bytes may be stored under any dtype. A tensor of JSON,
 * the quantization state, gives the real shape.
 */
export const BITSANDBYTES_4: PackedFormat = {
  claims: ({ members }) => members.keys().some((leaf) => PACKING_RECORD.test(leaf)),
  leaves: /^weight(?:\.(?:nested_)?(?:absmax|quant_map)|\.quant_state\.bitsandbytes__(?:nf4|fp4))?$/,
  layoutOf({ codes, members }) {
    const stateLeaf = members.keys().find((leaf) => STATE_LEAF.test(leaf));
    checkLayout(stateLeaf, "the record of bitsandbytes that gives its shape is missing");
    const record = members.get(stateLeaf)!;
    const state = membersOf(new TextDecoder().decode(readRecord(record)));
    const shape = state.get("shape");
    const [group, nestedGroup, offset] = ["blocksize", "nested_blocksize", "nested_offset"].map((key) =>
      state.get(key) as number
    );
    const isLength = (value: unknown): boolean => Number.isSafeInteger(value) && value as number > 0;
    const isNested = members.has("weight.nested_absmax");
    const isSound = Array.isArray(shape) && shape.every(isLength) && isLength(group) && group <= MAX_BLOCK;
    checkLayout(
      isSound && (!isNested || (isLength(nestedGroup) && nestedGroup <= MAX_BLOCK && Number.isFinite(offset))),
      "the record of bitsandbytes cannot be read here",
    );
    const count = elementCount(shape);
    const blocks = Math.ceil(count / group);
    checkLayout(codes.byteLength === Math.ceil(count / 2), `it does not hold ${formatShape(shape)} codes of 4 bits`);
    const table = memberOf(members, "weight.quant_map", FLOATS, [16]);
    const maxima = memberOf(members, "weight.absmax", isNested ? ["U8"] : FLOATS, [blocks]);
    const nested = isNested && memberOf(members, "weight.nested_absmax", FLOATS, [Math.ceil(blocks / nestedGroup)]);
    const scales = nested
      ? scaled(lookedUp(maxima, memberOf(members, "weight.nested_quant_map", FLOATS, [256])), {
        scales: nested,
        group: nestedGroup,
        columns: nestedGroup,
        bias: offset,
      })
      : maxima;
    return {
      scheme: `bitsandbytes ${stateLeaf.slice(-3).toUpperCase()}`,
      shape,
      decode: () =>
        scaled(lookedUp(unpacked(codes, shape, { bits: 4, isHighFirst: true }), table), {
          scales,
          group,
          columns: group,
        }),
      cut(region) {
        const [rows, columns] = shape;
        const perItem = 2 * alignmentOf(codes.dtype);
        const isByRows = region[1]?.count === columns;
        checkLayout(
          shape.length === 2 && (isByRows || (!nested && columns % group === 0)),
          "its blocks run on from row to row, so only its rows can be cut",
        );
        const { start, count: taken, ...rest } = region[0];
        const flat = [{ ...rest, start: start * columns, count: taken * columns }];
        const by = (part: Expression<Part>, step: number): Expression<Part> => {
          const cut = isByRows
            ? cutBy(reshaped(part, [elementCount(part.shape)]), flat, { shape: [count], groups: [step] })
            : cutBy(reshaped(part, [rows, columns / step]), region, { shape, groups: [1, step] });
          return reshaped(cut, part.shape.with(0, elementCount(cut.shape)));
        };
        const text = JSON.stringify({ ...Object.fromEntries(state), shape: shapeOf(region) });
        return new Map<string, Expression<Part>>([
          ["weight", by(codes, perItem)],
          ["weight.absmax", by(maxima, group)],
          [stateLeaf, literalOf("U8", new TextEncoder().encode(text), record)],
          ...nested ? [["weight.nested_absmax", by(nested, group * nestedGroup)] as const] : [],
        ]);
      },
    };
  },
};

/** A limit on the block size that a file may state. bitsandbytes itself allows up to 4,096. */
const MAX_BLOCK = 2 ** 16;

/** LLM.int8(). The tensor `SCB` has the largest magnitude of each row, which the code 127 stands for. */
export const BITSANDBYTES_8: PackedFormat = {
  claims: ({ codes, members }) => codes.dtype === "I8" && members.has("SCB"),
  leaves: /^(?:weight|SCB|weight_format)$/,
  layoutOf({ codes, members }) {
    const { shape } = codes;
    const maxima = memberOf(members, "SCB", FLOATS, shape.slice(0, 1));
    const order = members.get("weight_format");
    checkLayout(
      shape.length === 2 && (!order || readRecord(order)?.every((byte) => byte === 0)),
      "its weight_format does not say that it lies in rows",
    );
    const scales = scaledByOne(maxima, literalOf("F32", Float32Array.of(127)), { isDivision: true });
    return { scheme: "bitsandbytes INT8", shape, decode: () => scaled(widened(codes), { scales, group: shape[1] }) };
  },
};
