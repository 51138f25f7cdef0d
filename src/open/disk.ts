// Opening a model on a disk.

import { lstatSync } from "node:fs";
import { dirname } from "node:path";
import { isAllowed } from "../../ffi/runtime.ts";
import { runSync } from "../engine/steps.ts";
import { explain, type TensorfileError } from "../format/errors.ts";
import { isFolder } from "../io/files/folder.ts";
import { stampAt } from "../io/files/open_file.ts";
import { diskPlace } from "../io/files/place.ts";
import { finishCommit } from "../io/files/recovery.ts";
import { codeOf, exists } from "../io/files/system_error.ts";
import { resolveCached } from "../io/hub/cache.ts";
import type { Place } from "../io/place.ts";
import { locate } from "./locate.ts";
import { openLocated } from "./open_located.ts";
import type { OpenRequest } from "./read_files.ts";
import { replacedMeanwhile } from "./shards.ts";
import type { OpenedModel } from "./summary.ts";

/** Only a writer that replaces the model without a pause, faster than it can be opened, uses these up. */
const MAX_TRIES = 100;
/** How opening fails in a folder that a writer has closed. */
const INCOMPLETE = ["file-not-found", "invalid-index", "missing-shard", "ambiguous-folder"];

/** Opens a file, an index or a folder. `hf://owner/repo` stands for that model in the Hub's cache. */
export function openOnDisk(given: string, request: OpenRequest & { readonly mmap?: boolean }): OpenedModel {
  const path = resolveCached(given);
  let folderStamp: string | undefined;
  for (let tries = 1;; tries++) {
    try {
      return openOnce(diskPlace(request), path, request);
    } catch (error) {
      if (tries === MAX_TRIES) throw error;
      if (codeOf(error) === "file-changed") continue;
      if (!INCOMPLETE.includes(codeOf(error)!)) throw error;
      // A commit sets the weights aside while it changes their companions. Only a folder that stays the same lacks them.
      const folder = isFolder(path) ? path : dirname(path);
      const before = folderStamp;
      finishCommit(folder);
      folderStamp = isAllowed({ name: "read", path: folder }) && isFolder(folder) ? stampAt(folder) : undefined;
      if (folderStamp === before) throw error;
    }
  }
}

function openOnce(place: Place, path: string, request: OpenRequest): OpenedModel {
  const located = runSync(locate(place, path, request));
  try {
    return runSync(openLocated(place, located, request));
  } catch (error) {
    const hasVanished = located.folder !== undefined && codeOf(error) === "file-not-found" &&
      !isDanglingLink((error as TensorfileError).path ?? located.path);
    throw hasVanished ? explain("open", replacedMeanwhile(), path) : error;
  }
}

function isDanglingLink(path: string): boolean {
  return lstatSync(path, { throwIfNoEntry: false })?.isSymbolicLink() === true && !exists(path);
}
