// Opening a URL on a runtime that has a disk, and so the Hub's cache and a temporary folder.
import { codeOf } from "../io/files/system_error.ts";
import { cachedCommit, cachedPath } from "../io/hub/cache.ts";
import { CopyingPlace } from "../io/hub/copying_place.ts";
import { siteOf } from "../io/web/address.ts";
import { openOnDisk } from "./disk.ts";
import { type InputRequest, siteOptionsOf } from "./open_model.ts";
import type { OpenRequest } from "./read_files.ts";
import { type OpenedModel, withNotes } from "./summary.ts";
import { openOnSite } from "./web.ts";

/** Opens the model at `url`. If the Hub cannot be reached, its cached copy stands in. */
export async function openUrl(url: string, request: InputRequest & OpenRequest): Promise<OpenedModel> {
  const webOptions = siteOptionsOf(request);
  const site = siteOf(url, webOptions);
  try {
    return await openOnSite(new CopyingPlace(site, { isListingOnly: false, ...request, webOptions }), request);
  } catch (error) {
    const onHub = site.hub?.address;
    const cached = onHub && cachedPath(onHub, cachedCommit(onHub), onHub.path);
    if (!cached || codeOf(error) !== "network-error") throw error;
    const opened = await Promise.try(() => openOnDisk(cached, request)).catch(() => Promise.reject(error));
    return withNotes(opened, ["The Hub could not be reached, so this is the cached copy, which may be out of date."]);
  }
}
