import { isAdapter } from "../../architectures/adapters.ts";
import type { Architecture } from "../../architectures/architecture.ts";
import { isGenerative } from "../../architectures/conventions.ts";
import { type Config, libraryOf, requireArchitecture } from "../../architectures/lookup.ts";
import { tiesOf } from "../../architectures/ties.ts";
import { VLLM_GROUP_SIZES } from "../../architectures/vllm.ts";
import { JOB_OPTIONS, jobOf, type JobOptions } from "../../engine/job_options.ts";
import { explain, Fault, UsageError, UsageRangeError } from "../../format/errors.ts";
import { checkOptions, type Known } from "../../format/options.ts";
import { elementCount } from "../../format/shape.ts";
import { quote, quoteSome } from "../../format/text.ts";
import type { Unresolved } from "../../listing/part.ts";
import type { Catalog } from "../../model/catalog.ts";
import { contentsOf, type ModelSource } from "../../model/model_source.ts";
import { readBeside, readConfig } from "../../open/home/beside.ts";
import { SECTION_KEY } from "../../quantized/settings.ts";
import { MODULES_NAME } from "../../write/folder/companions.ts";
import { type DecodedInput, decodedInputOf, derive, type DerivedModel } from "../derive.ts";
import { withPendingEdit } from "../pending_config.ts";
import { planByNames, planForComfy } from "./by_names.ts";
import { planByTable } from "./by_table.ts";
import { sectionFor } from "./config_section.ts";
import { type LayerFilters, matricesAmong } from "./layers.ts";
import type { Loader, QuantizePlan, QuantizeRequest } from "./plan.ts";
import { checkNotEmpty, reportOf } from "./report.ts";
import { SCHEME_NAMES, type SchemeName, SCHEMES } from "./schemes.ts";
import { exactValuesOf, quantizedTensors } from "./tensors.ts";

/** Options of {@linkcode quantize}. */
export interface QuantizeOptions extends LayerFilters, JobOptions {
  /** How to quantize. */
  readonly scheme: SchemeName;
  /** The one loader that the result is for. By default it loads in transformers, and breaks no known rule of vLLM. */
  readonly for?: Loader;
  /** A known `model_type` that the model is built like, if its own is not known. */
  readonly like?: string;
  /** For `W4A16`: how many values share a scale, instead of 128. */
  readonly groupSize?: number;
}

const QUANTIZE_OPTIONS: Known<QuantizeOptions> = {
  ...JOB_OPTIONS,
  scheme: true,
  include: true,
  keep: true,
  for: true,
  like: true,
  groupSize: true,
};
/** The kernel packs this many codes at a time. */
const LEAST_GROUP_SIZE = 16;

/**
 * `model` with the linear layers and the experts of its numbered blocks rounded to codes, with no calibration. The
 * `model_type` in its configuration says which those are, and a job whose result would not load is refused. `saveModel`
 * gives the configuration its `quantization_config`. For `NVFP4A16` and `COMFY_FP8` the weights are read once now, for
 * their largest values.
 *
 * ```ts
 * import { open } from "@tensorfile/tensorfile";
 * import { saveModel } from "@tensorfile/tensorfile/ops";
 *
 * await saveModel("llama-fp8/", await quantize(open("llama"), { scheme: "FP8_DYNAMIC" }));
 * ```
 */
export async function quantize(model: ModelSource, options: QuantizeOptions): Promise<DerivedModel> {
  checkOptions("quantize()", options, QUANTIZE_OPTIONS);
  const request = requestOf(options);
  const base = decodedInputOf(model);
  const { catalog } = contentsOf(model);
  try {
    if (catalog.components) {
      const detail = "it is a pipeline, whose components load in different ways. Name one of its folders.";
      throw new Fault("unsupported-job", detail);
    }
    if (isAdapter([...model.keys()], catalog.path)) {
      throw new Fault("unsupported-job", "it is an adapter. Merge it into its base first.");
    }
    const config = withPendingEdit(await readConfig(catalog, options.signal), catalog);
    const plan = await planFor(exactValuesOf(base), config, { ...request, like: options.like });
    const decodesOnLoad = request.loader !== "vllm" && await isCalledInParts(catalog, config, options.signal);
    return await quantizeByPlan(base, plan, { ...request, decodesOnLoad, job: jobOf(options) });
  } catch (error) {
    throw explain("quantize", error, catalog);
  }
}

/** The rest of `quantize`, once the layers are chosen. Throws a `Fault`. */
export async function quantizeByPlan(
  base: DecodedInput,
  plan: QuantizePlan,
  request: QuantizeRequest & { readonly job: JobOptions; readonly decodesOnLoad?: boolean },
): Promise<DerivedModel> {
  checkNotEmpty(plan, request);
  const values = await quantizedTensors(base, plan, request);
  const notes = reportOf(plan, request, {
    values: base.values.values().reduce((sum, { expression }) => sum + elementCount(expression.shape), 0),
    inputBytes: base.storedBytes,
    outputBytes: values.values().reduce((sum, { expression }) => sum + expression.byteLength, 0),
  });
  const section = sectionFor(request, plan.targeting);
  return derive(values, { base, notes, config: section && { [SECTION_KEY]: section }, isAlone: plan.isAlone });
}

