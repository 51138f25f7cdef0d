// Where downloaded files go: the Hub's cache, in huggingface_hub's layout, or a plain folder.

import { linkSync, mkdirSync, renameSync, statSync, symlinkSync } from "node:fs";
import { basename, dirname, join, posix, relative } from "node:path";
import { Fault } from "../../format/errors.ts";
import { staysInside } from "../../format/shard_index.ts";
import { within } from "../files/paths.ts";
import { outputExists, Staging } from "../files/staging.ts";
import { inOrderOfAppearance, removeEmpty, StagingTree } from "../files/staging_tree.ts";
import type { HubAddress } from "./address.ts";
import { cachedCommit, repositoryFolder } from "./cache.ts";
import type { HubFile } from "./describe.ts";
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
  const folder = repositoryFolder(address), revision = address.revision ?? "main";
  if (folder === undefined) {
    throw new Fault(
      "io-error",
      "the Hub's cache is not known, or may not be read. Set HF_HUB_CACHE, or give a folder.",
    );
  }
  const root = join(folder, "snapshots", commit), blobs = join(folder, "blobs");
  const links = new Map<string, string>(), adding = new Map<string, Promise<void>>();
  async function addBlob(file: HubFile, options: IncomingOptions): Promise<void> {
    const incoming = new Incoming(blobs, file);
    try {
      mkdirSync(blobs, { recursive: true });
      await incoming.fetch(options);
      renameSync(incoming.path, join(blobs, file.hash));
    } finally {
      incoming.pause();
    }
  }
  return {
    root,
    sizeOf: (path) => statSync(join(root, path), { throwIfNoEntry: false })?.size,
    has(path, { hash, byteLength }) {
      links.set(path, join(blobs, hash));
      return Promise.resolve(statSync(join(blobs, hash), { throwIfNoEntry: false })?.size === byteLength);
    },
    add(_, file, options) {
      if (adding.has(file.hash)) options.onPiece(file.byteLength, false);
      else adding.set(file.hash, addBlob(file, options));
      return adding.get(file.hash)!;
    },
    async publish() {
      if (links.size > 0) new Staging(blobs).sync();
      for (const path of inOrderOfAppearance([...links.keys()])) link(join(root, path), links.get(path)!);
      if (revision === commit || !staysInside(revision) || cachedCommit(address) === commit) return;
      const ref = join(folder, "refs", revision), staging = new Staging(dirname(ref));
      mkdirSync(staging.folder, { recursive: true });
      staging.publish(await staging.stage(new TextEncoder().encode(commit), basename(ref)), basename(ref));
    },
    pause() {},
  };
}

function link(path: string, blob: string): void {
  const staging = new Staging(dirname(path)), fresh = staging.freshPath();
  mkdirSync(staging.folder, { recursive: true });
  try {
    symlinkSync(relative(staging.folder, blob), fresh, "file");
  } catch {
    // Windows allows symbolic links only in developer mode.
    linkSync(blob, fresh);
  }
  renameSync(fresh, path);
}

/** A folder that gets the files below `prefix` of a repository. */
export function folderStore(folder: string, { prefix, overwrite }: { prefix: string; overwrite: boolean }): Store {
  const work = join(folder, ...WORK_FOLDER), arrived = new Map<string, Incoming>(), tree = new StagingTree(folder);
  const nameOf = (path: string): string => path.slice(prefix.length);
  const tidy = (): void => removeEmpty(WORK_FOLDER.map((_, i) => join(folder, ...WORK_FOLDER.slice(0, i + 1))));
  return {
    root: folder,
    sizeOf: () => undefined,
    async has(path, file, signal) {
      const name = nameOf(path), staging = tree.stagingOf(posix.dirname(name)), last = posix.basename(name);
      if (!staging.existing(last)) return false;
      const isSame = await isCopyOfHubFile(staging.pathOf(last), file, signal);
      if (!isSame && !overwrite) throw outputExists(staging.labelOf(last));
      return isSame;
    },
    add(path, file, options) {
      tree.stagingOf(WORK_FOLDER.join("/"));
      return arrived.set(nameOf(path), new Incoming(work, file)).get(nameOf(path))!.fetch(options);
    },
    publish() {
      for (const name of inOrderOfAppearance([...arrived.keys()])) {
        renameSync(arrived.get(name)!.path, within(folder, name));
      }
      for (const name of new Set(arrived.keys().map(posix.dirname))) tree.stagingOf(name).sync();
      return Promise.resolve(tidy());
    },
    pause() {
      for (const incoming of arrived.values()) incoming.pause();
      tree.removeMadeFolders();
    },
  };
}
