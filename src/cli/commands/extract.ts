import { open, quote, save } from "../../../mod.ts";
import { matching, renaming, scalesOf } from "../../ops/mod.ts";
import type { Command } from "../command.ts";
import { OUTPUT_OPTIONS, outputOf, reportSaved } from "../output.ts";

export const extract: Command = {
  summary: "Copy some of a model's tensors, perhaps under new names",
  operands: ["INPUT"],
  options: {
    include: { short: "i", value: "PATTERN", help: "take these tensors (by default, all); * is any text; may repeat" },
    exclude: { short: "x", value: "PATTERN", help: "but not these; may repeat" },
    rename: { value: "FROM=TO", help: "each * in TO repeats one in FROM; may repeat" },
    ...OUTPUT_OPTIONS,
  },
  examples: ["model.safetensors --include 'encoder.*' --rename 'encoder.*=*' -o encoder.safetensors"],
  async run(args, job) {
    const { target, options } = outputOf(args, job);
    using model = open(args.operands[0]);
    const included = args.has("include") ? matching(args.all("include"), model) : () => true;
    const excluded = matching(args.all("exclude"), model);
    const chosen = model.select({ names: (name) => included(name) && !excluded(name) });
    if (chosen.size === 0 && model.size > 0) throw new RangeError("The patterns leave no tensor.");
    const notes = [...scalesOf(chosen)].filter(([, scale]) => !chosen.has(scale))
      .map(([name, scale]) => `Took ${quote(name)} without its scale ${quote(scale)}.`);
    return reportSaved(
      await save(target, chosen.select({ rename: renaming(args.all("rename"), chosen) }), options),
      notes,
    );
  },
};
