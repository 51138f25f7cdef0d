import { save } from "../../io/files/save.ts";
import { openInput } from "../../ops/input.ts";
import type { Command } from "../command.ts";
import { OUTPUT_OPTIONS, outputOf, reportSaved } from "../output.ts";

const DEFAULT_SIZE = "5GB";

export const shard: Command = {
  summary: `Cut a model into shards (${DEFAULT_SIZE} by default) with an index, as transformers loads them`,
  operands: ["INPUT"],
  options: {
    ...OUTPUT_OPTIONS,
    output: { ...OUTPUT_OPTIONS.output, help: "a folder, or the model's name as one file" },
  },
  examples: ["model.safetensors --max-shard-size 2GB -o sharded/"],
  async run(args, job) {
    const output = outputOf(args, job);
    using model = await openInput(args.operands[0]);
    const { target, options } = output(model);
    return reportSaved(await save(target, model, { ...options, maxShardSize: options.maxShardSize ?? DEFAULT_SIZE }));
  },
};
