import { membersOf, parsePythonJson } from "../../format/json.ts";
import { readWhole } from "../../io/files/open_file.ts";
import { exists } from "../../io/files/system_error.ts";
import type { Catalog } from "../../model/catalog.ts";
import { CONFIG_NAME, MAX_CONFIG_BYTES } from "../../quantized/settings.ts";

/** Where verl puts the configuration and the tokenizer, from the folder of a checkpoint or from that of its step. */
export const NESTED_HOMES: readonly string[] = ["huggingface/", "actor/huggingface/", "actor/"];

/** The members of a configuration. One that is no JSON has none. */
export function configOf(text: string): Map<string, unknown> {
  try {
    return membersOf(parsePythonJson(text));
  } catch {
    return new Map();
  }
}

/** Whether an address is a URL, and not a path. */
export function isOnWeb(address: string): boolean {
  return /^(?:https?|hf):\/\//i.test(address);
}

/** The address of the folder that a model lies in, with its last slash. A model in memory has none. */
export function folderBeside({ folder, path, origin }: Catalog): string | undefined {
  return folder?.replace(/\/?$/, "/") ?? (origin?.path ?? path)?.replace(/[^/\\]*$/, "");
}

/** The JSON file `name` in the folder of a model, on a disk or the web. It has no members if it is not there. */
export async function readBeside(
  catalog: Catalog,
  name: string,
  signal?: AbortSignal,
): Promise<Map<string, unknown>> {
  const address = folderBeside(catalog);
  if (address === undefined) return new Map();
  const bytes = isOnWeb(address)
    ? await (await import("./remote_home.ts")).readOnWeb(address + name, signal)
    : exists(address + name)
    ? readWhole(address + name, MAX_CONFIG_BYTES)
    : undefined;
  return configOf(new TextDecoder().decode(bytes));
}

/** The configuration of a model. It has no members if there is none. */
export async function readConfig(catalog: Catalog, signal?: AbortSignal): Promise<Map<string, unknown>> {
  const isCheckpoint = catalog.check !== undefined;
  for (const start of ["", ...isCheckpoint ? NESTED_HOMES : []]) {
    const config = await readBeside(catalog, start + CONFIG_NAME, signal);
    if (config.size > 0) return config;
  }
  return new Map();
}
