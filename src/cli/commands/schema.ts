import { UsageError } from "../../format/errors.ts";
import { counted, escapeText } from "../../format/text.ts";
import { formatSchema, writeSchema } from "../../ops/schema_file.ts";
import { schemaOf } from "../../ops/schema_of.ts";
import type { Command } from "../command.ts";
import { INPUT_OPTIONS, openOperand } from "../input.ts";
import { OUTPUT_OPTIONS } from "../output.ts";

export const schema: Command = {
  summary: "Write the schema of a model, for validate --schema or for typed weights",
  operands: ["INPUT"],
  options: {
    output: { short: "o", value: "FILE", help: "write it there, as TypeScript if the name ends in .ts" },
    typescript: { help: "print a TypeScript module instead of JSON" },
    ...INPUT_OPTIONS,
    force: OUTPUT_OPTIONS.force,
  },
  details: [
    "It writes exact lengths, and folds layers that are alike into a repeat. Put names where a length may vary.",
  ],
  examples: ["gpt2 -o gpt2.schema.json", "gpt2 --typescript"],
  async run(args) {
    const path = args.one("output");
    const typescript = args.has("typescript");
    if (typescript && path?.endsWith(".ts") === false) throw new UsageError("With --typescript, -o must end in .ts.");
    using model = await openOperand(args, { isListingOnly: true });
    const found = schemaOf(model);
    const tensors = model.size;
    if (path === undefined) return { json: found, lines: () => formatSchema(found, { typescript }) };
    await writeSchema(path, found, { overwrite: args.has("force") });
    return {
      json: { path, tensors },
      lines: () => [`Wrote the schema of ${counted(tensors, "tensor")} to ${escapeText(path)}`],
    };
  },
};
