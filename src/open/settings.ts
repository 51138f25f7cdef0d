// What the configuration beside a model says of its quantization.
import { runAsync, runSync, type Steps, wait } from "../engine/steps.ts";
import { TensorfileError } from "../format/errors.ts";
import { escapeText } from "../format/text.ts";
import type { Place } from "../io/place.ts";
import type { Catalog } from "../model/catalog.ts";
import { groupingOf } from "../model/weights.ts";
import { mayNeedModelOptConfig } from "../quantized/formats/modelopt.ts";
import { fetchMarkers } from "../quantized/markers.ts";
import {
  CONFIG_NAME,
  MAX_CONFIG_BYTES,
  MODELOPT_CONFIG_NAME,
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
    const address = place.addressOf(folder)!;
    return () => runSync(readSettings(place, address, tensors));
  }
  const hasBytes = !(place.isListingOnly && files.isCheckpoint);
  const weights = hasBytes ? [...groupingOf({ tensors }).weights.values()] : [];
  if (weights.length === 0) return () => undefined;
  const [settings] = yield* wait(Promise.all([
    runAsync(readSettings(place, folder, tensors)),
    fetchMarkers(files, weights, place.signal),
  ]));
  return () => settings;
}

/** ModelOpt's own file is looked for only if a tensor may need it, which spares other models a request. */
function* readSettings(
  place: Place,
  folder: string,
  tensors: Catalog["tensors"],
): Steps<QuantizationSettings | undefined> {
  const settings = yield* readSettingsFile(place, folder, CONFIG_NAME);
  if (settings || !tensors.values().some(mayNeedModelOptConfig)) return settings;
  return yield* readSettingsFile(place, folder, MODELOPT_CONFIG_NAME);
}

function* readSettingsFile(place: Place, folder: string, name: string): Steps<QuantizationSettings | undefined> {
  const unreadable = (reason: string): QuantizationSettings => unreadableSettings(reason, name);
  try {
    const bytes = yield* wait(place.readSmall(place.within(folder, name), MAX_CONFIG_BYTES));
    return bytes ? settingsOfConfig(bytes) : unreadable("it is too large");
  } catch (error) {
    place.signal?.throwIfAborted();
    const code = error instanceof TensorfileError ? error.code : undefined;
    // Stores deny access to what is not there, and some servers answer every path with a page.
    const isAbsent = place.isLocal ? code === "file-not-found" : code !== "network-error";
    return isAbsent ? undefined : unreadable(escapeText((error as Error).message));
  }
}
