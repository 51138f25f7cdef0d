// ComfyUI's formats that are more than codes times a scale. Only its markers tell them from others with the same names.
import type { Dtype } from "../../format/dtype.ts";
import { elementCount, roundUp } from "../../format/shape.ts";
import { formatShape, quote } from "../../format/text.ts";
import type { Part } from "../../listing/part.ts";
import { applied, widened } from "../../tensor/apply.ts";
import {
  cropped,
  FP4_VALUES,
  INT4_VALUES,
  lookedUp,
  rotated,
  scaled,
  scaledByEach,
  unpacked,
} from "../../tensor/decoding.ts";
import { type Expression, sliceOf } from "../../tensor/expression.ts";
import type { Span } from "../../tensor/region.ts";
import { reshaped, strided } from "../../tensor/view.ts";
import {
  checkLayout,
  checkWholeSteps,
  cutBy,
  FLOATS,
  globalScaleOf,
  memberOf,
  type PackedFormat,
  type PackedWeight,
} from "./format.ts";

/** The scales of NVFP4 and MXFP8 are stored in tiles of this many rows and columns, as the GPU reads them. */
const TILE_ROWS = 128;
const TILE_COLUMNS = 4;
/** How many codes of a row or a column are looked at, to see whether it is padding. */
const PROBED_CODES = 64;

/** INT8 and INT4 with a scale for each row, whose columns were rotated in groups before they were rounded. */
export const COMFY_ROTATED: PackedFormat = {
  claims: ({ marker }) => marker?.rotationSize !== undefined,
  leaves: /^(?:weight(?:_scale)?|comfy_quant)$/,
  layoutOf({ codes, members, marker }) {
    const size = marker!.rotationSize!;
    const perByte = marker!.format === "convrot_w4a4" ? 2 : 1;
    const columns = perByte * codes.shape.at(-1)!;
    const shape = codes.shape.with(-1, columns);
    checkLayout(
      size >= 4 && 4 ** Math.round(Math.log2(size) / 2) === size && columns % size === 0,
      `its convrot_groupsize is ${size}, which is no power of 4 that divides its ${columns} columns`,
    );
    const scales = memberOf(members, "weight_scale", FLOATS);
    const grid = shape.with(-1, 1);
    const isSingle = elementCount(scales.shape) === 1;
    checkLayout(
      isSingle || [grid, shape.slice(0, -1)].some((fitting) => String(fitting) === String(scales.shape)),
      `its weight_scale is ${formatShape(scales.shape)}, and should be ${formatShape(grid)}`,
    );
    return {
      scheme: `ComfyUI rotated INT${8 / perByte}`,
      shape,
      decode() {
        const numbers = perByte === 1 ? widened(codes) : lookedUp(unpacked(codes, shape, { bits: 4 }), INT4_VALUES);
        const ofRows = isSingle ? strided(scales, grid, grid.map(() => 0)) : scales;
        return rotated(scaled(numbers, { scales: ofRows, group: columns }), size);
      },
      cut(region) {
        checkWholeSteps(region, shape, shape.map(() => 1).with(-1, size));
        const rows = region.with(-1, { start: 0, step: 1, count: 1, dropped: false }).slice(0, scales.shape.length);
        return new Map([
          ["weight", cutBy(codes, region, { shape, packing: { axis: shape.length - 1, bits: 8 / perByte } })],
          ["weight_scale", isSingle ? scales : sliceOf(scales, rows)],
        ]);
      },
    };
  },
};

