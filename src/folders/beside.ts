import { membersOf, parsePythonJson } from "../format/json.ts";
import { readWhole } from "../io/files/open_file.ts";
import { exists } from "../io/files/system_error.ts";
import type { Catalog } from "../model/listing.ts";
import { MAX_CONFIG_BYTES } from "../model/weights/settings.ts";

/** The members of a configuration. One that is no JSON has none. */
export function configOf(text: string): Map<string, unknown> {
  try {
    return membersOf(parsePythonJson(text));
  } catch {
    return new Map();
  }
}

/** The JSON file `name` in the folder of a model, on a disk or the web. It has no members if it is not there. */
export async function readBeside(
  { folder, path, origin }: Catalog,
  name: string,
  signal?: AbortSignal,
): Promise<Map<string, unknown>> {
  const address = folder?.replace(/\/?$/, "/") ?? (origin?.path ?? path)?.replace(/[^/\\]*$/, "");
  if (address === undefined) return new Map();
  const bytes = /^(?:https?|hf):\/\//i.test(address)
    ? await (await import("./remote_home.ts")).readOnWeb(address + name, signal)
    : exists(address + name)
    ? readWhole(address + name, MAX_CONFIG_BYTES)
    : undefined;
  return configOf(new TextDecoder().decode(bytes));
}
