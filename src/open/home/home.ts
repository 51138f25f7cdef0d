// Listing the other files of the folder that a model was opened by.

import { realpathSync, statSync } from "node:fs";
import { resolve, sep } from "node:path";
import { type TreeEntry, walkTree } from "../../io/files/folder.ts";
import { readWhole } from "../../io/files/open_file.ts";
import { exists } from "../../io/files/system_error.ts";
import type { Catalog } from "../../model/catalog.ts";
import type { Home, HomeFile } from "../../model/home.ts";
import { CONFIG_NAME, MAX_CONFIG_BYTES } from "../../quantized/settings.ts";
import { isOnWeb, NESTED_HOMES } from "./beside.ts";

/** A snapshot in the Hub's cache, all of whose files are links. */
const SNAPSHOT = /^(.*)\/((?:model|dataset|space)s--[^/]+)\/snapshots\/[^/]+(?:\/|$)/s;

/** The files that belong with a model, if it was opened by a folder that can be listed. */
export async function homeOf({ folder, amendHome }: Catalog, signal?: AbortSignal): Promise<Home | undefined> {
  const listed = folder === undefined ? undefined : await listHome(folder, signal);
  if (!listed) return undefined;
  // An amendment goes on adding to it as files are located.
  const stack = new DisposableStack();
  const own = innerHomeOf(stack.use(listed));
  try {
    const home = await amendHome?.(own, { stack, signal }) ?? own;
    return { ...home, [Symbol.dispose]: () => stack.dispose() };
  } catch (error) {
    stack.dispose();
    throw error;
  }
}

/** Lists a folder by its path or its URL. A plain web server lists none. */
export async function listHome(folder: string, signal?: AbortSignal): Promise<Home | undefined> {
  if (!isOnWeb(folder)) return homeOnDisk(resolve(folder));
  return await (await import("./remote_home.ts")).homeOnWeb(folder, signal);
}

function innerHomeOf(home: Home): Home {
  const start = ["", ...NESTED_HOMES].find((start) => home.files.some(({ name }) => name === start + CONFIG_NAME));
  if (!start) return home;
  const nested = home.files.filter(({ name }) => name.startsWith(start));
  return { ...home, files: nested.map((file) => ({ ...file, name: file.name.slice(start.length) })) };
}

function homeOnDisk(folder: string): Home {
  const isEntered = ({ entry }: TreeEntry): boolean => !entry.name.startsWith(".");
  const files = [...walkTree(folder, isEntered)].filter(({ entry }) => !entry.isDirectory()).map((
    { name, path },
  ): HomeFile => ({
    name,
    byteLength: () => statSync(path, { throwIfNoEntry: false })?.size ?? 0,
    locate() {
      const real = exists(path) ? realpathSync(path) : undefined;
      const reason = real === undefined
        ? "a link that leads nowhere"
        : !mayFollow(real, realpathSync(folder))
        ? "a link that leads out of the folder, or to a hidden file"
        : statSync(real).isFile()
        ? undefined
        : "not a regular file";
      return Promise.resolve(reason ? { name, reason } : real!);
    },
  }));
  return { root: folder, files, [Symbol.dispose]() {} };
}

/** A delivery must not be able to make us publish a private file, such as a key or the credentials in `.git/config`. */
function mayFollow(file: string, folder: string): boolean {
  const [target, base] = [file, folder].map((path) => path.replaceAll(sep, "/").replace(/\/$/, ""));
  if (target.startsWith(`${base}/`)) return !target.slice(base.length).includes("/.");
  const [, cache, repository] = SNAPSHOT.exec(base) ?? [];
  const [, store] = /^(.*)\/(?:[0-9a-f]{40}|[0-9a-f]{64})$/s.exec(target) ?? [];
  // Repositories can also share one store of blobs, which has a folder for each first byte.
  return cache !== undefined && (store === `${cache}/${repository}/blobs` || store?.slice(0, -2) === `${cache}/blobs/`);
}

/** The text of a small file of the folder, or an empty one if it has none that can be read. */
export async function textIn({ files }: Home, name: string): Promise<string> {
  const path = await files.find((file) => file.name === name)?.locate();
  return new TextDecoder().decode(typeof path === "string" ? readWhole(path, MAX_CONFIG_BYTES) : undefined);
}
