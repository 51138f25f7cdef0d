// A selection cannot wait, so what it needs to know of a quantized model is fetched when the model is opened.
import { TensorfileError } from "../../format/errors.ts";
import type { Catalog } from "../../model/source.ts";
import { groupingOf } from "../../model/weights/catalog.ts";
import { fetchMarkers } from "../../model/weights/markers.ts";
import { MAX_CONFIG_BYTES, type Settings, settingsOfConfig, unreadableSettings } from "../../model/weights/settings.ts";
import type { Place } from "./place.ts";
import { readSmallFile } from "./small_file.ts";

/** `catalog` with its markers at hand, and with the configuration at `configPath`. Other models cost no request. */
export async function withSurroundings(
  catalog: Catalog,
  { place, configPath, signal }: { place: Place; configPath: string; signal?: AbortSignal },
): Promise<Catalog> {
  const { weights } = groupingOf(catalog);
  if (weights.size === 0) return catalog;
  const [settings] = await Promise.all([
    fetchSettings(place, configPath, signal),
    fetchMarkers(catalog, weights.values(), signal),
  ]);
  return { ...catalog, readSettings: () => settings };
}

async function fetchSettings(place: Place, path: string, signal?: AbortSignal): Promise<Settings | undefined> {
  try {
    const bytes = await readSmallFile(place, path, { maxBytes: MAX_CONFIG_BYTES, signal });
    return bytes && settingsOfConfig(bytes);
  } catch (error) {
    signal?.throwIfAborted();
    // Stores deny access to what is not there, and some servers answer every path with a page.
    return error instanceof TensorfileError && error.code === "network-error"
      ? unreadableSettings(error.message)
      : undefined;
  }
}
