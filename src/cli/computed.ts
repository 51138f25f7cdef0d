// What the commands that compute a model have in common: they can quantize the result on its way out.
import type { Output } from "./output.ts";
import { quantize } from "../ops/quantize/quantize.ts";
import { jobOf } from "../engine/job_options.ts";
import { writeModel } from "../folders/save_model.ts";
import { UsageError } from "../format/errors.ts";
import { decodedNameOf } from "../model/weights/names.ts";
import { CONFIG_NAME, SECTION_KEY } from "../model/weights/settings.ts";
import type { DerivedModel } from "../ops/derive.ts";
import type { AnyModel } from "../ops/input.ts";
import { matching } from "../ops/patterns.ts";
import { type SchemeName, SCHEMES } from "../ops/quantize/schemes.ts";
import type { Arguments, Usage } from "./arguments.ts";
import type { Report } from "./command.ts";
import { notesOf } from "./input.ts";
import { reportSaved } from "./output.ts";

/** The options that say how to quantize. */
export const SCHEME_OPTIONS: Usage["options"] = {
  scheme: { value: "NAME", help: `quantize to one of ${Object.keys(SCHEMES).join(", ")}` },
  include: { short: "i", value: "PATTERN", help: "quantize these layers too; * is any text; may repeat" },
  keep: { value: "PATTERN", help: "do not quantize these layers; may repeat" },
};

/** The option that gives the result's dtype. */
export const RESULT_DTYPE_OPTION: Usage["options"] = {
  dtype: { short: "t", value: "DTYPE", help: "the dtype of the result's floats, instead of the first input's" },
};

/** Writes `model`, quantized if the options ask for that. `inputs` are what it was computed from. */
export async function writeComputed(
  args: Arguments,
  model: AnyModel | DerivedModel,
  { inputs, output: { target, options } }: { inputs: readonly AnyModel[]; output: Output },
): Promise<Report> {
  const scheme = args.one("scheme")?.toUpperCase() as SchemeName | undefined,
    notes = [...inputs.flatMap(notesOf), ..."notes" in model ? model.notes : []];
  if (!scheme && (args.has("include") || args.has("keep"))) throw new UsageError("--include and --keep need --scheme.");
  const names = [...model.keys()].map(decodedNameOf),
    matches = (option: string): (name: string) => boolean => matching(args.all(option), { keys: () => names });
  const quantized = scheme &&
    await quantize(model, { scheme, include: matches("include"), keep: matches("keep"), ...jobOf(options) });
  const saved = await writeModel(target, quantized ?? model, options);
  if (quantized) notes.push(...quantized.notes);
  if (quantized && SECTION_KEY in quantized.metadata && !saved.edited.some(({ name }) => name === CONFIG_NAME)) {
    notes.push(`No ${CONFIG_NAME} was written. A loader needs one with the ${SECTION_KEY} that the metadata now has.`);
  }
  return reportSaved(saved, notes);
}