/** NVFP4 and MXFP8. Both axes of the codes are padded with zeros to a multiple of the group. */
export const COMFY_TILED: PackedFormat = {
  claims: ({ marker }) => marker?.format === "nvfp4" || marker?.format === "mxfp8",
  leaves: /^(?:weight(?:_scale(?:_2)?)?|comfy_quant)$/,
  layoutOf(weight) {
    const { codes, members, marker } = weight;
    const isFp4 = marker!.format === "nvfp4";
    const group = isFp4 ? 16 : 32;
    const padded = codes.shape.with(-1, (isFp4 ? 2 : 1) * codes.shape.at(-1)!);
    const stack = padded.slice(0, -2);
    const [rows, columns] = padded.slice(-2);
    checkLayout(columns % group === 0, `its rows are not whole groups of ${group}, as those of ${marker!.format} are`);
    const grid = padded.with(-1, columns / group);
    const scaleDtype = isFp4 ? "F8_E4M3" : "F8_E8M0";
    const tiledShape = [...stack, roundUp(rows, TILE_ROWS), roundUp(columns / group, TILE_COLUMNS)];
    const tiled = memberOf(members, "weight_scale", [scaleDtype, "U8"], tiledShape);
    const global = isFp4 ? globalScaleOf(members, "weight_scale_2", grid) : undefined;
    checkLayout(isFp4 || !members.has("weight_scale_2"), "it has a weight_scale_2, which mxfp8 has not");
    const known = knownLengthsOf(weight, padded, group);
    const shape = padded.map((length, axis) => known[axis] ?? length);
    return {
      scheme: `ComfyUI ${marker!.format.toUpperCase()}`,
      shape,
      decode() {
        let scales = cropped(untiled(tiled, scaleDtype), grid);
        for (const axis of [stack.length, stack.length + 1]) {
          if (known[axis] === undefined && padded[axis] % group === 0) {
            scales = unlessPadded(scales, weight, axis, group);
          }
        }
        const values = isFp4
          ? lookedUp(unpacked(codes, padded, { bits: 4, isHighFirst: true }), FP4_VALUES)
          : widened(codes);
        return cropped(scaled(values, { scales: global ? scaledByEach(scales, global) : scales, group }), shape);
      },
    };
  },
};

/** The lengths of the axes before padding, as far as the marker or the bias gives them. */
function knownLengthsOf(
  { marker, biasShape }: PackedWeight,
  padded: readonly number[],
  group: number,
): readonly number[] {
  const lengths = marker!.shape ?? biasShape ?? [];
  const fits = (length: number, axis: number): boolean =>
    length === padded[axis] ||
    (axis >= padded.length - 2 && Number.isInteger(length) && roundUp(length, group) === padded[axis]);
  checkLayout(
    Array.isArray(lengths) && lengths.every(fits),
    `its ${marker!.shape ? "marker" : "bias"} has a shape that does not pad to ${formatShape(padded)}`,
  );
  return lengths;
}

/** Tiled scales in the order of their rows. A tile has rows 0, 32, 64 and 96 first, then rows 1, 33, and so on. */
function untiled(tiled: Part, dtype: Dtype): Expression<Part> {
  const columns = tiled.shape.at(-1)!;
  const bands = elementCount(tiled.shape) / (TILE_ROWS * columns);
  const axes = [bands, 4, 32, columns / TILE_COLUMNS, TILE_COLUMNS];
  const strides = [TILE_ROWS * columns, TILE_COLUMNS, 4 * TILE_COLUMNS, TILE_ROWS * TILE_COLUMNS, 1];
  return reshaped(strided(tiled, axes, strides), tiled.shape, dtype);
}

/** `scales`, with a refusal to be read if the codes end in zeros along `axis`, since the true length is then unknown. */
function unlessPadded(
  scales: Expression<Part>,
  { name, codes }: PackedWeight,
  axis: number,
  group: number,
): Expression<Part> {
  const isRow = axis < codes.shape.length - 1;
  const isPairs = codes.dtype === "U8" && !isRow;
  const probeAt = (fromEnd: number): Expression<Part> =>
    sliceOf(
      codes,
      codes.shape.map((length, other): Span => {
        const count = other === axis || other < codes.shape.length - 2 ? 1 : Math.min(length, PROBED_CODES);
        return { start: other === axis ? length - fromEnd : 0, step: 1, count, dropped: false };
      }),
    );
  const edge = probeAt(1);
  const detail =
    `the quantized weight ${quote(name)} cannot be dequantized: its last ${isRow ? "row" : "column"} holds ` +
    `zeros, so it seems padded to a multiple of ${group}, and the file does not store its true shape.`;
  return applied("refusePadding", [[scales, 16], [edge], [probeAt(isPairs ? group / 2 : group)]], {
    dtype: scales.dtype,
    shape: scales.shape,
    unitBytes: 16,
    numbers: [edge.byteLength, isPairs ? 0x0f : 0xff],
    refusal: { code: "scaled-weight", detail, name },
  });
}
