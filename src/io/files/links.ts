// Which links in a model's folder are followed.

import { realpathSync } from "node:fs";
import { dirname, sep } from "node:path";
import { exists } from "./system_error.ts";

/** A snapshot in the Hub's cache, all of whose files are links. */
const SNAPSHOT = /^(.*)\/((?:model|dataset|space)s--[^/]+)\/snapshots\/[^/]+(?:\/|$)/s;

/**
 * Whether `file` belongs to `folder`, both as real paths. A delivery must not be able to make us publish a private file,
 * such as a key or the credentials in `.git/config`.
 */
export function mayFollow(file: string, folder: string): boolean {
  const [target, base] = [file, folder].map((path) => path.replaceAll(sep, "/").replace(/\/$/, ""));
  if (target.startsWith(`${base}/`)) return !target.slice(base.length).includes("/.");
  const [, cache, repository] = SNAPSHOT.exec(base) ?? [];
  const [, store] = /^(.*)\/(?:[0-9a-f]{40}|[0-9a-f]{64})$/s.exec(target) ?? [];
  // Repositories can also share one store of blobs, which has a folder for each first byte.
  return cache !== undefined && (store === `${cache}/${repository}/blobs` || store?.slice(0, -2) === `${cache}/blobs/`);
}

/** Whether `path`, which the file `owner` names, is a link out of its folder. Both may be links into one other folder. */
export function leadsOut(path: string, owner: string): boolean {
  if (!exists(path)) return false;
  const real = realpathSync(path);
  const folders = [realpathSync(dirname(owner)), dirname(realpathSync(owner))];
  return !folders.some((folder) => mayFollow(real, folder));
}
