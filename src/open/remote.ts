import { checkOptions, type Known } from "../format/options.ts";
import { SAFETENSORS } from "../formats/safetensors/format.ts";
import { siteOf } from "../io/web/address.ts";
import { WebPlace } from "../io/web/place.ts";
import { SITE_OPTIONS, type SiteOptions } from "../io/web/site.ts";
import { ModelSource } from "../model/model_source.ts";
import { blobAt, openBlob } from "./blob.ts";
import type { NameFilter } from "./shards.ts";
import { openOnSite } from "./web.ts";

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
  const model = await (blob ? openBlob(blob) : openAddress(url, { ...options, names }));
  options.signal?.throwIfAborted();
  return names ? model.select({ names }) : model;
}

async function openAddress(url: string | URL, options: RemoteOptions & { names?: NameFilter }): Promise<ModelSource> {
  const { signal, variant, names, ...webOptions } = options;
  const place = new WebPlace(siteOf(url, webOptions), signal, { webOptions });
  const { catalog } = await openOnSite(place, { formats: [SAFETENSORS], variant, names });
  return new ModelSource(catalog, catalog.tensors);
}
