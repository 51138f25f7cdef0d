import { quote } from "../../format/text.ts";
import { locationOf } from "../../ops/locate.ts";
import { openMended, rewriteIndex } from "../../ops/repair.ts";
import { writeModel } from "../../write/folder/save_model.ts";
import type { Command } from "../command.ts";
import { VARIANT_OPTION } from "../input.ts";
import { withLocalCopy } from "../local_copy.ts";
import { IN_PLACE_OPTION, MODEL_OUTPUT_OPTIONS, outputOf, reportSaved } from "../output.ts";

export const repair: Command = {
  summary: "Mend an index, trailing bytes, NUL padding, metadata that is not text, gaps, shared ranges and alignment",
  operands: ["INPUT"],
  options: {
    salvage: { help: "from a file that is cut off, keep the tensors that are whole" },
    ...VARIANT_OPTION,
    ...MODEL_OUTPUT_OPTIONS,
    ...IN_PLACE_OPTION,
  },
  details: [
    "It lists each change, and makes up no data: a shape that disagrees with its range stays an error. Metadata",
    "that is not a string becomes its JSON text, and tensors that share a range get their own copies.",
    "",
    "An index that is missing, damaged or out of date is rebuilt from the numbered shards beside it, which must",
    "all be there. With --in-place, only the index is written if nothing else is wrong.",
  ],
  examples: [
    "broken.safetensors -o mended.safetensors",
    "partial.safetensors --salvage -o rest.safetensors",
    "shards/ --in-place",
  ],
  run(args, job) {
    const output = outputOf(args, job);
    const inPlace = args.has("in-place");
    return withLocalCopy({ input: args.operands[0], wanted: /^[^/]*\.safetensors[^/]*$/, job }, async (input) => {
      const { model, changes, lost } = openMended(input, {
        salvage: args.has("salvage"),
        variant: args.one("variant"),
      });
      using mended = model;
      const { target, options } = output(model);
      const { path, sharded } = locationOf(model);
      const notes = changes.length > 0
        ? changes.map(({ path, change }) => `${quote(path)}: ${change}`)
        : ["Nothing was wrong."];
      const ofIndex = changes.filter((change) => sharded && change.path === path);
      if (inPlace && ofIndex.length > 0) await rewriteIndex(mended);
      if (inPlace && ofIndex.length === changes.length && options.maxShardSize === undefined) {
        const files = ofIndex.length > 0 ? [path] : [];
        return { json: { files, changes, lost }, notes, notesAreResult: true, lines: () => [] };
      }
      const onlyWeights = options.onlyWeights || lost.length > 0;
      const saved = {
        ...await writeModel(target, mended, { ...options, onlyWeights, keepsTensors: true }),
        changes,
        lost,
      };
      return reportSaved(saved, notes);
    });
  },
};
