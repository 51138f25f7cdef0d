// Listing the other files of the folder that a model was opened by.

import { realpathSync, statSync } from "node:fs";
import { resolve } from "node:path";
import { type TreeEntry, walkTree } from "../../io/files/folder.ts";
import { mayFollow } from "../../io/files/links.ts";
import { readWhole } from "../../io/files/open_file.ts";
import { exists } from "../../io/files/system_error.ts";
import type { Catalog } from "../../model/catalog.ts";
import type { ModelFiles } from "../../model/files.ts";
import type { Home, HomeFile, LeftBehind } from "../../model/home.ts";
import { CONFIG_NAME, MAX_CONFIG_BYTES } from "../../quantized/settings.ts";
import { isOnWeb, NESTED_HOMES } from "./beside.ts";

/** The files that belong with a model, if it was opened by a folder that can be listed. */
export async function homeOf({ home: folder, files }: Catalog, signal?: AbortSignal): Promise<Home | undefined> {
  const listed = folder && await listHome(folder.address, files, signal);
  if (!folder || !listed) return undefined;
  // The stack outlives this call, because amendments add temporary files to it whenever a file is located.
  const stack = new DisposableStack();
  let home = innerHomeOf(stack.use(listed));
  try {
    for (const amend of folder.amendments) home = await amend(home, { stack, signal });
    return { ...home, [Symbol.dispose]: () => stack.dispose() };
  } catch (error) {
    stack.dispose();
    throw error;
  }
}

/** Lists a folder by its path or its URL. Gives `undefined` for a web server other than the Hub. */
export async function listHome(folder: string, files: ModelFiles, signal?: AbortSignal): Promise<Home | undefined> {
  if (!isOnWeb(folder)) return homeOnDisk(resolve(folder));
  return await (await import("./remote_home.ts")).homeOnWeb(folder, files, signal);
}

/** If the configuration is only in one of `NESTED_HOMES`, that subfolder takes the place of the whole. */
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
    locate: () => Promise.resolve(locateOnDisk(name, path, folder)),
  }));
  return { root: folder, files, [Symbol.dispose]() {} };
}

/** The real path of a file in `folder`, or the reason why it must not be copied. */
function locateOnDisk(name: string, path: string, folder: string): string | LeftBehind {
  if (!exists(path)) return { name, reason: "a link that leads nowhere" };
  const real = realpathSync(path);
  if (!mayFollow(real, realpathSync(folder))) {
    return { name, reason: "a link that leads out of the folder, or to a hidden file" };
  }
  return statSync(real).isFile() ? real : { name, reason: "not a regular file" };
}

/** The text of a small file in the folder. Empty if the file is absent or cannot be read. */
export async function textIn({ files }: Home, name: string): Promise<string> {
  const path = await files.find((file) => file.name === name)?.locate();
  return new TextDecoder().decode(typeof path === "string" ? readWhole(path, MAX_CONFIG_BYTES) : undefined);
}
