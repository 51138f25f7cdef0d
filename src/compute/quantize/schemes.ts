// The schemes that are written: how each rounds, which tensors it stores, and what the configuration says of it.

import type { Resolved, Source } from "../../engine/source.ts";
import { alignmentOf, type Dtype } from "../../format/dtype.ts";
import { quote } from "../../format/text.ts";
import { applied, type Fed, widened } from "../../tensor/apply.ts";
import { type Apply, type Bytes, castOf } from "../../tensor/expression.ts";
import { literalOf, reshaped } from "../../tensor/view.ts";

/** The name of a scheme. All but the last are presets of compressed-tensors. */
export type SchemeName = "FP8_DYNAMIC" | "FP8_BLOCK" | "W8A8" | "W4A16" | "NVFP4A16" | "MXFP4A16" | "COMFY_FP8";

/** One scheme. */
export interface Preset {
  /** As kernels/quantize.ts numbers them. */
  readonly encoding: number;
  /** The dtype that the codes are stored in, and how many one element holds. */
  readonly codes: readonly [Dtype, number];
  /** The columns that share a scale, if not a whole row. */
  readonly group?: number;
  /** Whether the user may choose that number. */
  readonly hasGroupOption?: boolean;
  /** Whether as many rows share it too. The last block may have fewer. */
  readonly isBlock?: boolean;
  /** The dtype of the scales, if not that of the weight. */
  readonly scaleDtype?: Dtype;
  /** Whether it needs the largest magnitude of a whole weight before it can round any of it. */
  readonly isGlobal?: boolean;
  /** The words of compressed-tensors. */
  readonly config?: { readonly format: string; readonly strategy: string; readonly activations?: object };
}

const PER_TOKEN = { strategy: "token", group_size: null };

/** By name. */
export const SCHEMES: Readonly<Record<SchemeName, Preset>> = {
  FP8_DYNAMIC: {
    encoding: 0,
    codes: ["F8_E4M3", 1],
    config: { format: "float-quantized", strategy: "channel", activations: PER_TOKEN },
  },
  FP8_BLOCK: {
    encoding: 0,
    codes: ["F8_E4M3", 1],
    group: 128,
    isBlock: true,
    config: { format: "float-quantized", strategy: "block", activations: { strategy: "group", group_size: 128 } },
  },
  W8A8: {
    encoding: 1,
    codes: ["I8", 1],
    config: { format: "int-quantized", strategy: "channel", activations: PER_TOKEN },
  },
  W4A16: {
    encoding: 2,
    codes: ["I32", 8],
    group: 128,
    hasGroupOption: true,
    config: { format: "pack-quantized", strategy: "group" },
  },
  NVFP4A16: {
    encoding: 3,
    codes: ["U8", 2],
    group: 16,
    scaleDtype: "F8_E4M3",
    isGlobal: true,
    config: { format: "nvfp4-pack-quantized", strategy: "tensor_group" },
  },
  MXFP4A16: {
    encoding: 4,
    codes: ["U8", 2],
    group: 32,
    scaleDtype: "U8",
    config: { format: "mxfp4-pack-quantized", strategy: "group" },
  },
  COMFY_FP8: { encoding: 0, codes: ["F8_E4M3", 1], isGlobal: true },
};

/** All of them. */
export const SCHEME_NAMES = Object.keys(SCHEMES) as readonly SchemeName[];
/** Those that transformers and vLLM read. */
export const LOADER_SCHEMES: readonly SchemeName[] = SCHEME_NAMES.filter((name) => SCHEMES[name].config);

/** Without that setting, ComfyUI clips a layer's inputs at 448 on a card with FP8 units. */
const COMFY_MARKER = '{"format": "float8_e4m3fn", "full_precision_matrix_mult": true}';

/** The width of one code. */
export function bitsOf({ codes: [dtype, perElement] }: Preset): number {
  return 8 * alignmentOf(dtype) / perElement;
}

