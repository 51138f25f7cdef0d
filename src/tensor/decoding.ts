// The steps from packed codes to values. Each format is a few of them in a row.

import { alignmentOf } from "../format/dtype.ts";
import { elementCount } from "../format/shape.ts";
import { quote } from "../format/text.ts";
import { applied, type KernelInput, widened } from "./apply.ts";
import type { Apply, Expression, Leaf, Overflow } from "./expression.ts";
import { denseStrides } from "./strides.ts";
import { literalOf, reshaped, strided } from "./view.ts";

/** The values of the 16 codes of E2M1. */
export const FP4_VALUES: readonly number[] = [1, -1].flatMap((sign) =>
  [0, 0.5, 1, 1.5, 2, 3, 4, 6].map((value) => sign * value)
);

/** The values of the 16 codes of a signed nibble. */
export const INT4_VALUES: readonly number[] = Array.from({ length: 16 }, (_, code) => code < 8 ? code : code - 16);

/** The start of each axis of `input`, which is padded beyond `shape`. */
export function cropped<L extends Leaf>(input: Expression<L>, shape: readonly number[]): Expression<L> {
  return String(shape) === String(input.shape) ? input : strided(input, shape, denseStrides(input.shape, 1));
}

/** One byte for each code in a stream of bits, which `shape` holds. */
export function unpacked<L extends Leaf>(
  packed: Expression<L>,
  shape: readonly number[],
  { bits, isHighFirst = false }: { bits: number; isHighFirst?: boolean },
): Expression<L> {
  if (bits === 8) return reshaped(packed, shape, "U8");
  return applied("unpackStream", [[packed, bits]], { dtype: "U8", shape, unitBytes: 8, numbers: [bits, isHighFirst] });
}

/** The same for a matrix in which each row is a stream of its own, padded to whole elements. */
export function unpackedRows<L extends Leaf>(packed: Expression<L>, columns: number, bits: number): Expression<L> {
  const [rows] = packed.shape;
  const rowBytes = packed.byteLength / rows;
  const shape = [rows, columns];
  if (8 * rowBytes === columns * bits) return unpacked(packed, shape, { bits });
  const numbers = [columns, rowBytes, bits];
  return applied("unpackRows", [[packed, rowBytes]], { dtype: "U8", shape, unitBytes: columns, numbers });
}

/** The same where each element of `packed` holds the codes of several rows in one column. */
export function unpackedDown<L extends Leaf>(
  packed: Expression<L>,
  shape: readonly number[],
  { bits, isAwq = false }: { bits: number; isAwq?: boolean },
): Expression<L> {
  const columns = shape.at(-1)!;
  const wordBytes = alignmentOf(packed.dtype);
  const numbers = [columns, wordBytes, bits, isAwq];
  return applied("unpackDown", [[packed, columns * wordBytes]], {
    dtype: "U8",
    shape,
    unitBytes: columns * wordBytes * 8 / bits,
    numbers,
  });
}

/** Words of 32 bits with 1 added to each of their fields. One that overflows wraps around, and with `carries` adds to the next. */
export function incremented<L extends Leaf>(
  words: Expression<L>,
  { bits, carries }: { bits: number; carries: boolean },
): Expression<L> {
  const { dtype, shape } = words;
  return applied("incrementFields", [[words, 4]], { dtype, shape, unitBytes: 4, numbers: [bits, carries] });
}

/** For each byte of `codes`, that entry of a table of 16 or 256 values. */
export function lookedUp<L extends Leaf>(
  codes: Expression<L>,
  table: Expression<L> | readonly number[],
): Expression<L> {
  const values = "dtype" in table ? widened(table) : literalOf<L>("F32", Float32Array.from(table));
  return applied("lookUp", [[codes, 16], [values]], {
    shape: codes.shape,
    unitBytes: 64,
    numbers: [values.byteLength / 4],
  });
}

/** Codes of `bits` bits as the numbers that they spell. */
export function numbersOf<L extends Leaf>(codes: Expression<L>, bits: number): Expression<L> {
  return bits > 4 ? widened(codes) : lookedUp(codes, [...Array(16).keys()]);
}

/** The powers of two that bytes of E8M0 stand for. */
export function powersOf<L extends Leaf>(exponents: Expression<L>): Expression<L> {
  return widened(reshaped(exponents, exponents.shape, "F8_E8M0"));
}

