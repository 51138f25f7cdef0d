import { lstatSync } from "node:fs";
import { explain, UsageError } from "../../format/errors.ts";
import { readHeader } from "../../format/header_reader.ts";
import { checkOptions } from "../../format/options.ts";
import { quote } from "../../format/text.ts";
import { chooseModel } from "../../model/folder.ts";
import { type Catalog, catalogOf } from "../../model/listing.ts";
import { Model } from "../../model/model.ts";
import { type Place, runSync } from "../../model/place.ts";
import { type OpenFiles, openFiles, type Opening, replacedMeanwhile } from "../../model/shards.ts";
import { resolveCached } from "../hub/cache.ts";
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
  /** In a folder, takes the weights of this variant, such as `fp16` for `model.fp16.safetensors`. */
  readonly variant?: string;
}

/**
 * Opens a safetensors file, a shard index, or a folder that holds one model. Only headers are read. `hf://owner/repo`
 * opens that model in the Hub's cache.
 *
 * ```ts
 * using model = open("gpt2");
 * const embeddings = model.get("wte.weight", "F32").data;
 * ```
 */
export function open(path: string | URL, options: OpenOptions = {}): Model {
  checkOptions("open()", options, { mmap: true, variant: true });
  if (typeof path === "string" && /^https?:\/\//i.test(path)) {
    throw new UsageError("open() takes a path. For a model on the web, use await openRemote(url).");
  }
  return new Model(openCatalog(resolveCached(toPath(path)), options, { reader: readHeader }));
}

/** The inside of `open`, with any reader of safetensors. */
export function openCatalog(path: string, options: OpenOptions, opening: Opening<unknown>): Catalog {
  const place = diskPlace(options);
  const openAt = (path: string): Catalog =>
    runSync(openFiles(place, path, { ...opening, finish: (opened) => catalogAt(path, opened) }));
  for (let tries = 1;; tries++) {
    try {
      return openOnce(place, path, { openAt, variant: options.variant });
    } catch (error) {
      // A writer was replacing the model. Each of its steps leaves a whole one, so there is nothing to wait for.
      if (codeOf(error) !== "file-changed" || tries === MAX_TRIES) throw error;
    }
  }
}

function openOnce(
  place: Place,
  path: string,
  { openAt, variant }: { openAt(path: string): Catalog; variant?: string },
): Catalog {
  try {
    return openAt(path);
  } catch (error) {
    if (!isFolder(path)) throw error;
  }
  const chosen = runSync(chooseModel(place, path, variant));
  try {
    return { ...openAt(chosen), folder: anchored(path) };
  } catch (error) {
    throw codeOf(error) === "file-not-found" && !isDanglingLink(chosen)
      ? explain("open", replacedMeanwhile(), path)
      : error;
  }
}

function isDanglingLink(path: string): boolean {
  return lstatSync(path, { throwIfNoEntry: false })?.isSymbolicLink() === true && !exists(path);
}

/** The catalog of safetensors files on a disk, by the path of the file or the index. */
export function catalogAt(path: string, { listings, weightMap }: OpenFiles<unknown>): Catalog {
  const origin = { path: anchored(path), stamps: new Set(listings.map(({ source }) => (source as OpenFile).stamp)) };
  return catalogOf({ label: quote(path), path, origin, weightMap, readSettings: settingsBeside(path) }, listings);
}
