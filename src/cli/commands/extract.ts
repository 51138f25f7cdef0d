import { TensorfileError, UsageRangeError } from "../../format/errors.ts";
import { quoteSome } from "../../format/text.ts";
import { matching, renaming } from "../../ops/patterns.ts";
import { writeModel } from "../../write/folder/save_model.ts";
import type { Command } from "../command.ts";
import { INPUT_OPTIONS, notesOf, openOperand } from "../input.ts";
import { MODEL_OUTPUT_OPTIONS, outputOf, reportSaved } from "../output.ts";
import { SPLIT_OPTIONS, splitOf } from "../split.ts";

export const extract: Command = {
  summary: "Copy some of a model's tensors, or one rank's share, perhaps under new names",
  operands: ["INPUT"],
  options: {
    include: { short: "i", value: "PATTERN", help: "take these tensors (by default, all); * is any text; may repeat" },
    exclude: { short: "x", value: "PATTERN", help: "but not these; may repeat" },
    rename: { value: "FROM=TO", help: "each * in TO repeats one in FROM; may repeat" },
    ...SPLIT_OPTIONS,
    ...INPUT_OPTIONS,
    ...MODEL_OUTPUT_OPTIONS,
  },
  examples: [
    "model.safetensors --include 'encoder.*' --rename 'encoder.*=*' -o encoder.safetensors",
    "hf://openai-community/gpt2 --rank 1 --world-size 4 --axis '*c_proj.weight=0' --axis '*.c_*=-1' -o rank1.safetensors",
  ],
  async run(args, job) {
    const output = outputOf(args, job);
    using model = await openOperand(args, { job });
    const { target, options } = output(model);
    const included = args.has("include") ? matching(args.all("include"), model) : () => true;
    const excluded = matching(args.all("exclude"), model);
    const named = new Set(model.keys().filter((name) => included(name) && !excluded(name)));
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
    const result = chosen.select({ split: splitOf(args, chosen), rename: renaming(args.all("rename"), chosen) });
    const notes = added.length > 0 ? [`Also took what the quantized weights need: ${quoteSome(added, 3)}.`] : [];
    return reportSaved(await writeModel(target, result, options), [...notesOf(model), ...notes]);
  },
};
