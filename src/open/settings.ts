// What the configuration beside a model says of its quantization.
import { runAsync, runSync, type Steps, wait } from "../engine/steps.ts";
import { TensorfileError } from "../format/errors.ts";
import { escapeText } from "../format/text.ts";
import type { Place } from "../io/place.ts";
import type { Catalog } from "../model/catalog.ts";
import { groupingOf } from "../model/weights.ts";
import { fetchMarkers } from "../quantized/markers.ts";
import {
  CONFIG_NAME,
  MAX_CONFIG_BYTES,
  type QuantizationSettings,
  settingsOfConfig,
  unreadableSettings,
} from "../quantized/settings.ts";

/**
 * A function that gives the settings beside the model's `file`. A selection cannot wait, so for a quantized model that is
 * not on a disk they are fetched now, with the small tensors that describe its weights. Other models cost no request.
 */
export function* settingsReaderOf(
  place: Place,
  file: string,
  { tensors, files }: Pick<Catalog, "tensors" | "files">,
): Steps<() => QuantizationSettings | undefined> {
  const folder = place.folderOf(file);
  if (place.isLocal) {
    const path = place.within(place.addressOf(folder)!, CONFIG_NAME);
    return () => runSync(readSettings(place, path));
  }
  const hasBytes = !(place.isListingOnly && files.isCheckpoint);
  const weights = hasBytes ? [...groupingOf({ tensors }).weights.values()] : [];
  if (weights.length === 0) return () => undefined;
  const [settings] = yield* wait(Promise.all([
    runAsync(readSettings(place, place.within(folder, CONFIG_NAME))),
    fetchMarkers(files, weights, place.signal),
  ]));
  return () => settings;
}

function* readSettings(place: Place, path: string): Steps<QuantizationSettings | undefined> {
  try {
    const bytes = yield* wait(place.readSmall(path, MAX_CONFIG_BYTES));
    return bytes ? settingsOfConfig(bytes) : unreadableSettings("it is too large");
  } catch (error) {
    place.signal?.throwIfAborted();
    const code = error instanceof TensorfileError ? error.code : undefined;
    // Stores deny access to what is not there, and some servers answer every path with a page.
    const isAbsent = place.isLocal ? code === "file-not-found" : code !== "network-error";
    return isAbsent ? undefined : unreadableSettings(escapeText((error as Error).message));
  }
}
