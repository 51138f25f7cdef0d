import { lstatSync } from "node:fs";
import { explain } from "../../format/errors.ts";
import { readHeader } from "../../format/header_reader.ts";
import { checkOptions } from "../../format/options.ts";
import { quote } from "../../format/text.ts";
import { chooseModel } from "../../model/folder.ts";
import { type Catalog, catalogOf } from "../../model/listing.ts";
import { Model } from "../../model/model.ts";
import { type Place, runSync } from "../../model/place.ts";
import { type Opened, openFiles, type Opening, replacedMeanwhile } from "../../model/shards.ts";
import { settingsBeside } from "./config_file.ts";
import { isFolder } from "./folder.ts";
import type { OpenFile } from "./open_file.ts";
import { anchored, toPath } from "./paths.ts";
import { diskPlace } from "./place.ts";
import { codeOf, exists } from "./system_error.ts";

/** Only a writer that replaces the model without a pause, faster than it can be opened, uses these up. */
const MAX_TRIES = 100;

/** Options of {@linkcode open}. */
export interface OpenOptions {
  /** With `false`, `get` reads each tensor instead of mapping the file: for NFS, FUSE, or files that may shrink. */
  readonly mmap?: boolean;
}

/**
 * Opens a safetensors file, a shard index, or a folder that holds one model. Only headers are read.
 *
 * ```ts
 * using model = open("gpt2");
 * const embeddings = model.get("wte.weight", "F32").data;
 * ```
 */
export function open(path: string | URL, options: OpenOptions = {}): Model {
  checkOptions("open()", options, { mmap: true });
  return new Model(openCatalog(toPath(path), options, { reader: readHeader }));
}

/** The inside of `open`, with any reader of safetensors. */
export function openCatalog(path: string, options: OpenOptions, opening: Opening<unknown>): Catalog {
  const place = diskPlace(options);
  const openAt = (path: string): Catalog =>
    runSync(openFiles(place, path, { ...opening, finish: (opened) => catalogAt(path, opened) }));
  for (let tries = 1;; tries++) {
    try {
      return openOnce(place, path, openAt);
    } catch (error) {
      // A writer was replacing the model. Each of its steps leaves a whole one, so there is nothing to wait for.
      if (codeOf(error) !== "file-changed" || tries === MAX_TRIES) throw error;
    }
  }
}

function openOnce(place: Place, path: string, openAt: (path: string) => Catalog): Catalog {
  try {
    return openAt(path);
  } catch (error) {
    if (!isFolder(path)) throw error;
  }
  const chosen = runSync(chooseModel(place, path));
  try {
    return openAt(chosen);
  } catch (error) {
    throw codeOf(error) === "file-not-found" && !isDanglingLink(chosen)
      ? explain("open", replacedMeanwhile(), path)
      : error;
  }
}

function isDanglingLink(path: string): boolean {
  return lstatSync(path, { throwIfNoEntry: false })?.isSymbolicLink() === true && !exists(path);
}

function catalogAt(path: string, { listings, weightMap }: Opened<unknown>): Catalog {
  const origin = { path: anchored(path), stamps: new Set(listings.map(({ source }) => (source as OpenFile).stamp)) };
  return catalogOf({ label: quote(path), path, origin, weightMap, readSettings: settingsBeside(path) }, listings);
}
