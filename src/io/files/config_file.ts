import { dirname } from "node:path";
import { escapeText } from "../../format/text.ts";
import {
  CONFIG_NAME,
  MAX_CONFIG_BYTES,
  type Settings,
  settingsOfConfig,
  unreadableSettings,
} from "../../model/weights/settings.ts";
import { readWhole } from "./open_file.ts";
import { anchored, within } from "./paths.ts";
import { codeOf } from "./system_error.ts";

/** A way to read the quantization settings beside the model at `path`, when a job needs them. */
export function settingsBeside(path: string): () => Settings | undefined {
  const configPath = within(dirname(anchored(path)), CONFIG_NAME);
  return () => {
    try {
      const bytes = readWhole(configPath, MAX_CONFIG_BYTES);
      return bytes ? settingsOfConfig(bytes) : unreadableSettings("it is too large");
    } catch (error) {
      return codeOf(error) === "file-not-found" ? undefined : unreadableSettings(escapeText((error as Error).message));
    }
  };
}
