import { lstatSync } from "node:fs";
import { runSync } from "../engine/steps.ts";
import { explain, UsageError } from "../format/errors.ts";
import { readHeader } from "../format/header_reader.ts";
import { checkOptions } from "../format/options.ts";
import { isIndexPath } from "../format/shard_index.ts";
import { quote } from "../format/text.ts";
import { isFolder } from "../io/files/folder.ts";
import type { OpenFile } from "../io/files/open_file.ts";
import { anchored, toPath } from "../io/files/paths.ts";
import { diskPlace, listFile } from "../io/files/place.ts";
import { codeOf, exists } from "../io/files/system_error.ts";
import { resolveCached } from "../io/hub/cache.ts";
import type { Reader } from "../listing/listing.ts";
import { type Catalog, catalogOf } from "../model/catalog.ts";
import { Model } from "../model/model.ts";
import type { Settings } from "../quantized/settings.ts";
import { settingsBeside } from "./config_file.ts";
import { chooseModel } from "./folder.ts";
import { type OpenFiles, openFiles, replacedMeanwhile } from "./shards.ts";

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
export function open(path: string | URL, options?: OpenOptions): Model {
  if (options !== undefined) checkOptions("open()", options, { mmap: true, variant: true });
  const given = toPath(path);
  return new Model(openCatalog(given.includes("://") ? localPathOf(given) : given, options, readHeader));
}

function localPathOf(address: string): string {
  if (!/^https?:\/\//i.test(address)) return resolveCached(address);
  throw new UsageError("open() takes a path. For a model on the web, use await openRemote(url).");
}

/** The inside of `open`, with any reader of safetensors. */
export function openCatalog(path: string, options: OpenOptions | undefined, reader: Reader): Catalog {
  for (let tries = 1;; tries++) {
    try {
      try {
        return openAt(path, options, reader);
      } catch (error) {
        if (!isFolder(path)) throw error;
      }
      return openFolder(path, options, reader);
    } catch (error) {
      // A writer was replacing the model. Each of its steps leaves a whole one, so there is nothing to wait for.
      if (codeOf(error) !== "file-changed" || tries === MAX_TRIES) throw error;
    }
  }
}

function openAt(path: string, options: OpenOptions | undefined, reader: Reader): Catalog {
  return isIndexPath(path)
    ? runSync(openFiles(diskPlace(options), path, { reader, finish: (opened) => catalogAt(path, opened) }))
    : catalogAt(path, { listings: [listFile(path, reader, options?.mmap)] });
}

function openFolder(path: string, options: OpenOptions | undefined, reader: Reader): Catalog {
  const chosen = runSync(chooseModel(diskPlace(options), path, options?.variant));
  try {
    return { ...openAt(chosen, options, reader), folder: anchored(path) };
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
  const origin = { path: anchored(path), stamps: new Set<string>() };
  for (let i = 0; i < listings.length; i++) origin.stamps.add((listings[i].source as OpenFile).stamp);
  const readSettings = (): Settings | undefined => settingsBeside(origin.path);
  return catalogOf({ label: quote(path), path, origin, weightMap, readSettings }, listings);
}
