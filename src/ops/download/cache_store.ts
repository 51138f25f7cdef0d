// Downloading to huggingface_hub's cache. All files of a snapshot are of one revision, so none replaces or contradicts
// another.

import { mkdirSync, rmSync, statSync, symlinkSync } from "node:fs";
import { basename, dirname, join, relative } from "node:path";
import { Fault } from "../../format/errors.ts";
import { staysInside } from "../../format/shard_index.ts";
import { syncFolder } from "../../io/files/folder.ts";
import { renameFile } from "../../io/files/renames.ts";
import { runWaiting } from "../../io/files/retrying.ts";
import { removeIfAllowed } from "../../io/files/scratch_names.ts";
import { exists } from "../../io/files/system_error.ts";
import type { HubAddress } from "../../io/hub/address.ts";
import { cachedCommit, repositoryFolder } from "../../io/hub/cache.ts";
import type { HubFile } from "../../io/hub/describe.ts";
import { areHubSymlinksDisabled } from "../../io/hub/settings.ts";
import { inOrderOfAppearance } from "../../write/commit/rename_order.ts";
import { writeSmallFile } from "../../write/commit/small_file.ts";
import { Staging } from "../../write/commit/staging.ts";
import { PartialFile, type PartialFileOptions, removeAbandoned } from "./partial_file.ts";
import type { Store } from "./store.ts";

/** The cache's folder for a repository at `commit`. */
export function cacheStore(address: HubAddress, commit: string): Store {
  const folder = repositoryFolder(address);
  const revision = address.revision ?? "main";
  if (folder === undefined) {
    throw new Fault(
      "io-error",
      "the Hub's cache is not known, or may not be read. Set HF_HUB_CACHE, or give a folder.",
    );
  }
  const root = join(folder, "snapshots", commit);
  const blobs = join(folder, "blobs");
  const usesSymlinks = !areHubSymlinksDisabled();
  /** The hash of each file that the snapshot lacks. */
  const hashes = new Map<string, string>();
  const fetches = new Map<string, { partial: PartialFile; done: Promise<void> }>();
  const hasBlob = ({ hash, byteLength }: HubFile): boolean =>
    statSync(join(blobs, hash), { throwIfNoEntry: false })?.size === byteLength;

  async function fetchBlob(partial: PartialFile, file: HubFile, options: PartialFileOptions): Promise<void> {
    mkdirSync(blobs, { recursive: true });
    await partial.fetch(options);
    // Without symbolic links, the Hub's client keeps a new file only in its snapshot.
    if (!usesSymlinks) return;
    try {
      await runWaiting(renameFile(partial.path, join(blobs, file.hash)));
    } catch (error) {
      // Another download has come first, and on Windows its file cannot be replaced while it is read.
      if (!hasBlob(file)) throw error;
      rmSync(partial.path);
    }
  }

  async function link(path: string, hash: string): Promise<void> {
    const blob = join(blobs, hash);
    mkdirSync(dirname(path), { recursive: true });
    if (usesSymlinks && makeSymlink(path, blob)) return;
    const staging = new Staging(dirname(path), ".");
    const source = usesSymlinks ? blob : fetches.get(hash)?.partial.path ?? blob;
    try {
      await staging.rename((await staging.stageLink(source, basename(path))).path, basename(path));
    } finally {
      await staging.discard();
    }
  }

  return {
    root,
    sizeOf: (path) => statSync(join(root, path), { throwIfNoEntry: false })?.size,
    has(path, file) {
      hashes.set(path, file.hash);
      return Promise.resolve(hasBlob(file));
    },
    add(_, file, options) {
      if (fetches.has(file.hash)) options.onPiece(file.byteLength, false);
      else {
        const partial = new PartialFile(blobs, file);
        fetches.set(file.hash, { partial, done: fetchBlob(partial, file, options) });
      }
      return fetches.get(file.hash)!.done;
    },
    async publish() {
      if (hashes.size > 0) syncFolder(blobs);
      for (const path of inOrderOfAppearance(hashes.keys())) await link(join(root, path), hashes.get(path)!);
      for (const { partial } of fetches.values()) removeIfAllowed(partial.path);
      if (revision !== commit && staysInside(revision) && cachedCommit(address) !== commit) {
        await writeSmallFile(join(folder, "refs", revision), new TextEncoder().encode(commit));
      }
      return removeAbandoned(blobs, new Set(hashes.values()));
    },
    pause() {
      for (const { partial } of fetches.values()) partial.pause();
      return Promise.resolve();
    },
  };
}

/** Returns whether it could. Windows allows symbolic links only in developer mode. */
function makeSymlink(path: string, target: string): boolean {
  try {
    symlinkSync(relative(dirname(path), target), path, "file");
  } catch {
    // The link may be there from before its blob was deleted, or from another download.
  }
  return exists(path);
}
