// A selection cannot wait, so what it needs to know of a quantized model is fetched when the model is opened.
import { TensorfileError } from "../format/errors.ts";
import type { DistantPlace } from "../io/web/distant_place.ts";
import type { Catalog } from "../model/catalog.ts";
import { groupingOf } from "../model/weights.ts";
import { fetchMarkers } from "../quantized/markers.ts";
import {
  CONFIG_NAME,
  MAX_CONFIG_BYTES,
  type Settings,
  settingsOfConfig,
  unreadableSettings,
} from "../quantized/settings.ts";

/** `catalog` with its markers at hand, and with the configuration beside its `file`. Other models cost no request. */
export async function withSurroundings(catalog: Catalog, place: DistantPlace, file: string): Promise<Catalog> {
  const { weights } = groupingOf(catalog);
  if (weights.size === 0) return catalog;
  const [settings] = await Promise.all([
    fetchSettings(place, place.within(place.folderOf(file), CONFIG_NAME)),
    fetchMarkers(catalog, weights.values(), place.signal),
  ]);
  return { ...catalog, readSettings: () => settings };
}

async function fetchSettings(place: DistantPlace, path: string): Promise<Settings | undefined> {
  try {
    const bytes = await place.readSmall(path, MAX_CONFIG_BYTES);
    return bytes && settingsOfConfig(bytes);
  } catch (error) {
    place.signal.throwIfAborted();
    // Stores deny access to what is not there, and some servers answer every path with a page.
    return error instanceof TensorfileError && error.code === "network-error"
      ? unreadableSettings(error.message)
      : undefined;
  }
}
