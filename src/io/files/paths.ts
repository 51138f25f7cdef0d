import { isAbsolute, normalize, resolve, sep } from "node:path";
import process from "node:process";
import { UsageError } from "../../format/errors.ts";
import { mustBe } from "../../format/options.ts";

/** Whether paths and files follow the rules of Windows. */
export const IS_WINDOWS: boolean = sep === "\\";

/** A caller's path as a string. */
export function toPath(path: string | URL): string {
  // On Windows, Deno takes `/dir` from the drive that it was started on, and only `\dir` from the current one.
  if (typeof path === "string" && path !== "") return IS_WINDOWS ? path.replace(/^\/(?![/\\])/, "\\") : path;
  if (path === "") throw new UsageError("A path must not be empty.");
  if (!(path instanceof URL)) throw mustBe("A path", "a string or a file URL", path, adviceFor(path));
  if (path.protocol === "file:") return process.getBuiltinModule("node:url").fileURLToPath(path);
  throw new UsageError("A path must be a string or a file URL. For a model on the web, use await openRemote(url).");
}

function adviceFor(value: unknown): string {
  if (ArrayBuffer.isView(value) || value instanceof ArrayBuffer) return "For bytes, use deserialize(bytes).";
  return value instanceof Blob ? "Use await openBlob(blob)." : "";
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
