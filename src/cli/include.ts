// Taking some of a model's tensors, by patterns of their names.
import { TensorfileError, UsageRangeError } from "../format/errors.ts";
import { quoteSome } from "../format/text.ts";
import type { ModelSource } from "../model/model_source.ts";
import { matching, patternOf } from "../ops/patterns.ts";
import type { Arguments, CommandUsage } from "./arguments.ts";

/** The options for that. */
export const INCLUDE_OPTIONS: CommandUsage["options"] = {
  include: { short: "i", value: "PATTERN", help: "take these tensors (by default, all); * is any text; may repeat" },
  exclude: { short: "x", value: "PATTERN", help: "but not these; may repeat" },
};

/** Whether those options take the tensor `name`. */
export function isIncluded(args: Arguments, name: string): boolean {
  const matches = (option: string): boolean => args.all(option).some((pattern) => patternOf(pattern).test(name));
  return (!args.has("include") || matches("include")) && !matches("exclude");
}

/** What those options select of `model`. A pattern must match one of its names, or one that was `leftOut` of it. */
export function included(
  args: Arguments,
  model: ModelSource,
  leftOut: readonly string[] = [],
): { chosen: ModelSource; notes: string[] } {
  if (!args.has("include") && !args.has("exclude")) return { chosen: model, notes: [] };
  const isTaken = args.has("include") ? matching(args.all("include"), model) : () => true;
  const excluded = matching(args.all("exclude"), { keys: () => [...model.keys(), ...leftOut] });
  const named = new Set(model.keys().filter((name) => isTaken(name) && !excluded(name)));
  const chosen = model.select({ names: named });
  if (chosen.size === 0 && model.size > 0) throw new UsageRangeError("The patterns leave no tensor.");
  const added = [...chosen.keys().filter((name) => !named.has(name))];
  const unwanted = added.filter(excluded);
  if (unwanted.length > 0) {
    throw new TensorfileError(
      "scaled-weight",
      `Cannot exclude ${quoteSome(unwanted, 3)}: a quantized weight that is taken would be wrong without that. ` +
        "Exclude the weight too, or dequantize it first.",
    );
  }
  return {
    chosen,
    notes: added.length > 0 ? [`Also took what the quantized weights need: ${quoteSome(added, 3)}.`] : [],
  };
}