/**
 * transformers decodes the weights at the first call of the whole model. That is too late for `generate` on an
 * encoder-decoder, for CLIP's `get_text_features`, and for sentence-transformers, which call a part or `forward` itself.
 */
async function isCalledInParts(catalog: Catalog, config: Config, signal?: AbortSignal): Promise<boolean> {
  const classes = config.get("architectures");
  if (config.get("is_encoder_decoder") === true || (classes && !isGenerative(String(classes)))) return true;
  return config.size > 0 && (await readBeside(catalog, MODULES_NAME, signal)).size > 0;
}

function requestOf({ scheme: name, for: loader, like, groupSize, include, keep }: QuantizeOptions): QuantizeRequest {
  if (!SCHEME_NAMES.includes(name)) {
    throw new UsageError(`The scheme ${quote(String(name))} is none of ${SCHEME_NAMES.join(", ")}.`);
  }
  const preset = SCHEMES[name];
  if (loader !== undefined && loader !== "transformers" && loader !== "vllm") {
    throw new UsageError(`The loader ${quote(String(loader))} is neither transformers nor vllm.`);
  }
  if (!preset.config && (loader ?? like) !== undefined) {
    throw new UsageError(`${name} is for ComfyUI, so it takes no other loader and no model type.`);
  }
  if (groupSize === undefined || groupSize === preset.group) return { name, scheme: preset, loader, include, keep };
  if (!preset.hasGroupOption) throw new UsageError(`${name} has no choice of group size. W4A16 has.`);
  const isValid = loader === "transformers"
    ? groupSize > 0 && groupSize % LEAST_GROUP_SIZE === 0
    : VLLM_GROUP_SIZES.includes(groupSize);
  if (!isValid) {
    throw new UsageRangeError(
      `The group size must be one of ${
        VLLM_GROUP_SIZES.join(", ")
      }, which vLLM has kernels for, and not ${groupSize}. ` +
        `With { for: "transformers" }, it may be any multiple of ${LEAST_GROUP_SIZE}.`,
    );
  }
  return { name, scheme: { ...preset, group: groupSize }, loader, include, keep };
}

async function planFor(
  tensors: ReadonlyMap<string, Unresolved>,
  config: Config,
  request: QuantizeRequest & { readonly like?: string },
): Promise<QuantizePlan> {
  if (!request.scheme.config) {
    if (config.has("model_type") || libraryOf(config) === "timm") {
      throw new Fault(
        "unsupported-job",
        "the loader that its configuration is for would take ComfyUI's codes without their scales. Choose FP8_DYNAMIC, or " +
          "quantize the file apart from its config.json.",
      );
    }
    const plan = planForComfy(tensors, request);
    const note = "Wrote only the weights, as one file for ComfyUI. diffusers would load them without their scales.";
    return libraryOf(config) ? { ...plan, isAlone: true, notes: [note] } : plan;
  }
  // A file that was quantized with no configuration has one afterwards, which holds only the scheme.
  const isDescribed = config.keys().some((key) => key !== SECTION_KEY);
  if (!isDescribed && request.like === undefined) {
    if (request.loader === undefined) return planByNames(tensors, request);
    const detail = "no configuration names its type, so no loader can be promised. Name the type with the option like.";
    throw new Fault("unsupported-job", detail);
  }
  const architecture = await requireArchitecture(config, request.like);
  if (request.like !== undefined) checkIsLike(tensors, architecture);
  const plan = planByTable(tensors, architecture, request);
  const tied = new Set([...tiesOf(architecture, config)].flat());
  const head = plan.chosen.find(({ loaded }) => tied.has(`${loaded[0]}.weight`));
  if (!head) return plan;
  const detail = `${quote(head.name)} is tied to the embeddings, so a loader cannot take it quantized.`;
  throw new Fault("unsupported-job", detail, head.name);
}

function checkIsLike(tensors: ReadonlyMap<string, Unresolved>, architecture: Architecture): void {
  // The table has no convolutions.
  const isListed = ([name, { shape }]: [string, Unresolved]): boolean => shape.length === 2 || name.includes("experts");
  const odd = matricesAmong(tensors).filter(isListed).map(([name]) => name).filter((name) =>
    !architecture.find(name).kind
  );
  if (odd.length === 0) return;
  const detail = `it is not built like a ${architecture.type} model, which has no ${quoteSome(odd, 3)}.`;
  throw new Fault("unsupported-job", detail, odd[0]);
}
