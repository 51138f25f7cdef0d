// Counts the values of a weight that cannot be decoded. Decoding needs the order of the codes and the meaning of the
// scales, but counting needs only the width of a code, which the shapes of its companions often give.
import { FACTS } from "../../format/dtype.ts";
import { elementCount } from "../../format/shape.ts";
import type { Stored } from "../../listing/part.ts";
import type { Weight } from "../../quantized/grouping.ts";
import { readRecord } from "../../quantized/markers.ts";
import { moduleOf } from "../../quantized/names.ts";

/** What is known of the codes of such a weight. */
export interface Packing {
  /** Its family and its width. */
  readonly scheme?: string;
  /** The number of its values. */
  readonly parameters: number;
}

/** Finds a weight's companion by the last part of its name. */
type CompanionLookup = (leaf: string) => Stored | undefined;

/** Gives `undefined` if nothing confirms how many values an element of the codes holds. */
export function packingOf({ codes, companions, isMislabelled }: Weight<Stored>): Packing | undefined {
  const companion: CompanionLookup = (leaf) =>
    companions.find(({ tensor }) => tensor.name === moduleOf(codes.name) + leaf)?.tensor;
  // Packed codes are stored as integers, unless a quantizer has labelled their bytes as floats.
  if (FACTS[codes.dtype].kind === "float" && !isMislabelled) return { parameters: elementCount(codes.shape) };
  return byRecordedShape(codes, companion) ?? byZeroPoints(codes, companion) ?? byFp4Scales(codes, companion);
}

/** compressed-tensors records the shape of the values. */
function byRecordedShape(codes: Stored, companion: CompanionLookup): Packing | undefined {
  const record = companion("weight_shape");
  const bytes = record && ["I64", "I32"].includes(record.dtype) ? readRecord(record) : undefined;
  if (!bytes || codes.dtype !== "I32") return undefined;
  const lengths = new (record!.dtype === "I64" ? BigInt64Array : Int32Array)(bytes.slice().buffer);
  const [rows, columns] = Array.from<number | bigint, number>(lengths, Number);
  const fits = (bits: number): boolean => String(codes.shape) === String([rows, Math.ceil(columns * bits / 32)]);
  const [bits, other] = [1, 2, 3, 4, 5, 6, 7, 8].filter(fits);
  if (!bits || lengths.length !== 2) return undefined;
  return { scheme: other ? "compressed-tensors" : `compressed-tensors INT${bits}`, parameters: rows * columns };
}

/** GPTQ and AWQ have one zero point for each scale, packed as the codes are. */
function byZeroPoints(codes: Stored, companion: CompanionLookup): Packing | undefined {
  const zeros = companion("qzeros");
  const scales = companion("scales");
  if (codes.dtype !== "I32" || zeros?.dtype !== "I32" || !scales || zeros.shape[0] !== scales.shape[0]) {
    return undefined;
  }
  const bits = 8 * zeros.byteLength / elementCount(scales.shape);
  const parameters = 8 * codes.byteLength / bits;
  const isPlausible = [2, 3, 4, 8].includes(bits) && Number.isInteger(parameters);
  return isPlausible ? { scheme: `GPTQ or AWQ INT${bits}`, parameters } : undefined;
}

/** Only NVFP4 has bytes with FP8 scales and a second, global scale. */
function byFp4Scales(codes: Stored, companion: CompanionLookup): Packing | undefined {
  const globalScale = companion("weight_scale_2") ?? companion("weight_global_scale");
  const isNvfp4 = codes.dtype === "U8" && companion("weight_scale")?.dtype === "F8_E4M3" && globalScale;
  return isNvfp4 ? { scheme: "NVFP4", parameters: 2 * codes.byteLength } : undefined;
}
