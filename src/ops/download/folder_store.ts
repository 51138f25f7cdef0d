// Downloading to a plain folder, where the files replace the old model in one commit.

import { readdirSync } from "node:fs";
import { join, posix } from "node:path";
import { Fault } from "../../format/errors.ts";
import { isWeightsName } from "../../format/file_kinds.ts";
import { EXTENSION, isIndexPath } from "../../format/shard_index.ts";
import { quote } from "../../format/text.ts";
import { isFolder, removeEmpty } from "../../io/files/folder.ts";
import { shardsInUse, shardsNamedBy } from "../../io/files/index_file.ts";
import { stampAt } from "../../io/files/open_file.ts";
import { recover } from "../../io/files/recovery.ts";
import { runWaiting } from "../../io/files/retrying.ts";
import { removeIfAllowed } from "../../io/files/scratch_names.ts";
import { exists } from "../../io/files/system_error.ts";
import type { HubFile } from "../../io/hub/describe.ts";
import { Commit } from "../../write/commit/commit.ts";
import { outputExists, type Staging } from "../../write/commit/staging.ts";
import { isFileInside } from "../../write/files/shard_set.ts";
import { notesOnAdapter, removeStaleFiles } from "../../write/folder/stale_files.ts";
import { isCopyOfHubFile } from "./file_hash.ts";
import { PartialFile, removeAbandoned } from "./partial_file.ts";
import type { Store } from "./store.ts";

/** What is being downloaded. */
export interface FolderDownload {
  /** The part of the files' paths in the repository that the folder stands for. */
  readonly prefix: string;
  /** The paths of all files. */
  readonly paths: readonly string[];
  /** Whether they are a model's folder, and not a file or an index that was named. */
  readonly isWholeModel: boolean;
  readonly overwrite: boolean;
  readonly signal: AbortSignal | undefined;
  /** Describes another file of the repository, if it has that. */
  describe(path: string): Promise<HubFile | undefined>;
}

/** Where huggingface_hub keeps its own unfinished files in a folder. Signatures and audits pass over it. */
const WORK_FOLDER = [".cache", "huggingface", "download"];
/** The names under which loaders look for one model, as safetensors or as a pickle. */
const MODEL_NAME =
  /^(?:pytorch_)?(model|diffusion_pytorch_model|adapter_model)(\.[^.]+)?\.(?:safetensors|bin)(?:(\.[^.]+)?\.index(\.[^.]+)?\.json)?$/;

