import { quote } from "../../format/text.ts";
import type { ModelSource } from "../../model/model_source.ts";
import { openInput } from "../../ops/input.ts";
import { merge as mergeModels } from "../../ops/merge.ts";
import type { Command } from "../command.ts";
import { OUTPUT_OPTIONS, outputOf, reportSaved } from "../output.ts";

export const merge: Command = {
  summary: "Join the shards of a model, or several models with no name in common, into one",
  operands: ["INPUT..."],
  options: { ...OUTPUT_OPTIONS, output: { ...OUTPUT_OPTIONS.output, help: "a file, or a folder" } },
  examples: ["sharded/ -o model.safetensors", "encoder.safetensors decoder.safetensors -o both.safetensors"],
  async run(args, job) {
    const output = outputOf(args, job), models: ModelSource[] = [];
    using stack = new DisposableStack();
    for (const input of args.operands) models.push(stack.use(await openInput(input)));
    const { target, options } = output(models[0]);
    const merged = await mergeModels(target, models, { ...options, keepShards: false });
    return reportSaved(
      merged,
      merged.conflictingKeys.map((key) => `The inputs disagree on the metadata ${quote(key)}: kept the first value.`),
    );
  },
};
