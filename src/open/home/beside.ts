import { redactUrls } from "../../format/text.ts";
import { readWhole } from "../../io/files/open_file.ts";
import { exists } from "../../io/files/system_error.ts";
import type { Catalog } from "../../model/catalog.ts";
import { CONFIG_NAME, MAX_CONFIG_BYTES } from "../../quantized/settings.ts";
import { parseConfig, UnreadableConfigError } from "../parse_config.ts";

/**
 * The subfolders in which verl puts the configuration and the tokenizer, relative to a checkpoint or to its training
 * step.
 */
export const NESTED_HOMES: readonly string[] = ["huggingface/", "actor/huggingface/", "actor/"];

/** Parses an optional configuration. Text that is not valid JSON gives an empty map. */
export function configOf(text: string): Map<string, unknown> {
  try {
    return parseConfig(text, "");
  } catch {
    return new Map();
  }
}

/** Whether an address is a URL, and not a path. */
export function isOnWeb(address: string): boolean {
  return /^(?:https?|hf):\/\//i.test(address);
}

/** The address of the folder that a model lies in, with its last slash. A model in memory has none. */
export function folderBeside({ home, path, files }: Catalog): string | undefined {
  return home?.address.replace(/\/?$/, "/") ?? (files.provenance?.path ?? path)?.replace(/[^/\\]*$/, "");
}

/**
 * Reads the JSON file `name` in a model's folder, on a disk or the web. Gives an empty map if the file is absent, and
 * throws if it cannot be parsed.
 */
export async function readBeside(
  catalog: Catalog,
  name: string,
  signal?: AbortSignal,
): Promise<Map<string, unknown>> {
  const address = folderBeside(catalog);
  if (address === undefined) return new Map();
  const path = address + name;
  if (isOnWeb(address)) {
    const bytes = await (await import("./remote_home.ts")).readOnWeb(path, catalog.files, signal);
    return bytes ? parseConfig(new TextDecoder().decode(bytes), redactUrls(path)) : new Map();
  }
  if (!exists(path)) return new Map();
  const bytes = readWhole(path, MAX_CONFIG_BYTES);
  if (!bytes) throw new UnreadableConfigError(path, `it has more than ${MAX_CONFIG_BYTES} bytes`);
  return parseConfig(new TextDecoder().decode(bytes), path);
}

/** Reads a model's `config.json`. Gives an empty map if there is none. */
export async function readConfig(catalog: Catalog, signal?: AbortSignal): Promise<Map<string, unknown>> {
  for (const start of ["", ...catalog.files.isCheckpoint ? NESTED_HOMES : []]) {
    const config = await readBeside(catalog, start + CONFIG_NAME, signal);
    if (config.size > 0) return config;
  }
  return new Map();
}
