import { escapeText } from "../../format/text.ts";
import { save } from "../../io/files/save.ts";
import { openMended } from "../../ops/repair.ts";
import type { Command } from "../command.ts";
import { withLocalCopy } from "../local_copy.ts";
import { OUTPUT_OPTIONS, outputOf, reportSaved } from "../output.ts";

export const repair: Command = {
  summary: "Mend trailing bytes, NUL padding, metadata that is not text, gaps, shared ranges and alignment",
  operands: ["INPUT"],
  options: { salvage: { help: "from a file that is cut off, keep the tensors that are whole" }, ...OUTPUT_OPTIONS },
  examples: ["broken.safetensors -o mended.safetensors", "partial.safetensors --salvage -o rest.safetensors"],
  run(args, job) {
    const output = outputOf(args, job);
    return withLocalCopy({ input: args.operands[0], wanted: /^[^/]*\.safetensors[^/]*$/, job }, async (input) => {
      const { model, changes, lost } = openMended(input, { salvage: args.has("salvage") });
      using mended = model;
      const notes = changes.map(({ path, change }) => `${escapeText(path)}: ${change}`),
        { target, options } = output(model);
      const saved = { ...await save(target, mended, options), changes, lost };
      return reportSaved(saved, notes.length > 0 ? notes : ["Nothing was wrong."]);
    });
  },
};
