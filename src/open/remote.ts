import { runAsync } from "../engine/steps.ts";
import { readHeader } from "../format/header_reader.ts";
import { checkOptions, type Known } from "../format/options.ts";
import { quote } from "../format/text.ts";
import { namesFile, siteOf } from "../io/web/address.ts";
import type { DistantPlace } from "../io/web/distant_place.ts";
import { WebPlace } from "../io/web/place.ts";
import { SITE_OPTIONS, type SiteOptions } from "../io/web/site.ts";
import { type Catalog, catalogOf } from "../model/catalog.ts";
import { ModelSource } from "../model/model_source.ts";
import { blobAt, openBlob } from "./blob.ts";
import { chooseModel } from "./folder.ts";
import { type OpenFiles, openFiles, type Wanted } from "./shards.ts";
import { withSurroundings } from "./surroundings.ts";

/** Options of {@linkcode openRemote}. */
export interface RemoteOptions extends SiteOptions {
  /** Stops the opening. Each job takes a signal of its own. */
  readonly signal?: AbortSignal;
  /** In a folder, takes the weights of this variant, such as `fp16` for `model.fp16.safetensors`. */
  readonly variant?: string;
  /** The tensors to keep. Only the headers of the shards that hold them are fetched. */
  readonly names?: Iterable<string> | ((name: string) => boolean);
}

const REMOTE_OPTIONS: Known<RemoteOptions> = { ...SITE_OPTIONS, signal: true, names: true, variant: true };

/**
 * Opens a file or an index by its URL, or `hf://owner/repo[@revision][/path]`. In a page, the URL may be relative. Only
 * headers are fetched, and jobs on the result fetch only the bytes that they need.
 *
 * ```ts
 * const model = await openRemote("hf://openai-community/gpt2");
 * const rows = await model.read({ names: ["wte.weight"], slices: { "wte.weight": [[0, 10]] } });
 * ```
 */
export async function openRemote(url: string | URL, options: RemoteOptions = {}): Promise<ModelSource> {
  checkOptions("openRemote()", options, REMOTE_OPTIONS);
  const names = typeof options.names === "object" ? [...options.names] : options.names;
  const blob = await blobAt(url);
  const model = await (blob ? openBlob(blob) : openOnSite(url, { ...options, names }));
  options.signal?.throwIfAborted();
  return names ? model.select({ names }) : model;
}

async function openOnSite(url: string | URL, options: RemoteOptions & { names?: Wanted }): Promise<ModelSource> {
  const site = siteOf(url, options);
  const { signal, variant, names } = options;
  using place = new WebPlace(site, signal);
  if (variant !== undefined && !namesFile(site)) await place.listAll();
  const file = namesFile(site) ? site.path : await runAsync(chooseModel(place, site.path, variant))
    .catch((error) => place.isListedFile(site.path) ? site.path : Promise.reject(error));
  const catalog = await openDistantCatalog(place, file, names);
  return new ModelSource(catalog, catalog.tensors);
}

/** Opens the safetensors file or the index at `file`. */
export async function openDistantCatalog(place: DistantPlace, file: string, names?: Wanted): Promise<Catalog> {
  const path = place.nameOf(file);
  const finish = ({ listings, weightMap }: OpenFiles<unknown>): Catalog =>
    catalogOf({ label: quote(path), path, weightMap }, listings);
  const bare = await runAsync(openFiles(place, file, { reader: readHeader, names, finish }));
  return await withSurroundings(bare, place, file);
}