/** What to do with each group of a row: `(value - zero - zeroPoint) * scale + bias`. */
export interface Groups<L extends Leaf> {
  readonly scales: Expression<L>;
  /** The length of a group. The last of a row may be short. */
  readonly group: number;
  /** The length of a row, if it is not that of the last axis. */
  readonly columns?: number;
  readonly zero?: number;
  readonly bias?: number;
  /** At most one of these, with a value for each group. */
  readonly zeroPoints?: Expression<L>;
  readonly biases?: Expression<L>;
  /** The group of each column as I32, and the weight's name for the error if one is out of range. */
  readonly indices?: { readonly of: Expression<L>; readonly name: string };
  /** What to do if finite values and scales give a product that F32 cannot hold. By default it becomes infinite. */
  readonly overflow?: Overflow;
}

/** What the third input of the kernel `scaleGroups` holds. */
const NO_TERMS = 0;
const ZERO_POINTS = 1;
const BIASES = 2;
/** What that kernel does with a product that overflows. */
const IGNORE = 0;
const REFUSE = 1;
const SATURATE = 2;

/** Scales F32 `values` by groups. */
export function scaled<L extends Leaf>(values: Expression<L>, options: Groups<L>): Expression<L> {
  // Adding -0 changes no value, not even the sign of a zero.
  const { scales, group, columns = values.shape.at(-1)!, zero = 0, bias = -0, zeroPoints, biases, indices } = options;
  const groups = Math.ceil(columns / group);
  const terms = zeroPoints ?? biases;
  const kindOfTerms = zeroPoints ? ZERO_POINTS : BIASES;
  const inputs: KernelInput<L>[] = [[values, 4 * columns], [widened(scales), 4 * groups]];
  if (terms) inputs.push([widened(terms), 4 * groups]);
  if (indices) inputs.push([indices.of]);
  const { overflow } = options;
  const onOverflow = overflow?.saturate ? SATURATE : REFUSE;
  return applied("scaleGroups", inputs, {
    shape: values.shape,
    unitBytes: 4 * columns,
    numbers: [columns, group, groups, terms ? kindOfTerms : NO_TERMS, zero, bias, overflow ? onOverflow : IGNORE],
    refusal: refusalOf(options),
  });
}

function refusalOf({ indices, overflow }: Groups<Leaf>): Apply["refusal"] {
  if (indices) {
    const detail = `the weight ${quote(indices.name)} gives a column a group that it has no scale for.`;
    return { code: "scaled-weight", detail, name: indices.name };
  }
  if (!overflow) return undefined;
  const { name = "" } = overflow;
  const detail = `F32 cannot hold a value of the tensor ${
    quote(name)
  } once it is scaled. To get the nearest value instead, pass { saturate: true }.`;
  return { code: "out-of-range", detail, name };
}

/** `values` times, or divided by, a tensor of one element. */
export function scaledByOne<L extends Leaf>(
  values: Expression<L>,
  number: Expression<L>,
  { isDivision = false } = {},
): Expression<L> {
  return applied("scaleAll", [[widened(values), 16], [widened(number)]], {
    shape: values.shape,
    unitBytes: 16,
    numbers: [isDivision],
  });
}

/** `values` times a tensor of one element, or of one for each of their matrices. */
export function scaledByEach<L extends Leaf>(values: Expression<L>, factors: Expression<L>): Expression<L> {
  if (elementCount(factors.shape) === 1) return scaledByOne(values, factors);
  const { shape } = values;
  const ofRows = strided(factors, shape.slice(0, 2), [1, 0]);
  return scaled(widened(values), { scales: ofRows, group: shape[2] });
}

/** F32 `values` times `factors`, which has a row for each `rows` of theirs, or else one for all. */
export function scaledByColumns<L extends Leaf>(
  values: Expression<L>,
  factors: Expression<L>,
  rows = Infinity,
): Expression<L> {
  const { shape } = values;
  const columns = shape.at(-1)!;
  const unitBytes = 4 * columns;
  return applied("scaleColumns", [[values, unitBytes], [widened(factors), unitBytes, rows]], {
    shape,
    unitBytes,
    numbers: [columns],
  });
}

/** F32 `values` with ComfyUI's rotation applied to each `size` of them, a power of 4. Applying it again undoes it. */
export function rotated<L extends Leaf>(values: Expression<L>, size: number): Expression<L> {
  const unitBytes = 4 * size;
  return applied("rotateGroups", [[values, unitBytes]], { shape: values.shape, unitBytes, numbers: [size] });
}
