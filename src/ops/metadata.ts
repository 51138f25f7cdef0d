import { explain, Fault, TensorfileError } from "../format/errors.ts";
import { type Metadata, toMetadata } from "../format/header_scanner.ts";
import { checkOptions } from "../format/options.ts";
import { quote } from "../format/text.ts";
import { type Named, pairsOf } from "../write/nested.ts";
import { readJson } from "./json_file.ts";
import { patternOf } from "./patterns.ts";

/** Changes to metadata, which apply in this order. */
export interface MetadataEdit {
  /** Removes every key but `format`. */
  readonly clear?: boolean;
  /** Keys to remove. */
  readonly delete?: Iterable<string>;
  /** Keys to add or replace. */
  readonly set?: Named<string>;
}

/** Applies `edit`. Loaders refuse metadata that lacks `format`, so a model's first key brings `format: pt` with it. */
export function editMetadata(metadata: Metadata, edit: MetadataEdit): Metadata {
  checkOptions("editMetadata()", edit, { clear: true, delete: true, set: true });
  const pairs = new Map(Object.entries(metadata).filter(([key]) => !edit.clear || key === "format"));
  for (const key of edit.delete ?? []) pairs.delete(key);
  for (const [key, value] of pairsOf(edit.set ?? {})) pairs.set(key, value);
  if (pairs.size > 0 && !pairs.has("format") && Object.keys(metadata).length === 0) pairs.set("format", "pt");
  return toMetadata(pairs);
}

/** Those of `keys` that `patterns` name. Each must name one. No wildcard matches `format`, which loaders need. */
export function keysMatching(patterns: readonly string[], keys: readonly string[]): string[] {
  return patterns.flatMap((text) => {
    const pattern = patternOf(text);
    const found = keys.includes(text) ? [text] : keys.filter((key) => pattern.test(key));
    if (found.length > 0) return found.filter((key) => key !== "format" || key === text);
    throw new TensorfileError("metadata-not-found", `Cannot delete ${quote(text)}: there is no such key.`);
  });
}

/** Reads a file that holds a JSON object of strings, in UTF-8. */
export function readMetadata(path: string): Metadata {
  try {
    const value = readJson(path, "invalid-metadata");
    if (typeof value !== "object" || value === null || Array.isArray(value)) {
      throw new Fault("invalid-metadata", "it is not a JSON object.");
    }
    const pairs = Object.entries(value);
    const loose = pairs.find(([, text]) => typeof text !== "string");
    if (loose) {
      throw new Fault("invalid-metadata", `the value of ${quote(loose[0])} is not a string. Put it in quotes.`);
    }
    return toMetadata(pairs);
  } catch (error) {
    throw explain("read metadata from", error, path);
  }
}
