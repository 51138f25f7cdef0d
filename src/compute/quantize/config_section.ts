// The `quantization_config` that tells a loader how a model is quantized.
import { bitsOf, type SchemeName, type SchemePreset } from "./schemes.ts";

/** The layers that a configuration declares quantized: those that match a target, and no entry of `ignore`. */
export interface LayerTargets {
  readonly targets: readonly string[];
  readonly ignore: readonly string[];
}

/** The `quantization_config`, if the scheme has one. */
export function sectionFor(
  { name, scheme, decodesOnLoad }: { name: SchemeName; scheme: SchemePreset; decodesOnLoad?: boolean },
  { targets, ignore }: LayerTargets,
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
