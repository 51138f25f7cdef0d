// Whether a model's tensors match its `quantization_config`. A loader builds each layer as that section declares it. If
// a declared layer has no stored scale, its output is NaN. If a quantized one is not declared, its codes load as weights.

import { architectureOf, type Config } from "../../architectures/lookup.ts";
import { parentOf } from "../../architectures/row.ts";
import { explain, Fault, type TensorfileError } from "../../format/errors.ts";
import { lastStepOf } from "../../format/file_kinds.ts";
import { membersOf } from "../../format/json.ts";
import { modelOfIndex } from "../../format/shard_index.ts";
import { quote } from "../../format/text.ts";
import { contentsOf, type ModelSource } from "../../model/model_source.ts";
import { groupingOf } from "../../model/weights.ts";
import { readConfig } from "../../open/home/beside.ts";
import { UnreadableConfigError } from "../../open/parse_config.ts";
import { isSet, SECTION_KEY } from "../../quantized/settings.ts";
import { compressedTensorsMismatch } from "./compressed_tensors.ts";
import { type DeclaredLayer, layersOf } from "./layers.ts";

/** The methods whose loaders expect codes in the file. Some others quantize as they load. */
const STORED_METHODS = [
  "compressed-tensors",
  "fp8",
  "fbgemm_fp8",
  "gptq",
  "awq",
  "bitsandbytes",
  "auto-round",
  "mxfp4",
];

/** Whether the file or index at `path` is the one that a configuration beside it describes. */
export function isConfiguredModel(path: string): boolean {
  const name = lastStepOf(path);
  return /^(?:diffusion_pytorch_)?model\.safetensors$/.test(modelOfIndex(name) ?? name);
}

/** The error for the first layer of `model` that is not as its configuration declares, if there is one. */
export async function findFalseDeclaration(
  model: ModelSource,
  signal?: AbortSignal,
): Promise<TensorfileError | undefined> {
  const { catalog } = contentsOf(model);
  const config = await readConfig(catalog, signal).catch((error) =>
    error instanceof UnreadableConfigError ? error : Promise.reject(error)
  );
  if (config instanceof UnreadableConfigError) return config;
  const section = sectionOf(config);
  const method = String(section.get("quant_method"));
  if (!STORED_METHODS.includes(method)) return undefined;
  const layers = layersOf(model, config, await architectureOf(config));
  const declaresWeights = method !== "compressed-tensors";
  const mismatchOf = declaresWeights ? skipListMismatch(section) : compressedTensorsMismatch(section, model);
  const refuse = (detail: string, tensor?: string): TensorfileError =>
    explain("use", new Fault("scaled-weight", `its ${SECTION_KEY} ${detail}.`, tensor), catalog);
  for (const layer of layers) {
    const mismatch = mismatchOf(layer);
    if (mismatch) return refuse(mismatch, layer.tensor);
  }
  const odd = findOddExpert(layers);
  if (odd) {
    return refuse(`leaves ${quote(odd.name)} unquantized, but loaders take the experts of a block as one`, odd.tensor);
  }
  const isPlain = declaresWeights && groupingOf(catalog).weights.size === 0;
  return isPlain ? refuse(`names the method ${quote(method)}, but no weight is quantized`) : undefined;
}

/** An expert that is not quantized although another of its block is. */
function findOddExpert(layers: readonly DeclaredLayer[]): DeclaredLayer | undefined {
  const experts = layers.filter(({ kind }) => kind === "experts");
  const blocks = new Set(experts.filter(({ isQuantized }) => isQuantized).map(({ loaded }) => parentOf(loaded[0])));
  return experts.find(({ isQuantized, loaded }) => !isQuantized && blocks.has(parentOf(loaded[0])));
}

function sectionOf(config: Config): Map<string, unknown> {
  return membersOf([config.get(SECTION_KEY), membersOf(config.get("text_config")).get(SECTION_KEY)].find(isSet));
}

/** The method `fp8` declares every linear layer quantized, unless its name contains an entry of a skip list. */
function skipListMismatch(section: ReadonlyMap<string, unknown>): (layer: DeclaredLayer) => string | undefined {
  const entries = ["modules_to_not_convert", "ignored_layers"].flatMap((key) => section.get(key) ?? []).map(String);
  const isPlain = (entry: string): boolean => /^[\w.-]+$/.test(entry);
  if (section.get("quant_method") !== "fp8" || !entries.every(isPlain)) return () => undefined;
  return ({ kind, name, loaded, isQuantized }) => {
    const isSkipped = entries.some((entry) => [name, ...loaded].some((each) => each.includes(entry)));
    return kind !== "linear" || isQuantized || isSkipped
      ? undefined
      : `declares ${quote(name)} quantized, but it is not`;
  };
}
