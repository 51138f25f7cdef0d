import { readHeader } from "../../format/header_reader.ts";
import { checkOptions, type Known } from "../../format/options.ts";
import { quote } from "../../format/text.ts";
import { chooseModel } from "../../model/folder.ts";
import { type Catalog, catalogOf } from "../../model/listing.ts";
import { ModelSource } from "../../model/model_source.ts";
import { runAsync } from "../../model/place.ts";
import { type Opened, openFiles } from "../../model/shards.ts";
import { CONFIG_NAME } from "../../model/weights/settings.ts";
import { namesFile, siteOf } from "./address.ts";
import { WebPlace } from "./place.ts";
import type { SiteOptions } from "./site.ts";
import { withSurroundings } from "./surroundings.ts";

/** Options of {@linkcode openRemote}. */
export interface RemoteOptions extends SiteOptions {
  /** Stops the opening. Each job takes a signal of its own. */
  readonly signal?: AbortSignal;
  /** The tensors to keep. Only the headers of the shards that hold them are fetched. */
  readonly names?: Iterable<string> | ((name: string) => boolean);
}

const REMOTE_OPTIONS: Known<RemoteOptions> = {
  headers: true,
  fetch: true,
  retries: true,
  stallMs: true,
  shardUrl: true,
  signal: true,
  names: true,
};

/**
 * Opens a file or an index by its URL, or `hf://owner/repo[@revision][/path]`. Only headers are fetched, and jobs on the
 * result fetch only the bytes that they need.
 *
 * ```ts
 * const model = await openRemote("hf://openai-community/gpt2");
 * const rows = await model.read({ names: ["wte.weight"], slices: { "wte.weight": [[0, 10]] } });
 * ```
 */
export async function openRemote(url: string | URL, options: RemoteOptions = {}): Promise<ModelSource> {
  checkOptions("openRemote()", options, REMOTE_OPTIONS);
  const site = siteOf(url, options), { signal } = options;
  const names = typeof options.names === "object" ? [...options.names] : options.names;
  using place = new WebPlace(site, signal);
  const file = namesFile(site) ? site.path : await runAsync(chooseModel(place, site.path))
    .catch((error) => place.isListedFile(site.path) ? site.path : Promise.reject(error));
  const path = site.nameOf(file), configPath = place.within(place.folderOf(file), CONFIG_NAME);
  const finish = ({ listings, weightMap }: Opened<unknown>): Catalog =>
    catalogOf({ label: quote(path), path, weightMap }, listings);
  const bare = await runAsync(openFiles(place, file, { reader: readHeader, names, finish }));
  const catalog = await withSurroundings(bare, { site, configPath, signal });
  const model = new ModelSource(catalog, catalog.tensors);
  return names ? model.select({ names }) : model;
}
