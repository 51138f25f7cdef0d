import {
  closeSync,
  type Dirent,
  fsyncSync,
  mkdirSync,
  openSync,
  readdirSync,
  rmdirSync,
  rmSync,
  statSync,
} from "node:fs";
import { dirname, resolve, toNamespacedPath } from "node:path";
import { compareUtf8 } from "../../format/text.ts";
import { anchored, IS_WINDOWS, within } from "./paths.ts";
import { systemError } from "./system_error.ts";

/** Whether `path` leads to a folder. */
export function isFolder(path: string): boolean {
  try {
    return statSync(path).isDirectory();
  } catch {
    return false;
  }
}

/**
 * Makes a folder and those above it, and gives the new ones, the outermost first. Windows refuses to make one that is a
 * drive's root, and names the first new one in a spelling of its own.
 */
export function makeFolder(path: string): string[] {
  if (isFolder(path)) return [];
  const first = mkdirSync(anchored(path), { recursive: true });
  const made: string[] = [];
  const isMade = (at: string): boolean => toNamespacedPath(at).startsWith(toNamespacedPath(resolve(first!)));
  for (let at = resolve(path); first !== undefined && isMade(at); at = dirname(at)) made.unshift(at);
  return made;
}

/** Deletes those of `folders` that are empty, from the last to the first. */
export function removeEmpty(folders: readonly string[]): void {
  for (const folder of folders.toReversed()) {
    try {
      rmdirSync(folder);
    } catch {
      // Something is in it.
    }
  }
}

/** Makes the renames in a folder survive a power cut. */
export function syncFolder(folder: string): void {
  try {
    // Windows syncs only what is open for writing.
    const fd = openSync(folder, IS_WINDOWS ? "r+" : "r");
    try {
      fsyncSync(fd);
    } finally {
      closeSync(fd);
    }
  } catch {
    // Some file systems cannot sync a folder, and the renames have happened all the same.
  }
}

/** Where the detached signature of a folder or a file is, unless one is told otherwise. */
export function bundlePathOf(path: string): string {
  return within(isFolder(path) ? path : dirname(path), "model.sig");
}

/** The names in a folder, in order, without the hidden ones. */
export function visibleNames(folder: string): string[] {
  return allNames(folder).filter((name) => !name.startsWith("."));
}

/** The same with the hidden ones. */
export function allNames(folder: string): string[] {
  return listed(folder, (path) => readdirSync(path)).sort();
}

/** A file, a folder or a link below a folder. */
export interface TreeEntry {
  /** Its path from that folder, with `/` between the steps. */
  readonly name: string;
  readonly path: string;
  readonly entry: Dirent;
}

/**
 * Walks a tree in the order of its names. After a folder has been yielded, `enters` decides whether to list it. A link
 * to a folder is never followed, since it could lead in a circle.
 */
export function* walkTree(folder: string, enters: (found: TreeEntry) => boolean, prefix = ""): Generator<TreeEntry> {
  const entries = listed(folder, (path) => readdirSync(path, { withFileTypes: true }));
  for (const entry of entries.sort((a, b) => compareUtf8(a.name, b.name))) {
    const found = { name: prefix + entry.name, path: within(folder, entry.name), entry };
    yield found;
    if (entry.isDirectory() && enters(found)) yield* walkTree(found.path, enters, `${found.name}/`);
  }
}

/** Deletes a folder and all below it. On Windows, Bun's own call for that passes over folders that start with a dot. */
export function removeTree(folder: string): void {
  const inner = [...walkTree(folder, () => true)].filter(({ entry }) => entry.isDirectory()).map(({ path }) => path);
  for (const path of [folder, ...inner].reverse()) rmSync(path, { recursive: true });
}

function listed<T>(folder: string, list: (path: string) => T): T {
  try {
    return list(anchored(folder));
  } catch (error) {
    throw systemError("list", folder, error);
  }
}
