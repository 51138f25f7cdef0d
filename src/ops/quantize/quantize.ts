import { JOB_OPTIONS, jobOf, type JobOptions } from "../../engine/job_options.ts";
import { readBeside } from "../../folders/beside.ts";
import { HEAD_NAME, tiesHead } from "../../folders/ties.ts";
import { explain, Fault, UsageError } from "../../format/errors.ts";
import { checkOptions } from "../../format/options.ts";
import { quote, quoteSome } from "../../format/text.ts";
import { storedOf } from "../../model/listing.ts";
import { contentsOf, type ModelSource } from "../../model/model_source.ts";
import { readParts } from "../../model/read.ts";
import { CONFIG_NAME, SECTION_KEY } from "../../model/weights/settings.ts";
import { simplify } from "../../tensor/evaluate.ts";
import { isAdapter } from "../adapters.ts";
import { type Computed, derive, type DerivedModel, type Plain, plainOf, rounded } from "../derive.ts";
import { type Choice, chooseLayers, fusionOf, ignoreListOf } from "./layers.ts";
import { maximaOf, type Preset, type SchemeName, SCHEMES, sectionFor, tensorsFor } from "./schemes.ts";

/** Options of {@linkcode quantize}. */
export interface QuantizeOptions extends Choice, JobOptions {
  /** How to quantize. */
  readonly scheme: SchemeName;
}

/** The rows whose largest magnitude is one number on the way to that of a whole weight. */
const SCANNED_ROWS = 64;
/** In transformers 5.17, the code of these models reads the `weight` of a layer, which a packed one lacks. */
const NEED_WEIGHT = ["t5", "falcon", "mamba", "gpt_bigcode"];

/**
 * `model` with the linear layers of its numbered blocks rounded to the nearest codes, with no calibration. `saveModel`
 * gives its configuration the `quantization_config`. For `NVFP4A16` and `COMFY_FP8` the weights are read once now, for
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
  checkOptions("quantize()", options, { ...JOB_OPTIONS, scheme: true, include: true, keep: true });
  if (!Object.hasOwn(SCHEMES, options.scheme)) {
    throw new UsageError(`The scheme ${quote(String(options.scheme))} is none of ${Object.keys(SCHEMES).join(", ")}.`);
  }
  const scheme = SCHEMES[options.scheme], base = plainOf(model), { catalog } = contentsOf(model);
  try {
    if (catalog.components) {
      throw new Fault(
        "unsupported-job",
        "it is a pipeline, whose components load in different ways. Name one of its folders.",
      );
    }
    if (isAdapter([...model.keys()], catalog.path)) {
      throw new Fault("unsupported-job", "it is an adapter. Merge it into its base first.");
    }
    const config = await readBeside(catalog, CONFIG_NAME, options.signal),
      { chosen, left } = chooseLayers(base.values, scheme, options);
    checkLoads(config, chosen, scheme);
    const largest = scheme.isGlobal
      ? await largestOf(base, chosen, { ...jobOf(options), isFusing: scheme.config !== undefined })
      : undefined;
    const values = new Map<string, Computed>(), isChosen = new Set(chosen);
    for (const [name, { expression, listing }] of base.values) {
      const dtype = base.dtypeOf(name), start = name.slice(0, -"weight".length);
      if (!isChosen.has(name)) values.set(name, { expression: rounded(expression, dtype, name), listing });
      for (
        const [leaf, own] of isChosen.has(name)
          ? tensorsFor(expression, scheme, { name, dtype, largest: largest?.get(name) })
          : []
      ) {
        values.set(start + leaf, { expression: simplify(own), listing });
      }
    }
    const lacksHead = !base.values.keys().some((name) => HEAD_NAME.test(name)) &&
      !/ForCausalLM/.test(String(config.get("architectures")));
    const section = sectionFor(options.scheme, ignoreListOf(chosen, left.keys(), lacksHead));
    const fusions = new Set(chosen.map(fusionOf)),
      parted = [...left.keys()].filter((name) => name.endsWith(".weight") && fusions.has(fusionOf(name)));
    const notes = [
      `Quantized ${chosen.length} layers to ${options.scheme}.`,
      ...Array.from(
        Map.groupBy(left.keys(), (name) => left.get(name)!),
        ([reason, names]) => `Left ${quoteSome(names, 3)}: ${reason}.`,
      ),
      ...section && parted.length > 0
        ? [`A server that fuses ${quoteSome(parted, 1)} with its quantized neighbours will refuse the model.`]
        : [],
    ];
    return derive(values, { base, notes, config: section && { [SECTION_KEY]: section } });
  } catch (error) {
    throw explain("quantize", error, catalog);
  }
}

function checkLoads(config: ReadonlyMap<string, unknown>, chosen: readonly string[], scheme: Preset): void {
  const head = chosen.find((name) => HEAD_NAME.test(name)),
    refuse = (reason: string): Fault => new Fault("unsupported-job", reason);
  if (head !== undefined && tiesHead(config)) {
    throw refuse(`${quote(head)} is tied to the embeddings, so a loader cannot take it quantized.`);
  }
  if (scheme.codes[1] > 1 && NEED_WEIGHT.includes(String(config.get("model_type")))) {
    throw refuse(
      `transformers cannot load a ${config.get("model_type")} model with packed weights. Choose a scheme of 8 bits.`,
    );
  }
  if (scheme.config && config.has("_diffusers_version")) {
    throw refuse("diffusers does not load compressed-tensors. For ComfyUI, choose COMFY_FP8.");
  }
  if (!scheme.config && config.has("model_type")) {
    throw refuse(
      "transformers would load ComfyUI's FP8 without its scales. Choose FP8_DYNAMIC, or quantize the file apart from its config.json.",
    );
  }
}

/** The largest magnitude of each weight, or with `isFusing` that of all the layers that a server fuses with it. */
async function largestOf(
  { source, values }: Plain,
  names: readonly string[],
  { isFusing, ...job }: JobOptions & { isFusing: boolean },
): Promise<Map<string, number>> {
  const parts = new Map(names.map((name) => {
    const { expression, listing } = values.get(name)!;
    return [
      name,
      storedOf(name, simplify(maximaOf(expression, { rows: SCANNED_ROWS, group: expression.shape[1], name })), listing),
    ];
  }));
  const keyOf = (name: string): string => isFusing ? fusionOf(name) : name, largest = new Map<string, number>();
  for (const [name, { data }] of await readParts(parts, contentsOf(source).catalog, job)) {
    largest.set(
      keyOf(name),
      (data as Float32Array).reduce((most, value) => Math.max(most, value), largest.get(keyOf(name)) ?? 0),
    );
  }
  return new Map(names.map((name) => [name, largest.get(keyOf(name))!]));
}
