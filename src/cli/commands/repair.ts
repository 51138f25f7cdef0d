import { escapeText, save } from "../../../mod.ts";
import { openMended } from "../../ops/mod.ts";
import type { Command } from "../command.ts";
import { OUTPUT_OPTIONS, outputOf, reportSaved } from "../output.ts";

export const repair: Command = {
  summary: "Mend trailing bytes, NUL padding, metadata that is not text, gaps, shared ranges and alignment",
  operands: ["INPUT"],
  options: { salvage: { help: "from a file that is cut off, keep the tensors that are whole" }, ...OUTPUT_OPTIONS },
  examples: ["broken.safetensors -o mended.safetensors", "partial.safetensors --salvage -o rest.safetensors"],
  async run(args, job) {
    const { target, options } = outputOf(args, job);
    const { model, changes, lost } = openMended(args.operands[0], { salvage: args.has("salvage") });
    using mended = model;
    const notes = changes.map(({ path, change }) => `${escapeText(path)}: ${change}`);
    const saved = { ...await save(target, mended, options), changes, lost };
    return reportSaved(saved, notes.length > 0 ? notes : ["Nothing was wrong."]);
  },
};
