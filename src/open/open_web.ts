// Opening a model of any format by its URL.

import { join } from "node:path";
import type { JobOptions } from "../engine/job_options.ts";
import { runAsync } from "../engine/steps.ts";
import { quote } from "../format/text.ts";
import { codeOf } from "../io/files/system_error.ts";
import { cachedCommit, cachedPath } from "../io/hub/cache.ts";
import { TemporaryCopies } from "../io/hub/copies.ts";
import { siteOf } from "../io/web/address.ts";
import { WebPlace } from "../io/web/place.ts";
import type { Site } from "../io/web/site.ts";
import { type Catalog, closeCatalog } from "../model/catalog.ts";
import { checkCrcs } from "../model/checks.ts";
import { ModelSource } from "../model/model_source.ts";
import { CONFIG_NAME } from "../quantized/settings.ts";
import { filesOf, type Located, relocate } from "./locate.ts";
import { locateOnSite } from "./locate_on_site.ts";
import { type AnyOptions, inFolder, openLocatedOnDisk, openOnDisk } from "./open_any.ts";
import { openLocated } from "./open_located.ts";
import { openDistantCatalog } from "./remote.ts";
import { type Opened, withNotes } from "./summary.ts";

/** How to open it. */
export interface WebOptions extends AnyOptions, JobOptions {
  /** Fetches only what lists the tensors. Unless they are safetensors, they then cannot be read. */
  readonly isListingOnly?: boolean;
}

/**
 * Safetensors is read by ranges. Any other format is downloaded to a temporary folder, which closing the model deletes.
 * What the Hub's cache has is read from there.
 */
export async function openOnWeb(url: string, options: WebOptions): Promise<Opened> {
  const site = siteOf(url, {});
  try {
    return await openOnSite(site, options);
  } catch (error) {
    const address = site.hub?.address;
    const cached = address && cachedPath(address, cachedCommit(address), address.path);
    if (!cached || codeOf(error) !== "network-error") throw error;
    const opened = await Promise.try(() => openOnDisk(cached, options)).catch(() => Promise.reject(error));
    const note = "The Hub could not be reached, so this is the cached copy, which may be out of date.";
    return withNotes(opened, [note]);
  }
}

async function openOnSite(site: Site, options: WebOptions): Promise<Opened> {
  const { hub } = site;
  const { signal, isListingOnly } = options;
  using place = new WebPlace(site, signal);
  const { located, isFolder, all = [] } = await locateOnSite(site, place, options);
  const snapshot = hub?.cached("");
  const files = hub && (isFolder || snapshot) ? await runAsync(filesOf(place, located)) : undefined;
  // The configuration can say how weights are quantized.
  const configs = [...new Set(files?.map((file) => place.within(place.folderOf(file), CONFIG_NAME)))].filter((path) =>
    all.includes(path)
  );
  const openSafetensors = (file: string): Promise<Catalog> => openDistantCatalog(place, file);

  async function openAnyhow(): Promise<Opened> {
    if (snapshot && [...files!, ...configs].every(hub!.cached)) {
      return openLocatedOnDisk(relocate(located, (path) => join(snapshot, path)), options);
    }
    try {
      // Safetensors may have any name, so it is tried first.
      const isStrict = options.isStrict || !isListingOnly;
      if (isListingOnly || !located.set) {
        return await runAsync(
          openLocated(located, { place, openSafetensors, isListingOnly }, { ...options, isStrict }),
        );
      }
    } catch (error) {
      if (options.isStrict || isListingOnly || codeOf(error) !== "not-safetensors") throw error;
    }
    return await openCopies(
      located,
      { site, paths: [...files ?? await runAsync(filesOf(place, located)), ...configs] },
      options,
    );
  }

  const opened = await openAnyhow();
  if (!isFolder) return opened;
  const prefix = site.path && `${site.path}/`;
  const { kind, repository, revision = "main" } = hub?.address ?? {};
  const folder = hub
    ? `hf://${kind}${repository}@${hub.commit() ?? encodeURIComponent(revision)}/${site.path}`
    : site.nameOf(site.path);
  return inFolder(opened, { folder, ownNames: files?.map((file) => file.slice(prefix.length)) ?? [] });
}

async function openCopies(
  located: Located,
  { site, paths }: { site: Site; paths: readonly string[] },
  options: WebOptions,
): Promise<Opened> {
  const copies = new TemporaryCopies(site, options);
  const remove = (): void => copies[Symbol.dispose]();
  let opened: Opened | undefined;
  try {
    for (const path of paths) await copies.fetch(path);
    const { catalog, summary } = opened = openLocatedOnDisk(relocate(located, (path) => copies.pathOf(path)), options);
    await checkCrcs(new ModelSource(catalog, catalog.tensors), options.signal);
    const path = site.nameOf(located.path);
    const notes = summary.notes.map((note) => copies.rename(note));
    return {
      ...opened,
      catalog: { ...catalog, path, label: quote(path), onClose: remove },
      summary: { ...summary, notes },
    };
  } catch (error) {
    if (opened) closeCatalog(opened.catalog);
    remove();
    throw copies.renameIn(error);
  }
}
