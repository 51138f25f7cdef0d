import { runAsync } from "../engine/steps.ts";
import { cachedCommit } from "../io/hub/cache.ts";
import { namesFile } from "../io/web/address.ts";
import { isRefusal, type WebPlace } from "../io/web/place.ts";
import type { Site } from "../io/web/site.ts";
import { type Choosing, locate, type Located, locateFile } from "./locate.ts";

/** A model on a site. */
export interface OnSite {
  readonly located: Located;
  /** Whether the address was that of its folder. */
  readonly isFolder: boolean;
  /** The paths of all files of the site, if it tells them. */
  readonly all: readonly string[] | undefined;
}

/** Finds the model that the address of a site names. */
export async function locateOnSite(site: Site, place: WebPlace, choosing: Choosing): Promise<OnSite> {
  // A mirror may serve the files of a repository and no list of them.
  const all = namesFile(site) && !(site.hub && cachedCommit(site.hub.address))
    ? undefined
    : await place.listAll().catch((error) => isRefusal(error) ? undefined : Promise.reject(error));
  const isFolder = !namesFile(site) && !place.isListedFile(site.path);
  return {
    all,
    isFolder,
    located: isFolder ? await runAsync(locate(place, site.path, choosing)) : locateFile(place, site.path),
  };
}
