import { renaming } from "../../ops/patterns.ts";
import { writeModel } from "../../write/folder/save_model.ts";
import type { Command } from "../command.ts";
import { INCLUDE_OPTIONS, included } from "../include.ts";
import { INPUT_OPTIONS, notesOf, openOperand } from "../input.ts";
import { MODEL_OUTPUT_OPTIONS, outputOf, reportSaved } from "../output.ts";
import { SPLIT_OPTIONS, splitOf } from "../split.ts";

export const extract: Command = {
  summary: "Copy some of a model's tensors, or one rank's share, perhaps under new names",
  operands: ["INPUT"],
  options: {
    ...INCLUDE_OPTIONS,
    rename: { value: "FROM=TO", help: "each * in TO repeats one in FROM; may repeat" },
    ...SPLIT_OPTIONS,
    ...INPUT_OPTIONS,
    ...MODEL_OUTPUT_OPTIONS,
  },
  details: [
    "Repeated --rename rules apply in turn, each to the result of the one before. --axis 1 cuts every tensor",
    "that has that axis. With patterns, a tensor that none matches stays whole. The scales of a quantized",
    "weight follow it, whatever the rules say of them.",
  ],
  examples: [
    "model.safetensors --include 'encoder.*' --rename 'encoder.*=*' -o encoder.safetensors",
    "hf://openai-community/gpt2 --rank 1 --world-size 4 --axis '*c_proj.weight=0' --axis '*.c_*=-1' -o rank1.safetensors",
  ],
  async run(args, job) {
    const output = outputOf(args, job);
    using model = await openOperand(args, { job });
    const { target, options } = output(model);
    const { chosen, notes } = included(args, model);
    const result = chosen.select({ split: splitOf(args, chosen), rename: renaming(args.all("rename"), chosen) });
    return reportSaved(await writeModel(target, result, options), [...notesOf(model), ...notes]);
  },
};
