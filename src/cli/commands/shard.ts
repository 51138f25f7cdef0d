import { writeModel } from "../../write/folder/save_model.ts";
import type { Command } from "../command.ts";
import { INPUT_OPTIONS, notesOf, openOperand } from "../input.ts";
import { MODEL_OUTPUT_OPTIONS, OUTPUT_OPTIONS, outputOf, reportSaved } from "../output.ts";

const DEFAULT_SIZE = "5GB";

export const shard: Command = {
  summary: `Cut a model into shards (${DEFAULT_SIZE} by default) with an index, as transformers loads them`,
  operands: ["INPUT"],
  options: {
    ...INPUT_OPTIONS,
    ...MODEL_OUTPUT_OPTIONS,
    output: { ...OUTPUT_OPTIONS.output, help: "a folder, or the model's name as one file" },
  },
  examples: ["model.safetensors --max-shard-size 2GB -o sharded/"],
  async run(args, job) {
    const output = outputOf(args, job);
    using model = await openOperand(args, { job });
    const { target, options } = output(model);
    return reportSaved(
      await writeModel(target, model, { ...options, maxShardSize: options.maxShardSize ?? DEFAULT_SIZE }),
      notesOf(model),
    );
  },
};
