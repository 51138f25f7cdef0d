// The expressions that compute the codes and the scales of one weight.
import { alignmentOf, type Dtype } from "../../format/dtype.ts";
import { quote } from "../../format/text.ts";
import type { Unresolved, UnresolvedLeaf } from "../../listing/part.ts";
import { applied, type KernelInput, widened } from "../../tensor/apply.ts";
import { rotated } from "../../tensor/decoding.ts";
import { type Apply, castOf } from "../../tensor/expression.ts";
import { literalOf, reshaped } from "../../tensor/view.ts";
import type { SchemePreset } from "./schemes.ts";

/** For the dtype of a scale: how many fewer mantissa bits it has than F32, and its smallest normal value. */
const ROUNDINGS: Partial<Record<Dtype, readonly number[]>> = {
  BF16: [16, 2 ** -126],
  F16: [13, 2 ** -14],
  F8_E4M3: [20, 2 ** -6],
};
/** The largest values of FP8 and of FP4. */
const FP8_LARGEST = 448;
const FP4_LARGEST = 6;

function refusalFor(name: string): Apply["refusal"] {
  return {
    code: "non-finite",
    detail: `the tensor ${quote(name)} has a NaN or an infinity, which cannot be quantized.`,
    name,
  };
}

/** The largest magnitude in each block of `rows` by `group`. */
export function maximaOf(
  weight: Unresolved,
  { rows, group, name }: { rows: number; group: number; name: string },
): Unresolved {
  const [height, columns] = weight.shape;
  const groups = Math.ceil(columns / group);
  const unitBytes = 4 * groups;
  const byRow = applied("groupMaxima", [[widened(weight, name), 4 * columns]], {
    shape: [height, groups],
    unitBytes,
    numbers: [columns, group],
    refusal: refusalFor(name),
  });
  return applied("columnMaxima", [[byRow, rows * unitBytes]], {
    shape: [Math.ceil(height / rows), groups],
    unitBytes,
    numbers: [groups, rows],
  });
}

/** What is known of one weight beside its values. */
interface WeightOptions {
  readonly name: string;
  /** The dtype that it would have unquantized. */
  readonly dtype: Dtype;
  /** Its largest magnitude, which a scheme that `isGlobal` needs. */
  readonly largest?: number;
  /** Rounds up or down without bias, and not to the nearest code. */
  readonly isStochastic: boolean;
}

/** The scale of a whole weight: a factor for ComfyUI, and a divisor for NVFP4. */
function globalScaleOf({ config }: SchemePreset, largest: number): number {
  // Any scale will do for a weight of zeros, and 1 avoids dividing by 0.
  if (largest < 2 ** -100) return 1;
  return Math.fround(config ? FP8_LARGEST * FP4_LARGEST / largest : largest / FP8_LARGEST);
}

/** The tensors that store a quantized weight, each with the last step of its name. */
export function tensorsFor(
  weight: Unresolved,
  scheme: SchemePreset,
  { name, dtype, largest = 0, isStochastic }: WeightOptions,
): [string, Unresolved][] {
  const [rows, columns] = weight.shape;
  const { encoding, codes: [codesDtype, perElement], group = columns, isBlock, marker } = scheme;
  const { scaleDtype = dtype === "F64" ? "F32" : dtype } = scheme;
  const groups = Math.ceil(columns / group);
  const refusal = refusalFor(name);
  const global = globalScaleOf(scheme, largest);
  const globalScale = literalOf("F32", Float32Array.of(global), weight);
  const numbers = [encoding, ...ROUNDINGS[scaleDtype] ?? [0, 2 ** -126], global, isStochastic];
  const rotationSize = scheme.rotationSizes?.find((size) => columns % size === 0);
  const wide = widened(weight, name);
  const values: KernelInput<UnresolvedLeaf> = [rotationSize ? rotated(wide, rotationSize) : wide, 4 * columns];
  const markerText = JSON.stringify({ ...marker, convrot_groupsize: rotationSize });
  const markerTensor = literalOf("U8", new TextEncoder().encode(markerText), weight);
  const shape = [rows, columns / perElement];
  const codesOf = (...inputs: KernelInput<UnresolvedLeaf>[]): Unresolved =>
    applied("quantizeCodes", inputs, {
      dtype: codesDtype,
      shape,
      unitBytes: shape[1] * alignmentOf(codesDtype),
      numbers: [columns, group, ...numbers],
      refusal,
    });
  if (marker && scheme.isGlobal) {
    return [
      ["weight", codesOf(values, [globalScale])],
      ["weight_scale", reshaped(globalScale, [])],
      ["comfy_quant", markerTensor],
    ];
  }
  const scales = applied(
    "quantizeScales",
    [isBlock ? [maximaOf(weight, { rows: group, group, name }), 4 * groups] : values],
    {
      shape: [isBlock ? Math.ceil(rows / group) : rows, groups],
      unitBytes: 4 * groups,
      numbers: [...isBlock ? [groups, 1] : [columns, group], ...numbers],
      refusal,
    },
  );
  // A block's scale depends on other rows. For the other schemes, the kernel derives the scales from the row itself.
  const codes = isBlock ? codesOf(values, [scales, 4 * groups, group]) : codesOf(values);
  const tensors: [string, Unresolved][] = [
    [perElement > 1 ? "weight_packed" : "weight", codes],
    ["weight_scale", castOf(scales, scaleDtype, { saturate: false, name })],
  ];
  if (codesDtype === "I32") {
    tensors.push(["weight_shape", literalOf("I64", BigInt64Array.from(weight.shape, BigInt), weight)]);
  }
  if (scheme.isGlobal) tensors.push(["weight_global_scale", globalScale]);
  if (marker) tensors.push(["comfy_quant", markerTensor]);
  return tensors;
}