/** A folder that gets some files of a repository. It fails now if an old model is in their way, and may not be replaced. */
export async function folderStore(folder: string, download: FolderDownload): Promise<Store> {
  const { prefix, isWholeModel, overwrite, signal } = download;
  const nameOf = (path: string): string => path.slice(prefix.length);
  const names = download.paths.map(nameOf);
  const commit = new Commit(folder, { overwrite, signal });
  const top = commit.stagingOf(".");
  const work = join(top.folder, ...WORK_FOLDER);
  const arrived = new Map<string, PartialFile>();
  const hashes = new Set<string>();
  /** The stamp of each file that was found equal to the Hub's. */
  const equalStamps = new Map<string, string | undefined>();

  async function isEqual(name: string, file: HubFile, signal?: AbortSignal): Promise<boolean> {
    if (!commit.stagingOf(posix.dirname(name)).existing(posix.basename(name))) return false;
    if (isStillEqual(name)) return true;
    const stamp = stampAt(top.pathOf(name));
    if (!await isCopyOfHubFile(top.pathOf(name), file, signal)) return false;
    equalStamps.set(name, stamp);
    return true;
  }

  function isStillEqual(name: string): boolean {
    return equalStamps.has(name) && equalStamps.get(name) === stampAt(top.pathOf(name));
  }

  async function has(name: string, file: HubFile, signal?: AbortSignal): Promise<boolean> {
    if (await isEqual(name, file, signal)) return true;
    if (!overwrite && exists(top.pathOf(name))) throw outputExists(top.labelOf(name));
    return false;
  }

  /** The files of the old model that the new one has no file for. */
  function oldFiles(): string[] {
    const rivals = rivalsOf(top, names, isWholeModel).filter((name) => !isStillEqual(name));
    if (!overwrite && rivals.length > 0) throw outputExists(top.labelOf(rivals[0]));
    const indexes = [...rivals, ...names].filter((name) => isIndexPath(name) && !isStillEqual(name));
    return [...rivals, ...shardsOnlyOf(top, indexes)];
  }

  // An interrupted commit needs the files that it had fetched, so it is finished before any of those is taken over.
  await runWaiting(recover(top.folder), signal);
  // The repository may have its model in two formats, and the user the other one too.
  for (const name of rivalsOf(top, names, isWholeModel)) {
    const file = await download.describe(prefix + name);
    if (file) await isEqual(name, file, signal);
  }
  // What may not be replaced is refused now, before anything is fetched.
  oldFiles();
  commit.addRemovals(oldFiles);
  if (isWholeModel) removeStaleFiles(commit, names, { overwrite });

  const files = new Map<string, HubFile>();
  return {
    root: folder,
    notes: notesOnAdapter(commit, names),
    sizeOf: () => undefined,
    has(path, file, signal) {
      files.set(nameOf(path), file);
      hashes.add(file.hash);
      return has(nameOf(path), file, signal);
    },
    add(path, file, options) {
      const partial = new PartialFile(work, file);
      commit.stagingOf(posix.dirname(nameOf(path))).prepare();
      commit.stagingOf(WORK_FOLDER.join("/")).prepare();
      arrived.set(nameOf(path), partial);
      return partial.fetch(options);
    },
    async publish() {
      for (const [name, file] of files) {
        await commit.addFile(name, async () => {
          if (await has(name, file, signal)) return undefined;
          if (!arrived.has(name)) {
            throw new Fault(
              "file-changed",
              `another program has changed ${quote(top.labelOf(name))} meanwhile. Try again.`,
            );
          }
          return commit.stagingOf(WORK_FOLDER.join("/")).nameOf(arrived.get(name)!);
        });
      }
      // With nothing to change, no lock is taken, so a folder that is complete may be read-only.
      const isComplete = arrived.size === 0 && (await commit.preview()).removed.length === 0;
      const removed = isComplete ? [] : (await commit.publish()).removed;
      // Another download may have brought the same files first.
      for (const { path } of arrived.values()) removeIfAllowed(path);
      const abandoned = removeAbandoned(join(folder, ...WORK_FOLDER), isWholeModel ? undefined : hashes);
      removeEmpty(WORK_FOLDER.map((_, i) => join(top.folder, ...WORK_FOLDER.slice(0, i + 1))));
      return [...removed, ...abandoned];
    },
    async pause() {
      if (commit.isUnfinished) return;
      for (const partial of arrived.values()) partial.pause();
      await commit.discard();
    },
  };
}

/** The same for all names under which a loader takes a file or an index for one model. Another name has none. */
function modelKeyOf(name: string): string | undefined {
  const [, stem, ...variants] = MODEL_NAME.exec(posix.basename(name)) ?? [];
  return stem && posix.join(posix.dirname(name), stem + variants.join(""));
}

/** The files and indexes that are there under another name of a model among `names`, and could be loaded in its place. */
function rivalsOf(top: Staging, names: readonly string[], isWholeModel: boolean): string[] {
  // An index that was named is hidden by a single file. A file that was named is all that the user has asked for.
  const entries = names.filter((name) => modelKeyOf(name) && (isWholeModel || isIndexPath(name)));
  return entries.flatMap((entry) => {
    const folder = posix.dirname(entry);
    const listed = isFolder(top.pathOf(folder)) ? readdirSync(top.pathOf(folder)).sort() : [];
    return listed.map((name) => posix.join(folder, name)).filter((name) =>
      modelKeyOf(name) === modelKeyOf(entry) && !names.includes(name) && isFileInside(top, name) &&
      (isWholeModel || name.includes(EXTENSION) === entry.includes(EXTENSION))
    );
  });
}

/** The weights that `indexes` name, as they are on the disk now, unless the index of another model names them too. */
function shardsOnlyOf(top: Staging, indexes: readonly string[]): string[] {
  const present = indexes.filter((index) => exists(top.pathOf(index)));
  return [...Map.groupBy(present, posix.dirname)].flatMap(([folder, some]) => {
    const used = shardsInUse(top.pathOf(folder), some.map((index) => posix.basename(index)));
    return some.flatMap((index) => shardsNamedBy(top.pathOf(index))).filter((shard) => !used.has(shard))
      .map((shard) => posix.join(folder, shard)).filter((name) => isWeightsName(name) && isFileInside(top, name));
  });
}
