// Where downloaded files go: the Hub's cache, in huggingface_hub's layout, or a plain folder.

import { mkdirSync, renameSync, rmSync, statSync, symlinkSync } from "node:fs";
import { basename, dirname, join, posix, relative } from "node:path";
import { Fault } from "../../format/errors.ts";
import { staysInside } from "../../format/shard_index.ts";
import { removeEmpty } from "../../io/files/folder.ts";
import type { HubAddress } from "../../io/hub/address.ts";
import { cachedCommit, repositoryFolder } from "../../io/hub/cache.ts";
import type { HubFile } from "../../io/hub/describe.ts";
import { moveFile, removeFile } from "../../write/files/renames.ts";
import { outputExists, Staging } from "../../write/files/staging.ts";
import { inOrderOfAppearance, StagingTree } from "../../write/files/staging_tree.ts";
import { isCopyOfHubFile } from "./file_hash.ts";
import { Incoming, type IncomingOptions } from "./incoming.ts";

/** Takes the files of one commit. Nothing shows under their names before `publish`. */
export interface Store {
  /** Where they will be. */
  readonly root: string;
  /** The size of a file that is known to be there, without asking the Hub. */
  sizeOf(path: string): number | undefined;
  /** Throws if the file may not be added. Returns whether its bytes are there already. */
  has(path: string, file: HubFile, signal: AbortSignal): Promise<boolean>;
  /** Fetches its bytes. */
  add(path: string, file: HubFile, options: IncomingOptions): Promise<void>;
  publish(): Promise<void>;
  /** Keeps what has not been published for a later run. */
  pause(): void;
}

/** Where huggingface_hub keeps its own unfinished files in a folder. Signatures and audits pass over it. */
const WORK_FOLDER = [".cache", "huggingface", "download"];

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
  const links = new Map<string, string>();
  const adding = new Map<string, Promise<void>>();
  const hasBlob = ({ hash, byteLength }: HubFile): boolean =>
    statSync(join(blobs, hash), { throwIfNoEntry: false })?.size === byteLength;
  async function addBlob(file: HubFile, options: IncomingOptions): Promise<void> {
    const incoming = new Incoming(blobs, file);
    const blob = join(blobs, file.hash);
    try {
      mkdirSync(blobs, { recursive: true });
      await incoming.fetch(options);
      await moveFile(incoming.path, blob).catch((error) => {
        // Another download has come first, and on Windows its file cannot be replaced while it is read.
        if (!hasBlob(file)) throw error;
        rmSync(incoming.path);
      });
    } finally {
      incoming.pause();
    }
  }
  return {
    root,
    sizeOf: (path) => statSync(join(root, path), { throwIfNoEntry: false })?.size,
    has(path, file) {
      links.set(path, join(blobs, file.hash));
      return Promise.resolve(hasBlob(file));
    },
    add(_, file, options) {
      if (adding.has(file.hash)) options.onPiece(file.byteLength, false);
      else adding.set(file.hash, addBlob(file, options));
      return adding.get(file.hash)!;
    },
    async publish() {
      if (links.size > 0) new Staging(blobs).sync();
      for (const path of inOrderOfAppearance([...links.keys()])) await link(join(root, path), links.get(path)!);
      if (revision === commit || !staysInside(revision) || cachedCommit(address) === commit) return;
      const ref = join(folder, "refs", revision);
      const staging = new Staging(dirname(ref));
      mkdirSync(staging.folder, { recursive: true });
      await staging.publish(await staging.stage(new TextEncoder().encode(commit), basename(ref)), basename(ref));
    },
    pause() {},
  };
}

async function link(path: string, blob: string): Promise<void> {
  const staging = new Staging(dirname(path));
  const fresh = staging.freshPath();
  mkdirSync(staging.folder, { recursive: true });
  try {
    symlinkSync(relative(staging.folder, blob), fresh, "file");
    renameSync(fresh, path);
  } catch {
    // Windows allows symbolic links only in developer mode.
    await removeFile(fresh);
    await staging.link(blob, basename(path)).finally(() => staging.discard());
  }
}

/** A folder that gets the files below `prefix` of a repository. */
export function folderStore(folder: string, { prefix, overwrite }: { prefix: string; overwrite: boolean }): Store {
  const work = join(folder, ...WORK_FOLDER);
  const arrived = new Map<string, Incoming>();
  const tree = new StagingTree(folder);
  const nameOf = (path: string): string => path.slice(prefix.length);
  const tidy = (): void => removeEmpty(WORK_FOLDER.map((_, i) => join(folder, ...WORK_FOLDER.slice(0, i + 1))));
  return {
    root: folder,
    sizeOf: () => undefined,
    async has(path, file, signal) {
      const name = nameOf(path);
      const staging = tree.stagingOf(posix.dirname(name));
      const last = posix.basename(name);
      if (!staging.existing(last)) return false;
      const isSame = await isCopyOfHubFile(staging.pathOf(last), file, signal);
      if (!isSame && !overwrite) throw outputExists(staging.labelOf(last));
      return isSame;
    },
    add(path, file, options) {
      tree.stagingOf(WORK_FOLDER.join("/"));
      return arrived.set(nameOf(path), new Incoming(work, file)).get(nameOf(path))!.fetch(options);
    },
    async publish() {
      for (const name of inOrderOfAppearance([...arrived.keys()])) {
        await tree.stagingOf(posix.dirname(name)).move(arrived.get(name)!.path, posix.basename(name));
      }
      for (const name of new Set(arrived.keys().map(posix.dirname))) tree.stagingOf(name).sync();
      tidy();
    },
    pause() {
      for (const incoming of arrived.values()) incoming.pause();
      tree.removeMadeFolders();
    },
  };
}
