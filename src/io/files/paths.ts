import { isAbsolute, sep } from "node:path";
import process from "node:process";
import { UsageError } from "../../format/errors.ts";

/** A caller's path as a string. */
export function toPath(path: string | URL): string {
  if (path instanceof URL) return process.getBuiltinModule("node:url").fileURLToPath(path);
  if (typeof path !== "string" || path === "") {
    throw new UsageError("A path must be a file URL or a string that is not empty.");
  }
  return path;
}

/** `path` in a form that a later `chdir` cannot change. `resolve` would be wrong for `..` after a symbolic link. */
export function anchored(path: string): string {
  return isAbsolute(path) ? path : process.cwd() + sep + path;
}

/** The path of `name` in `folder`. `join` would be wrong for `..` after a symbolic link. */
export function within(folder: string, name: string): string {
  return folder.endsWith(sep) ? folder + name : folder + sep + name;
}
