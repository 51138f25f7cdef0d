// A selection cannot wait, so what it needs to know of a quantized model is fetched when the model is opened.
import { TensorfileError } from "../../format/errors.ts";
import type { Catalog } from "../../model/listing.ts";
import { groupingOf } from "../../model/weights/catalog.ts";
import { fetchMarkers } from "../../model/weights/markers.ts";
import { MAX_CONFIG_BYTES, type Settings, settingsOfConfig, unreadableSettings } from "../../model/weights/settings.ts";
import { RemoteFile } from "./remote_file.ts";
import type { Site } from "./site.ts";
import { readSmallFile } from "./small_file.ts";

/** `catalog` with its markers at hand, and with the configuration at `configPath`. Other models cost no request. */
export async function withSurroundings(
  catalog: Catalog,
  { site, configPath, signal }: { site: Site; configPath: string; signal?: AbortSignal },
): Promise<Catalog> {
  const { weights } = groupingOf(catalog);
  if (weights.size === 0) return catalog;
  const [settings] = await Promise.all([
    fetchSettings(site, configPath, signal),
    fetchMarkers(catalog, weights.values(), signal),
  ]);
  return { ...catalog, readSettings: () => settings };
}

async function fetchSettings(site: Site, path: string, signal?: AbortSignal): Promise<Settings | undefined> {
  try {
    const bytes = await readSmallFile(new RemoteFile(site, path, signal), MAX_CONFIG_BYTES);
    return bytes && settingsOfConfig(bytes);
  } catch (error) {
    signal?.throwIfAborted();
    // Stores deny access to what is not there, and some servers answer every path with a page.
    return error instanceof TensorfileError && error.code === "network-error"
      ? unreadableSettings(error.message)
      : undefined;
  }
}
