// Opening a model on a site.
import { runAsync } from "../engine/steps.ts";
import { cachedCommit } from "../io/hub/cache.ts";
import { namesFile } from "../io/web/address.ts";
import { isRefusal, type WebPlace } from "../io/web/place.ts";
import { locate, type LocateRequest, type ModelLocation } from "./locate.ts";
import { openLocated } from "./open_located.ts";
import type { OpenRequest } from "./read_files.ts";
import type { OpenedModel } from "./summary.ts";

/** Finds the model that the address of a site names. */
export async function locateOnSite(place: WebPlace, search: LocateRequest): Promise<ModelLocation> {
  const { site } = place;
  // The usual safetensors files are found with no list. The list also names the commit, and so finds what the cache has.
  const needsList = namesFile(site)
    ? place.openCopy !== undefined && site.hub && cachedCommit(site.hub.address)
    : search.formats.length > 1 || search.variant !== undefined;
  // A mirror may serve the files of a repository and no list of them.
  if (needsList) await place.listAll().catch((error) => isRefusal(error) ? undefined : Promise.reject(error));
  return await runAsync(locate(place, site.path, search));
}

/** Opens that model, and disposes of `place`. */
export async function openOnSite(place: WebPlace, request: OpenRequest): Promise<OpenedModel> {
  using _ = place;
  return await runAsync(openLocated(place, await locateOnSite(place, request), request));
}
