// The expressions that compute the codes and the scales of one weight.
import { alignmentOf, type Dtype } from "../../format/dtype.ts";
import { quote } from "../../format/text.ts";
import type { Unresolved, UnresolvedLeaf } from "../../listing/part.ts";
import { applied, type KernelInput, widened } from "../../tensor/apply.ts";
import { rotated } from "../../tensor/decoding.ts";
import { ENCODERS } from "../../tensor/encoders.ts";
import { type Apply, castOf } from "../../tensor/expression.ts";
import { literalOf, reshaped } from "../../tensor/view.ts";
import type { SchemePreset } from "./schemes.ts";

/** For the dtype of a scale: how many fewer mantissa bits it has than F32, and its smallest normal value. */
const ROUNDINGS: Partial<Record<Dtype, readonly number[]>> = {
  BF16: [16, 2 ** -126],
  F16: [13, 2 ** -14],
};
/** The largest values of FP8 and of FP4. */
const FP8_LARGEST = 448;
const FP4_LARGEST = 6;
const NVFP4_GROUP = 16;
/** Any scale will do for a weight whose magnitudes are below this, and 1 avoids dividing by 0. */
const NEGLIGIBLE = 2 ** -100;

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
    library: ENCODERS,
    shape: [height, groups],
    unitBytes,
    numbers: [columns, group],
    refusal: refusalFor(name),
  });
  return applied("columnMaxima", [[byRow, rows * unitBytes]], {
    library: ENCODERS,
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

/** The tensors of NVFP4. Both kernels search for the scales, since their results lie apart in a file. */
function nvfp4TensorsFor(
  weight: Unresolved,
  { name, largest = 0, isStochastic }: WeightOptions,
): [string, Unresolved][] {
  const [rows, columns] = weight.shape;
  const groups = columns / NVFP4_GROUP;
  const global = largest < NEGLIGIBLE ? 1 : Math.fround(FP8_LARGEST * FP4_LARGEST / largest);
  const inputs: KernelInput<UnresolvedLeaf>[] = [[widened(weight, name), 4 * columns]];
  const settings = {
    library: ENCODERS,
    numbers: [columns, global, isStochastic],
    spareBytes: 2 ** 13,
    effort: 2,
    refusal: refusalFor(name),
  };
  const codes = applied("nvfp4Codes", inputs, {
    ...settings,
    dtype: "U8",
    shape: [rows, columns / 2],
    unitBytes: columns / 2,
  });
  const scales = applied("nvfp4Scales", inputs, { ...settings, shape: [rows, groups], unitBytes: 4 * groups });
  return [
    ["weight_packed", codes],
    ["weight_scale", castOf(scales, "F8_E4M3", { saturate: false, name })],
    ["weight_global_scale", literalOf("F32", Float32Array.of(global), weight)],
  ];
}

/** The tensors that store a quantized weight, each with the last step of its name. */
export function tensorsFor(
  weight: Unresolved,
  scheme: SchemePreset,
  options: WeightOptions,
): [string, Unresolved][] {
  if (scheme.config && scheme.isGlobal) return nvfp4TensorsFor(weight, options);
  const { name, dtype, largest = 0, isStochastic } = options;
  const [rows, columns] = weight.shape;
  const { encoding, codes: [codesDtype, perElement], group = columns, isBlock, marker } = scheme;
  const { scaleDtype = dtype === "F64" ? "F32" : dtype } = scheme;
  const groups = Math.ceil(columns / group);
  const refusal = refusalFor(name);
  const numbers = [encoding, ...ROUNDINGS[scaleDtype] ?? [0, 2 ** -126], isStochastic];
  const rotationSize = scheme.rotationSizes?.find((size) => columns % size === 0);
  const wide = widened(weight, name);
  const values: KernelInput<UnresolvedLeaf> = [rotationSize ? rotated(wide, rotationSize) : wide, 4 * columns];
  const markerText = JSON.stringify({ ...marker, convrot_groupsize: rotationSize });
  const markerTensor = literalOf("U8", new TextEncoder().encode(markerText), weight);
  const shape = [rows, columns / perElement];
  const codesOf = (...inputs: KernelInput<UnresolvedLeaf>[]): Unresolved =>
    applied("quantizeCodes", inputs, {
      library: ENCODERS,
      dtype: codesDtype,
      shape,
      unitBytes: shape[1] * alignmentOf(codesDtype),
      numbers: [columns, group, ...numbers],
      refusal,
    });
  if (scheme.isGlobal) {
    const globalScale = literalOf("F32", Float32Array.of(largest < NEGLIGIBLE ? 1 : largest / FP8_LARGEST), weight);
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
      library: ENCODERS,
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
  if (marker) tensors.push(["comfy_quant", markerTensor]);
  return tensors;
}
