// The table of the schemes that `quantize` writes.

import { alignmentOf, type Dtype } from "../../format/dtype.ts";

/** The name of a scheme. All but those for ComfyUI are presets of compressed-tensors. */
export type SchemeName =
  | "FP8_DYNAMIC"
  | "FP8_BLOCK"
  | "W8A8"
  | "W4A16"
  | "NVFP4A16"
  | "MXFP4A16"
  | "COMFY_FP8"
  | "COMFY_INT8";

/** One scheme. */
export interface SchemePreset {
  /** As kernels/encoders/quantize.ts numbers them. */
  readonly encoding: number;
  /** The dtype that the codes are stored in, and how many one element holds. */
  readonly codes: readonly [Dtype, number];
  /** The columns that share a scale, if not a whole row. */
  readonly group?: number;
  /** Whether the user may choose `group`. */
  readonly hasGroupOption?: boolean;
  /** Whether a scale covers `group` rows too. The last block may have fewer. */
  readonly isBlock?: boolean;
  /** The dtype of the scales, if not that of the weight. */
  readonly scaleDtype?: Dtype;
  /** Whether it needs the largest magnitude of a whole weight before it can round any of it. */
  readonly isGlobal?: boolean;
  /** If rows are rotated before they are rounded: in groups of the first of these sizes that divides the row. */
  readonly rotationSizes?: readonly number[];
  /** What ComfyUI's marker says of each layer. */
  readonly marker?: object;
  /** What compressed-tensors calls its layout. Absent for ComfyUI's schemes. */
  readonly config?: { readonly format: string; readonly strategy: string; readonly activations?: object };
}

const PER_TOKEN = { strategy: "token", group_size: null };

/** The schemes by their names. */
export const SCHEMES: Readonly<Record<SchemeName, SchemePreset>> = {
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
  COMFY_FP8: {
    encoding: 0,
    codes: ["F8_E4M3", 1],
    isGlobal: true,
    // Without the second setting, ComfyUI clips a layer's inputs at 448 on a card with FP8 units.
    marker: { format: "float8_e4m3fn", full_precision_matrix_mult: true },
  },
  COMFY_INT8: {
    encoding: 5,
    codes: ["I8", 1],
    scaleDtype: "F32",
    rotationSizes: [256, 64, 16],
    marker: { format: "int8_tensorwise", convrot: true },
  },
};

/** The names of all schemes. */
export const SCHEME_NAMES = Object.keys(SCHEMES) as readonly SchemeName[];
/** Those that transformers and vLLM read. */
export const LOADER_SCHEMES: readonly SchemeName[] = SCHEME_NAMES.filter((name) => SCHEMES[name].config);

/** The width of one code. */
export function bitsOf({ codes: [dtype, perElement] }: SchemePreset): number {
  return 8 * alignmentOf(dtype) / perElement;
}
