import { counted, escapeText } from "../../format/text.ts";
import { readSchema } from "../../ops/schema_file.ts";
import { validate as validatePath, type Verdict } from "../../ops/validate.ts";
import type { Command } from "../command.ts";
import { messageWithFlags } from "../flags.ts";

export const validate: Command = {
  summary: "Check files, or every model in a folder, against the format",
  operands: ["INPUT..."],
  options: {
    values: { help: "also read every value, and fail on a NaN or an infinity" },
    schema: { value: "FILE", help: "fail unless the tensors fit this schema, such as the schema command writes" },
    "allow-unexpected": { help: "let a model have tensors that the schema lacks" },
  },
  examples: ["*.safetensors", "downloads/ --values", "tuned.safetensors --schema gpt2.schema.json"],
  async run(args, job) {
    const verdicts: Verdict[] = [];
    const schemaPath = args.one("schema");
    const options = {
      schema: schemaPath === undefined ? undefined : readSchema(schemaPath),
      allowUnexpected: args.has("allow-unexpected"),
      ...args.has("values") && { values: true, ...job() },
    };
    for (const path of args.operands) for await (const verdict of validatePath(path, options)) verdicts.push(verdict);
    const models = verdicts.map(({ error, ...rest }) => (
      { ...rest, ok: !error, error: error && { code: error.code, message: messageWithFlags(error.message, validate) } }
    ));
    const failures = models.filter(({ ok }) => !ok);
    return {
      json: { ok: failures.length === 0, models, error: failures.at(0)?.error },
      failed: failures.length > 0,
      lines: () => [
        ...models.map(({ path, tensors, error }) =>
          error
            ? `FAIL  ${error.message.replace(/$/m, ` [${error.code}]`)}`
            : `ok    ${escapeText(path)} (${counted(tensors!, "tensor")})`
        ),
        ...models.length > 1 ? [`${models.length - failures.length} valid, ${failures.length} not`] : [],
      ],
    };
  },
};
