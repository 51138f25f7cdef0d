import { quote, save } from "../../../mod.ts";
import { UsageRangeError } from "../../format/errors.ts";
import { matching, openInput, renaming, scalesOf } from "../../ops/mod.ts";
import type { Command } from "../command.ts";
import { OUTPUT_OPTIONS, outputOf, reportSaved } from "../output.ts";
import { SPLIT_OPTIONS, splitOf } from "../split.ts";

export const extract: Command = {
  summary: "Copy some of a model's tensors, or one rank's share, perhaps under new names",
  operands: ["INPUT"],
  options: {
    include: { short: "i", value: "PATTERN", help: "take these tensors (by default, all); * is any text; may repeat" },
    exclude: { short: "x", value: "PATTERN", help: "but not these; may repeat" },
    rename: { value: "FROM=TO", help: "each * in TO repeats one in FROM; may repeat" },
    ...SPLIT_OPTIONS,
    ...OUTPUT_OPTIONS,
  },
  examples: [
    "model.safetensors --include 'encoder.*' --rename 'encoder.*=*' -o encoder.safetensors",
    "hf://openai-community/gpt2 --rank 1 --world-size 4 --axis '*c_proj.weight=0' --axis '*.c_*=-1' -o rank1.safetensors",
  ],
  async run(args, job) {
    const output = outputOf(args, job);
    using model = await openInput(args.operands[0]);
    const { target, options } = output(model);
    const included = args.has("include") ? matching(args.all("include"), model) : () => true;
    const excluded = matching(args.all("exclude"), model);
    const chosen = model.select({ names: (name) => included(name) && !excluded(name) });
    if (chosen.size === 0 && model.size > 0) throw new UsageRangeError("The patterns leave no tensor.");
    const notes = [...scalesOf(chosen)].filter(([, scale]) => !chosen.has(scale))
      .map(([name, scale]) => `Took ${quote(name)} without its scale ${quote(scale)}.`);
    return reportSaved(
      await save(
        target,
        chosen.select({ split: splitOf(args, chosen), rename: renaming(args.all("rename"), chosen) }),
        options,
      ),
      notes,
    );
  },
};
