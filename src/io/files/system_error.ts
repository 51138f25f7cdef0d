import { existsSync, lstatSync } from "node:fs";
import { TensorfileError } from "../../format/errors.ts";
import { escapeText, quote } from "../../format/text.ts";
import { IS_WINDOWS } from "./paths.ts";

const ADVICE: Readonly<Record<string, string | undefined>> = {
  ENOENT: "there is no such file or folder. Check the path.",
  ENOTDIR: "a part of the path is not a folder. Check the path.",
  EACCES: "permission is denied.",
  ENOSPC: "the disk is full. Free some space and try again.",
};

/** The `code` of an error from `node:fs`. */
export function codeOf(error: unknown): string | undefined {
  return (error as { code?: string } | undefined)?.code;
}

/** Whether `error` may be Windows's answer for a file that another program has open. It also means a lack of rights. */
export function isInUse(error: unknown): boolean {
  return IS_WINDOWS && ["EPERM", "EBUSY", "EACCES"].includes(codeOf(error) ?? "");
}

/** Turns a failure of the operating system into the public error, with the original as its cause. */
export function systemError(verb: string, path: string, error: unknown): unknown {
  if (error instanceof TensorfileError || !(error instanceof Error)) return error;
  const code = codeOf(error) ?? "";
  // Deno passes some failures on without a code.
  if (
    !/^(?:E[A-Z]+|ERR_ACCESS_DENIED)$/.test(code) && !error.message.includes("(os error") && error.name !== "NotCapable"
  ) return error;
  const advice = isInUse(error) ? "another program has it open, or permission is denied." : ADVICE[code];
  const message = `Cannot ${verb} ${quote(path)}: ${advice ?? escapeText(error.message)}`;
  return new TensorfileError(code === "ENOENT" ? "file-not-found" : "io-error", message, { cause: error, path });
}

/** Whether something is at `path`. Deno throws if it may not look. */
export function exists(path: string): boolean {
  try {
    return existsSync(path);
  } catch (error) {
    throw systemError("look for", path, error);
  }
}

/** Whether a file, a folder or a link has the name at `path`, even a link that leads nowhere. */
export function isPresent(path: string): boolean {
  try {
    return lstatSync(path, { throwIfNoEntry: false }) !== undefined;
  } catch (error) {
    if (codeOf(error) === "ENOTDIR") return false;
    throw systemError("look for", path, error);
  }
}
