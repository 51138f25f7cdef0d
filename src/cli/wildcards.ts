import { basename, dirname } from "node:path";
import { isFolder, visibleNames } from "../io/files/folder.ts";
import { within } from "../io/files/paths.ts";
import { patternOf } from "../ops/patterns.ts";

/**
 * The paths that `*` and `?` in a path stand for, which the shells of Windows leave to the program. No file there has
 * those signs in its name. A URL, or a pattern that matches nothing, stays as it is.
 */
export function expandWildcards(path: string): string[] {
  const found = path.includes("://") ? [] : matchesOf(path);
  return found.length > 0 ? found : [path];
}

function matchesOf(path: string): string[] {
  // `\\?\` starts a long path.
  if (!/[*?]/.test(path.replace(/^\\\\\?\\/, ""))) return [path];
  const pattern = new RegExp(patternOf(basename(path)), "isu");
  return matchesOf(dirname(path)).filter(isFolder).flatMap((folder) =>
    visibleNames(folder).filter((name) => pattern.test(name)).map((name) => within(folder, name))
  );
}
