import { TemporaryCopies } from "../../io/hub/copies.ts";
import { sizeOnHub } from "../../io/hub/describe.ts";
import { siteOf } from "../../io/web/address.ts";
import { isRefusal } from "../../io/web/place.ts";
import { RemoteFile } from "../../io/web/remote_file.ts";
import { readSmallFile } from "../../io/web/small_file.ts";
import type { ModelFiles } from "../../model/files.ts";
import type { Home, HomeFile } from "../../model/home.ts";
import { MAX_CONFIG_BYTES } from "../../quantized/settings.ts";

/** Lists a folder on the Hub. Gives `undefined` for one on another server, which cannot be listed. */
export async function homeOnWeb(
  url: string,
  { webOptions = {} }: ModelFiles,
  signal: AbortSignal | undefined,
): Promise<Home | undefined> {
  const site = siteOf(url, webOptions);
  const paths = await site.list?.(signal);
  const prefix = site.path && `${site.path}/`;
  if (!paths) return undefined;
  const copies = new TemporaryCopies(site, { signal });
  const files = paths.filter((path) => path.startsWith(prefix)).map((path): HomeFile => ({
    name: path.slice(prefix.length),
    byteLength: () => sizeOnHub(site, path, signal),
    locate: async () => site.hub?.cached(path) ?? await copies.fetch(path),
  }));
  return { files, [Symbol.dispose]: () => copies[Symbol.dispose]() };
}

/** Downloads a configuration. Gives `undefined` if the server says that it is absent or forbidden. */
export async function readOnWeb(
  url: string,
  { webOptions = {} }: ModelFiles,
  signal: AbortSignal | undefined,
): Promise<Uint8Array | undefined> {
  const site = siteOf(url, webOptions);
  return await readSmallFile(new RemoteFile(site, site.path, signal), MAX_CONFIG_BYTES).catch((error) =>
    isRefusal(error) ? undefined : Promise.reject(error)
  );
}
