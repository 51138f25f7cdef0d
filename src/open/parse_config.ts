import { TensorfileError } from "../format/errors.ts";
import { membersOf, parsePythonJson } from "../format/json.ts";
import { quote } from "../format/text.ts";

/**
 * A model's JSON file exists but cannot be parsed. Treating it as absent would give a wrong result, or wrong advice.
 */
export class UnreadableConfigError extends TensorfileError {
  constructor(path: string, reason: string) {
    super("unsupported-job", `Cannot read ${quote(path)}: ${reason}. Correct it, or download it again.`, { path });
  }
}

/** Parses the `text` of a configuration into its top-level members. `path` is for the `UnreadableConfigError`. */
export function parseConfig(text: string, path: string): Map<string, unknown> {
  let parsed: unknown;
  try {
    parsed = parsePythonJson(text);
  } catch {
    throw new UnreadableConfigError(path, text === "" ? "it is empty" : "it is not valid JSON in UTF-8");
  }
  if (typeof parsed !== "object" || parsed === null) throw new UnreadableConfigError(path, "it holds no JSON object");
  return membersOf(parsed);
}
