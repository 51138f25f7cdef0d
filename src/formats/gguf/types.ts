import type { Dtype } from "../../format/dtype.ts";
import type { UnitKernel } from "../../tensor/workspace.ts";

/** One of ggml's tensor types. A plain type has blocks of one value. */
export interface GgmlType {
  readonly name: string;
  readonly blockValues: number;
  readonly blockBytes: number;
  /** Set for a plain type. */
  readonly dtype?: Dtype;
  /** Set for blocks that we decode: the kernel, and its settings. */
  readonly decoder?: readonly [UnitKernel, ...boolean[]];
}

const PLAIN: readonly (readonly [id: number, dtype: Dtype, bytes: number])[] = [
  [0, "F32", 4],
  [1, "F16", 2],
  [24, "I8", 1],
  [25, "I16", 2],
  [26, "I32", 4],
  [27, "I64", 8],
  [28, "F64", 8],
  [30, "BF16", 2],
];

const BLOCKED:
  readonly (readonly [id: number, name: string, values: number, bytes: number, decoder?: GgmlType["decoder"]])[] = [
    [2, "Q4_0", 32, 18, ["ggufNibbles", false, false]],
    [3, "Q4_1", 32, 20, ["ggufNibbles", true, false]],
    [6, "Q5_0", 32, 22, ["ggufNibbles", false, true]],
    [7, "Q5_1", 32, 24, ["ggufNibbles", true, true]],
    [8, "Q8_0", 32, 34, ["ggufBytes"]],
    [9, "Q8_1", 32, 36],
    [10, "Q2_K", 256, 84, ["ggufTwoBits"]],
    [11, "Q3_K", 256, 110, ["ggufThreeBits"]],
    [12, "Q4_K", 256, 144, ["ggufFourBits", false]],
    [13, "Q5_K", 256, 176, ["ggufFourBits", true]],
    [14, "Q6_K", 256, 210, ["ggufSixBits"]],
    [15, "Q8_K", 256, 292],
    [16, "IQ2_XXS", 256, 66],
    [17, "IQ2_XS", 256, 74],
    [18, "IQ3_XXS", 256, 98],
    [19, "IQ1_S", 256, 50],
    [20, "IQ4_NL", 32, 18, ["ggufNonLinear", false]],
    [21, "IQ3_S", 256, 110],
    [22, "IQ2_S", 256, 82],
    [23, "IQ4_XS", 256, 136, ["ggufNonLinear", true]],
    [29, "IQ1_M", 256, 56],
    [34, "TQ1_0", 256, 54],
    [35, "TQ2_0", 256, 66],
    [39, "MXFP4", 32, 17, ["ggufFloats"]],
    [40, "NVFP4", 64, 36, ["ggufShortFloats"]],
    [41, "Q1_0", 128, 18],
  ];

/** The types, by their ID in a GGUF file. */
export const GGML_TYPES: ReadonlyMap<number, GgmlType> = new Map<number, GgmlType>([
  ...PLAIN.map(([id, dtype, blockBytes]) => [id, { name: dtype, dtype, blockValues: 1, blockBytes }] as const),
  ...BLOCKED.map(([id, name, blockValues, blockBytes, decoder]) =>
    [id, { name, blockValues, blockBytes, decoder }] as const
  ),
]);
