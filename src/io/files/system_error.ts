import { existsSync } from "node:fs";
import { TensorfileError } from "../../format/errors.ts";
import { escapeText, quote } from "../../format/text.ts";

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

/** Turns a failure of the operating system into the public error, with the original as its cause. */
export function systemError(verb: string, path: string, error: unknown): unknown {
  if (error instanceof TensorfileError || !(error instanceof Error)) return error;
  const code = codeOf(error) ?? "";
  // Deno passes some failures on without a code.
  if (!/^E[A-Z]+$/.test(code) && !error.message.includes("(os error") && error.name !== "NotCapable") return error;
  const message = `Cannot ${verb} ${quote(path)}: ${ADVICE[code] ?? escapeText(error.message)}`;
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
