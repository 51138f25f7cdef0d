import { TemporaryCopies } from "../io/hub/copies.ts";
import { sizeOnHub } from "../io/hub/describe.ts";
import { siteOf } from "../io/web/address.ts";
import type { Home, HomeFile } from "./home.ts";

/** Lists a folder on the Hub. Gives `undefined` for one on another server, which cannot be listed. */
export async function homeOnWeb(url: string, signal: AbortSignal | undefined): Promise<Home | undefined> {
  const site = siteOf(url, {}), paths = await site.list?.(signal), prefix = site.path && `${site.path}/`;
  if (!paths) return undefined;
  const copies = new TemporaryCopies(site, { signal });
  const files = paths.filter((path) => path.startsWith(prefix)).map((path): HomeFile => ({
    name: path.slice(prefix.length),
    byteLength: () => sizeOnHub(site, path, signal),
    locate: async () => site.hub?.cached(path) ?? await copies.fetch(path),
  }));
  return { files, [Symbol.dispose]: () => copies[Symbol.dispose]() };
}
