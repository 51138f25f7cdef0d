// The expressions that give a tensor's data as a GGUF file stores it.
import { alignmentOf } from "../../format/dtype.ts";
import { UsageError } from "../../format/errors.ts";
import { formatShape, quote } from "../../format/text.ts";
import { applied, widened } from "../../tensor/apply.ts";
import { ENCODERS } from "../../tensor/encoders.ts";
import { type Apply, castOf, type Expression, type Leaf } from "../../tensor/expression.ts";
import type { UnitKernel } from "../../tensor/workspace.ts";
import { GGML_TYPES } from "./types.ts";

type FloatType = "F32" | "F16" | "BF16";
type BlockType = "Q8_0" | "Q6_K" | "Q5_K" | "Q4_K" | "Q5_1" | "Q5_0" | "Q4_0";

/** The types of ggml that values can be rounded to. */
export type EncodedType = FloatType | BlockType;

/** The bits of the exponents in 32 bits of each type. */
const EXPONENTS: Readonly<Record<FloatType, number>> = { F32: 0x7f800000, F16: 0x7c007c00, BF16: 0x7f807f80 };

const BLOCK_ENCODERS: Readonly<Record<BlockType, { kernel: UnitKernel; numbers?: boolean[]; effort?: number }>> = {
  Q8_0: { kernel: "encodeBytes" },
  Q6_K: { kernel: "encodeSixBits", effort: 8 },
  Q5_K: { kernel: "encodeWithMinima", numbers: [true], effort: 8 },
  Q4_K: { kernel: "encodeWithMinima", numbers: [false], effort: 8 },
  Q5_1: { kernel: "encodeNibbles", numbers: [true, true] },
  Q5_0: { kernel: "encodeNibbles", numbers: [false, true] },
  Q4_0: { kernel: "encodeNibbles", numbers: [false, false] },
};

/** What those kernels take as one unit, and the most memory that they need for it. */
const UNIT_VALUES = 256;
const SPARE_BYTES = 4096;

function refusalFor(name: string, type: string): Apply["refusal"] {
  const detail = `the tensor ${quote(name)} has a NaN, an infinity, or a value that is too large for ${type}.`;
  return { code: "non-finite", detail, name };
}

/**
 * The floats of the tensor `name` as `type`: in that dtype, or as rows of U8 for a type with blocks. Computing it throws the
 * `Fault` `non-finite` for a NaN, an infinity, or a value or a scale that overflows.
 */
export function encodedAs<L extends Leaf>(values: Expression<L>, type: EncodedType, name: string): Expression<L> {
  return type in EXPONENTS ? asFloats(values, type as FloatType, name) : asBlocks(values, type as BlockType, name);
}

function asFloats<L extends Leaf>(values: Expression<L>, dtype: FloatType, name: string): Expression<L> {
  const settings = { library: ENCODERS, dtype, shape: values.shape, unitBytes: 64, refusal: refusalFor(name, dtype) };
  if (dtype === values.dtype || dtype === "F32") {
    const floats = dtype === "F32" ? widened(values, name) : values;
    return applied("keepFiniteFloats", [[floats, 64]], { ...settings, numbers: [EXPONENTS[dtype]] });
  }
  const isF64 = values.dtype === "F64";
  const wide = isF64 ? values : widened(values, name);
  const numbers = [isF64, dtype === "F16"];
  return applied("encodeFloats", [[wide, 32 * alignmentOf(wide.dtype)]], { ...settings, numbers });
}

function asBlocks<L extends Leaf>(values: Expression<L>, type: BlockType, name: string): Expression<L> {
  const { blockValues, blockBytes } = [...GGML_TYPES.values()].find((each) => each.name === type)!;
  const { kernel, ...settings } = BLOCK_ENCODERS[type];
  const blocks = (values.shape.at(-1) ?? 1) / blockValues;
  if (!Number.isInteger(blocks)) {
    throw new UsageError(
      `Cannot encode ${quote(name)} as ${type}: its shape is ${formatShape(values.shape)}, ` +
        `and a row must be a multiple of ${blockValues} values.`,
    );
  }
  // An F64 value that saturates is still too large for the kernel, which refuses it.
  const wide = castOf(values, "F32", { saturate: true, name });
  return applied(kernel, [[wide, 4 * UNIT_VALUES]], {
    ...settings,
    library: ENCODERS,
    dtype: "U8",
    shape: values.shape.with(-1, blocks * blockBytes),
    unitBytes: UNIT_VALUES / blockValues * blockBytes,
    spareBytes: SPARE_BYTES,
    refusal: refusalFor(name, type),
  });
}

/**
 * GGUF's MXFP4, as rows of U8, from gpt-oss's `blocks` of the shape `[..., I/32, 16]` and `scales` of `[..., I/32]`. No value
 * changes. Computing it throws the `Fault` `non-finite` for a scale that is NaN.
 */
export function repackedMxfp4<L extends Leaf>(
  blocks: Expression<L>,
  scales: Expression<L>,
  name: string,
): Expression<L> {
  return applied("repackMxfp4", [[blocks, 16], [scales, 1]], {
    library: ENCODERS,
    dtype: "U8",
    shape: scales.shape.with(-1, 17 * scales.shape.at(-1)!),
    unitBytes: 17,
    refusal: refusalFor(name, "MXFP4"),
  });
}
