import { isAbsolute, normalize, resolve, sep } from "node:path";
import process from "node:process";
import { UsageError } from "../../format/errors.ts";

/** Whether paths and files follow the rules of Windows. */
export const IS_WINDOWS: boolean = sep === "\\";

/** A caller's path as a string. */
export function toPath(path: string | URL): string {
  if (path instanceof URL) return process.getBuiltinModule("node:url").fileURLToPath(path);
  if (typeof path !== "string" || path === "") {
    throw new UsageError("A path must be a file URL or a string that is not empty.");
  }
  // On Windows, Deno takes `/dir` from the drive that it was started on, and only `\dir` from the current one.
  return IS_WINDOWS ? path.replace(/^\/(?![/\\])/, "\\") : path;
}

/** `path` in a form that a later `chdir` cannot change. `resolve` would be wrong for `..` after a symbolic link. */
export function anchored(path: string): string {
  // Windows reads `..` by its spelling, and takes the rest of `\dir` and `C:dir` from the current drive and folder.
  if (IS_WINDOWS) return resolve(path);
  return isAbsolute(path) ? path : process.cwd() + sep + path;
}

/** The path of `name` in `folder`. `join` would be wrong for `..` after a symbolic link. */
export function within(folder: string, name: string): string {
  // With two separators to choose from, one spelling lets paths be compared.
  if (IS_WINDOWS) return normalize(/[:/\\]$/.test(folder) ? folder + name : folder + sep + name);
  return folder.endsWith(sep) ? folder + name : folder + sep + name;
}
