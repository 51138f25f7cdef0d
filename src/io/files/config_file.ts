import { dirname } from "node:path";
import {
  CONFIG_NAME,
  MAX_CONFIG_BYTES,
  type Settings,
  settingsOfConfig,
  unreadableSettings,
} from "../../model/weights/settings.ts";
import { escapeText } from "../../format/text.ts";
import { OpenFile } from "./open_file.ts";
import { anchored, within } from "./paths.ts";
import { codeOf } from "./system_error.ts";

/** A way to read the quantization settings beside the model at `path`, when a job needs them. */
export function settingsBeside(path: string): () => Settings | undefined {
  const configPath = within(dirname(anchored(path)), CONFIG_NAME);
  return () => {
    let file: OpenFile | undefined;
    try {
      file = new OpenFile(configPath);
      return file.byteLength > MAX_CONFIG_BYTES
        ? unreadableSettings("it is too large")
        : settingsOfConfig(file.start(file.byteLength));
    } catch (error) {
      return codeOf(error) === "file-not-found" ? undefined : unreadableSettings(escapeText((error as Error).message));
    } finally {
      file?.close();
    }
  };
}
