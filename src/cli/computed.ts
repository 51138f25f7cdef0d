// What the commands that compute a model have in common: they can quantize the result on its way out.
import { GGUF_SCHEMES } from "../architectures/gguf/recipes.ts";
import type { DerivedModel } from "../compute/derive.ts";
import type { Loader } from "../compute/quantize/plan.ts";
import { quantize } from "../compute/quantize/quantize.ts";
import { LOADER_SCHEMES, SCHEME_NAMES, type SchemeName } from "../compute/quantize/schemes.ts";
import { jobOf } from "../engine/job_options.ts";
import { UsageError } from "../format/errors.ts";
import type { AnyModel } from "../open/summary.ts";
import { matching } from "../ops/patterns.ts";
import { decodedNameOf } from "../quantized/names.ts";
import { CONFIG_NAME, SECTION_KEY } from "../quantized/settings.ts";
import { writeModel } from "../write/folder/save_model.ts";
import type { Arguments, CommandUsage } from "./arguments.ts";
import type { Report } from "./command.ts";
import { ggufSchemeOf, writeGguf } from "./gguf.ts";
import { notesOf } from "./input.ts";
import { reportSaved, type SaveDestination } from "./output.ts";

/** The options that say how to quantize. */
export const SCHEME_OPTIONS: CommandUsage["options"] = {
  scheme: {
    value: "NAME",
    help: `quantize to one of ${SCHEME_NAMES.join(", ")}; or for OUTPUT.gguf, ${Object.keys(GGUF_SCHEMES).join(", ")}`,
  },
  for: { value: "LOADER", help: "transformers or vllm, if the result is for that one alone" },
  like: { value: "MODEL_TYPE", help: "take a model of an unknown type for this known one, if its tensors fit" },
  "group-size": { value: "N", help: "for W4A16, how many values share a scale: 32, 64 or 128" },
  include: { short: "i", value: "PATTERN", help: "quantize these layers too; * is any text; may repeat" },
  keep: { value: "PATTERN", help: "do not quantize these layers; may repeat" },
};

/** The option that gives the result's dtype. */
export const RESULT_DTYPE_OPTION: CommandUsage["options"] = {
  dtype: { short: "t", value: "DTYPE", help: "the dtype of the result's floats, instead of the first input's" },
};

/** Writes `model`, quantized if the options ask for that. `inputs` are what it was computed from. */
export async function writeComputed(
  args: Arguments,
  model: AnyModel | DerivedModel,
  { inputs, output }: { inputs: readonly AnyModel[]; output: SaveDestination },
): Promise<Report> {
  const scheme = args.one("scheme")?.toUpperCase() as SchemeName | undefined;
  const notes = [...inputs.flatMap(notesOf), ..."notes" in model ? model.notes : []];
  const ggufScheme = ggufSchemeOf(args);
  if (ggufScheme) return await writeGguf(model, output, { scheme: ggufScheme, notes });
  const { target, options } = output;
  if (!scheme) {
    const idle = Object.keys(SCHEME_OPTIONS).find((name) => args.has(name));
    if (idle) throw new UsageError(`--${idle} needs --scheme.`);
    return reportSaved(await writeModel(target, model, options), notes);
  }
  const isForComfy = SCHEME_NAMES.includes(scheme) && !LOADER_SCHEMES.includes(scheme);
  if (isForComfy && options.maxShardSize !== undefined) {
    throw new UsageError("ComfyUI loads no shards. Write one file.");
  }
  const names = [...model.keys()].map(decodedNameOf);
  const quantized = await quantize(model, {
    scheme,
    for: args.one("for")?.toLowerCase() as Loader | undefined,
    like: args.one("like"),
    groupSize: args.number("group-size"),
    include: matching(args.all("include"), { keys: () => names }),
    keep: matching(args.all("keep"), { keys: () => names }),
    ...jobOf(options),
  });
  const saved = await writeModel(target, quantized, isForComfy ? { ...options, keepShards: false } : options);
  notes.push(...quantized.notes);
  const hasSection = saved.edited.some(({ changes }) => changes.includes(`set ${SECTION_KEY}`));
  if (!isForComfy && !hasSection) {
    notes.push(`No ${CONFIG_NAME} was written. A loader needs one with the ${SECTION_KEY} that the metadata now has.`);
  }
  return reportSaved(saved, notes);
}
