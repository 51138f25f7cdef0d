import { CODE_NAME } from "../../format/file_kinds.ts";
import { counted, escapeText, quoteSome, size } from "../../format/text.ts";
import { download as downloadModel } from "../../ops/download/download.ts";
import type { Command } from "../command.ts";
import { VARIANT_OPTION } from "../input.ts";
import { leftBehindNotes } from "../output.ts";

export const download: Command = {
  summary: "Fetch one model from the Hub with its companions, to the Hub's cache or to a folder",
  operands: ["ADDRESS"],
  options: {
    output: { short: "o", value: "FOLDER", help: "put the files there, instead of in the cache" },
    force: { help: "in that folder, replace an old model, and files that differ from the Hub's" },
    ...VARIANT_OPTION,
  },
  examples: ["hf://openai-community/gpt2", "hf://stabilityai/sd-turbo --variant fp16 -o sd-turbo/"],
  async run(args, job) {
    const options = { folder: args.one("output"), overwrite: args.has("force"), variant: args.one("variant") };
    const result = await downloadModel(args.operands[0], { ...options, ...job() });
    const { path, files, byteLength, fetchedBytes, removed, leftBehind } = result;
    const code = files.filter((name) => CODE_NAME.test(name));
    // Standard output has only the path, for a script to use.
    return {
      json: result,
      notes: [
        ...result.notes,
        ...leftBehindNotes(leftBehind),
        ...removed.length > 0 ? [`Deleted what was left of an old model or download: ${quoteSome(removed, 40)}.`] : [],
        ...code.length > 0 ? [`It has code of its own, which a loader may run: ${quoteSome(code)}.`] : [],
        `It has ${counted(files.length, "file")} (${size(byteLength)}), of which ${
          size(fetchedBytes)
        } were fetched now.`,
      ],
      lines: () => [escapeText(path)],
    };
  },
};
