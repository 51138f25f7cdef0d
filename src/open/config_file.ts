import { dirname } from "node:path";
import { escapeText } from "../format/text.ts";
import { readWhole } from "../io/files/open_file.ts";
import { within } from "../io/files/paths.ts";
import { codeOf } from "../io/files/system_error.ts";
import {
  CONFIG_NAME,
  MAX_CONFIG_BYTES,
  type Settings,
  settingsOfConfig,
  unreadableSettings,
} from "../quantized/settings.ts";

/** Reads the quantization settings beside the model at `path`. */
export function settingsBeside(path: string): Settings | undefined {
  try {
    const bytes = readWhole(within(dirname(path), CONFIG_NAME), MAX_CONFIG_BYTES);
    return bytes ? settingsOfConfig(bytes) : unreadableSettings("it is too large");
  } catch (error) {
    return codeOf(error) === "file-not-found" ? undefined : unreadableSettings(escapeText((error as Error).message));
  }
}