/** How many bits of F32 the dtype of a scale lacks, and its least normal value. */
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
  weight: Resolved,
  { rows, group, name }: { rows: number; group: number; name: string },
): Resolved {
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

/** The tensors that stand for a weight, by their leaves. */
export function tensorsFor(
  weight: Resolved,
  scheme: Preset,
  { name, dtype, largest = 0, isStochastic }: WeightOptions,
): [string, Resolved][] {
  const [rows, columns] = weight.shape;
  const { encoding, codes: [codesDtype, perElement], group = columns, isBlock, config } = scheme;
  const { scaleDtype = dtype === "F64" ? "F32" : dtype } = scheme;
  const groups = Math.ceil(columns / group);
  const refusal = refusalFor(name);
  const one = (value: number): Resolved => literalOf("F32", Float32Array.of(value), weight);
  // A weight of zeros, or next to that, may have any scale.
  const global = Math.fround(
    largest < 2 ** -100 ? 1 : config ? FP8_LARGEST * FP4_LARGEST / largest : largest / FP8_LARGEST,
  );
  const numbers = [encoding, ...ROUNDINGS[scaleDtype] ?? [0, 2 ** -126], global, isStochastic];
  const values: Fed<Bytes<Source>> = [widened(weight, name), 4 * columns];
  const scales = !config ? one(global) : applied(
    "quantizeScales",
    [isBlock ? [maximaOf(weight, { rows: group, group, name }), 4 * groups] : values],
    {
      shape: [isBlock ? Math.ceil(rows / group) : rows, groups],
      unitBytes: 4 * groups,
      numbers: [...isBlock ? [groups, 1] : [columns, group], ...numbers],
      refusal,
    },
  );
  const shared: Fed<Bytes<Source>>[] = isBlock ? [[scales, 4 * groups, group]] : config ? [] : [[scales]];
  const shape = [rows, columns / perElement];
  const codes = applied("quantizeCodes", [values, ...shared], {
    dtype: codesDtype,
    shape,
    unitBytes: shape[1] * alignmentOf(codesDtype),
    numbers: [columns, group, ...numbers],
    refusal,
  });
  if (!config) {
    const marker = literalOf("U8", new TextEncoder().encode(COMFY_MARKER), weight);
    return [["weight", codes], ["weight_scale", reshaped(scales, [])], ["comfy_quant", marker]];
  }
  const tensors: [string, Resolved][] = [[perElement > 1 ? "weight_packed" : "weight", codes], [
    "weight_scale",
    castOf(scales, scaleDtype, { saturate: false, name }),
  ]];
  if (codesDtype === "I32") {
    tensors.push(["weight_shape", literalOf("I64", BigInt64Array.from(weight.shape, BigInt), weight)]);
  }
  if (scheme.isGlobal) tensors.push(["weight_global_scale", one(global)]);
  return tensors;
}

/** The layers that a configuration declares quantized: those that match a target, and no entry of `ignore`. */
export interface Targeting {
  readonly targets: readonly string[];
  readonly ignore: readonly string[];
}

/** The `quantization_config`, if the scheme has one. */
export function sectionFor(
  { name, scheme, decodesOnLoad }: { name: SchemeName; scheme: Preset; decodesOnLoad?: boolean },
  { targets, ignore }: Targeting,
): object | undefined {
  const { config, codes: [dtype], group = null, isBlock, scaleDtype } = scheme;
  if (!config) return undefined;
  const { format, strategy, activations } = config;
  const common = { num_bits: bitsOf(scheme), type: dtype.startsWith("I") ? "int" : "float", symmetric: true };
  const weights = {
    ...common,
    dynamic: false,
    strategy,
    group_size: isBlock ? null : group,
    block_structure: isBlock ? [group, group] : null,
    ...scaleDtype && { scale_dtype: scaleDtype === "U8" ? "torch.uint8" : "torch.float8_e4m3fn" },
  };
  const input_activations = activations ? { ...common, dynamic: true, ...activations } : null;
  return {
    quant_method: "compressed-tensors",
    format,
    quantization_status: "compressed",
    config_groups: { [name]: { targets, format, weights, input_activations, output_activations: null } },
    ignore,
    kv_cache_scheme: null,
    ...decodesOnLoad && { dequantize: true },
  };
}
