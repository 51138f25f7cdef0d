import { readFileSync } from "node:fs";
import { systemError } from "../io/files/system_error.ts";
import { type ErrorCode, Fault } from "../format/errors.ts";
import { escapeText } from "../format/text.ts";

/** Reads a file of JSON in UTF-8, with a byte-order mark or without. Throws a `Fault` with `code` if it is not that. */
export function readJson(path: string, code: ErrorCode): unknown {
  let bytes: Uint8Array;
  try {
    bytes = readFileSync(path);
  } catch (error) {
    throw systemError("read", path, error);
  }
  try {
    return JSON.parse(new TextDecoder("utf-8", { fatal: true }).decode(bytes));
  } catch (error) {
    throw new Fault(
      code,
      `it is not JSON in UTF-8 (${escapeText((error as Error).message)}). Correct it, or save it as UTF-8.`,
    );
  }
}
