import { escapeText } from "../../../mod.ts";
import { validate as validatePath, type Verdict } from "../../ops/mod.ts";
import type { Command } from "../command.ts";
import { counted } from "../text.ts";

export const validate: Command = {
  summary: "Check files, or every model in a folder, against the format",
  operands: ["INPUT..."],
  options: { values: { help: "also read every value, and fail on a NaN or an infinity" } },
  examples: ["*.safetensors", "downloads/ --values"],
  async run(args, job) {
    const verdicts: Verdict[] = [], options = args.has("values") ? { values: true, ...job() } : {};
    for (const path of args.operands) for await (const verdict of validatePath(path, options)) verdicts.push(verdict);
    const models = verdicts.map(({ error, ...rest }) => (
      { ...rest, ok: !error, error: error && { code: error.code, message: error.message } }
    ));
    const failures = models.filter(({ ok }) => !ok);
    return {
      json: { ok: failures.length === 0, models, error: failures.at(0)?.error },
      failed: failures.length > 0,
      lines: () => [
        ...models.map(({ path, tensors, error }) =>
          error
            ? `FAIL  ${error.message} [${error.code}]`
            : `ok    ${escapeText(path)} (${counted(tensors!, "tensor")})`
        ),
        ...models.length > 1 ? [`${models.length - failures.length} valid, ${failures.length} not`] : [],
      ],
    };
  },
};
