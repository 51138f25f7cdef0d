// The other files of the folder that a model was opened by, wherever that is.

import { realpathSync, statSync } from "node:fs";
import { sep } from "node:path";
import { type TreeEntry, walkTree } from "../io/files/folder.ts";
import { readWhole } from "../io/files/open_file.ts";
import { exists } from "../io/files/system_error.ts";
import { MAX_CONFIG_BYTES } from "../model/weights/settings.ts";
import type { FolderFile, LeftBehind } from "./companions.ts";

/** One of them. */
export interface HomeFile extends FolderFile {
  /** A path on a disk from which it can be read, or else why it must stay behind. */
  locate(): Promise<string | LeftBehind>;
}

/** Such a folder. Disposing of it deletes whatever was downloaded. */
export interface Home extends Disposable {
  /** Its path, if it is on a disk. */
  readonly root?: string;
  readonly files: readonly HomeFile[];
}

/** A snapshot in the Hub's cache, all of whose files are links. */
const SNAPSHOT = /^(.*)\/((?:model|dataset|space)s--[^/]+)\/snapshots\/[^/]+(?:\/|$)/s;

/** Lists a folder on a disk. */
export function homeOnDisk(folder: string): Home {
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
  const [, cache, repository] = SNAPSHOT.exec(base) ?? [],
    [, store] = /^(.*)\/(?:[0-9a-f]{40}|[0-9a-f]{64})$/s.exec(target) ?? [];
  // Repositories can also share one store of blobs, which has a folder for each first byte.
  return cache !== undefined && (store === `${cache}/${repository}/blobs` || store?.slice(0, -2) === `${cache}/blobs/`);
}

/** The text of a small file of the folder, or an empty one if it has none that can be read. */
export async function textIn({ files }: Home, name: string): Promise<string> {
  const path = await files.find((file) => file.name === name)?.locate();
  return new TextDecoder().decode(typeof path === "string" ? readWhole(path, MAX_CONFIG_BYTES) : undefined);
}
