// The one way in which the files of a folder are replaced. New files are written under hidden names, and `publish` then
// gives them all their names under the folder's lock. A single rename needs no more. Several are listed in a journal first.

import { lstatSync } from "node:fs";
import { posix, relative, resolve, sep } from "node:path";
import { explain, Fault } from "../../format/errors.ts";
import { removeEmpty } from "../../io/files/folder.ts";
import { type FolderLock, lockFolders } from "../../io/files/folder_lock.ts";
import { hasJournal, type Journal, runJournal } from "../../io/files/journal.ts";
import { stampAt } from "../../io/files/open_file.ts";
import { recover } from "../../io/files/recovery.ts";
import { runWaiting } from "../../io/files/retrying.ts";
import { parseScratchName } from "../../io/files/scratch_names.ts";
import { systemError } from "../../io/files/system_error.ts";
import type { Placed } from "../sink.ts";
import { closedOrder, type FolderChanges, type NewWeights, openOrder } from "./rename_order.ts";
import { Staging } from "./staging.ts";

/** Options of a commit. */
export interface CommitOptions {
  /** With `false`, a lone file is not put in the place of one that another writer has made meanwhile. */
  readonly overwrite?: boolean;
  readonly signal?: AbortSignal;
}

/** The weights of one model, as a commit gets them. */
export interface WeightsPlanner {
  /** Whether they are one file that takes the place of whatever has its name, which needs no lock. */
  readonly isPlainFile: boolean;
  /** Looks at the folder, and throws unless what is there may be replaced. */
  plan(): NewWeights;
}

/** Looks at what has a file's name. Gives the temporary name of the file to put there, or nothing to leave it as it is. */
export type FileStager = () => Promise<string | undefined>;

/** Gives the old files that must go, once it is known which names get new files. It may throw to refuse the commit. */
export type RemovalFinder = (changed: readonly string[]) => readonly string[];

interface PlannedFile {
  readonly stage: FileStager;
  /** The stamp of what had its name when `stage` last looked. */
  readonly stamp: string | undefined;
  readonly temporary: string | undefined;
}

/**
 * New files in and below one folder, which appear together. All names are paths from that folder, with `/` between the
 * steps.
 */
export class Commit {
  readonly #top: Staging;
  readonly #options: CommitOptions;
  readonly #stagings = new Map<string, Staging>();
  readonly #weights: WeightsPlanner[] = [];
  readonly #files = new Map<string, PlannedFile>();
  readonly #removalFinders: RemovalFinder[] = [];
  #isUnfinished = false;

  /** The folder need not exist, and nothing is made in it yet. */
  constructor(folder: string, options: CommitOptions = {}) {
    this.#top = new Staging(folder, ".");
    this.#options = options;
    this.#stagings.set(".", this.#top);
  }

  /** Whether it has failed halfway and could not go back. The next command finishes it, and needs its new files. */
  get isUnfinished(): boolean {
    return this.#isUnfinished;
  }

  /** The folder `name`, which is `.` for the top. A link below the top is refused, since it could lead anywhere. */
  stagingOf(name: string): Staging {
    const known = this.#stagings.get(name);
    if (known) return known;
    const label = this.stagingOf(posix.dirname(name)).labelOf(posix.basename(name));
    if (isLink(label)) {
      throw explain("write", new Fault("io-error", "it is a link, where the model needs a folder."), label);
    }
    return this.stagingAt(label);
  }

  /** The folder at `path`, which a caller has named. It is the top or lies below it. */
  stagingAt(path: string): Staging {
    if (path === this.#top.label) return this.#top;
    const name = relative(resolve(this.#top.folder), resolve(path)).replaceAll(sep, "/") || ".";
    if (!this.#stagings.has(name)) this.#stagings.set(name, new Staging(path, name));
    return this.#stagings.get(name)!;
  }

  addWeights(planner: WeightsPlanner): void {
    this.#weights.push(planner);
  }

  /** Calls `stage` now, and again if another writer changes the file `name` before this commit. */
  async addFile(name: string, stage: FileStager): Promise<void> {
    // Its folder is locked with the others, even if nothing is staged there.
    this.stagingOf(posix.dirname(name));
    const stamp = this.#stampOf(name);
    this.#files.set(name, { stage, stamp, temporary: await stage() });
  }

  addRemovals(find: RemovalFinder): void {
    this.#removalFinders.push(find);
  }

  /** What it would change now. */
  preview(): Promise<FolderChanges> {
    return this.#changesOf(this.#weights.map(({ plan }) => plan()));
  }

  /** Makes the new files appear. Gives the paths of the weights, each index after its shards, and of the deleted files. */
  async publish(): Promise<Placed> {
    try {
      using lock = await this.#lock();
      const weights = this.#weights.map(({ plan }) => plan());
      const changes = await this.#changesOf(weights);
      const journal = await this.#journalOf(weights, changes, lock);
      this.#options.signal?.throwIfAborted();
      await this.#run(journal, lock);
      const removed = changes.removed.filter((name) => !parseScratchName(posix.basename(name)));
      return {
        files: changes.weights.map((name) => this.#top.labelOf(name)),
        removed: removed.map((name) => this.#top.labelOf(name)),
      };
    } catch (error) {
      throw systemError("write", this.#top.label, error);
    }
  }

  /** Deletes the files that have not appeared, and the folders that were made for them. It does not fail. */
  async discard(): Promise<void> {
    if (this.#isUnfinished) return;
    for (const staging of this.#stagings.values()) await staging.discard();
    removeEmpty([...this.#stagings.values()].flatMap(({ madeFolders }) => madeFolders).sort());
  }

  /** Locks every folder, once no other commit is unfinished there and each file has been staged for what is there now. */
  async #lock(): Promise<FolderLock | undefined> {
    const { signal } = this.#options;
    const isLone = this.#weights.length + this.#files.size + this.#removalFinders.length === 1;
    const needsLock = !isLone || this.#weights.some(({ isPlainFile }) => !isPlainFile);
    const folders = [...this.#stagings.values()].filter(({ exists }) => exists).map(({ folder }) => folder);
    for (;;) {
      const lock = needsLock ? await runWaiting(lockFolders(folders), signal) : undefined;
      let isReady = false;
      try {
        isReady = !folders.some(hasJournal) && this.#outdatedFiles().length === 0;
      } finally {
        if (!isReady) lock?.[Symbol.dispose]();
      }
      if (isReady) return lock;
      for (const folder of folders) await runWaiting(recover(folder), signal);
      for (const [name, { stage }] of this.#outdatedFiles()) await this.addFile(name, stage);
    }
  }

  #outdatedFiles(): [string, PlannedFile][] {
    return [...this.#files].filter(([name, { stamp }]) => this.#stampOf(name) !== stamp);
  }

  #stampOf(name: string): string | undefined {
    try {
      return stampAt(this.#top.pathOf(name));
    } catch (error) {
      throw systemError("write", this.#top.labelOf(name), error);
    }
  }

  async #changesOf(weights: readonly NewWeights[]): Promise<FolderChanges> {
    const added = new Map<string, string>();
    for (const [name, { temporary }] of this.#files) if (temporary !== undefined) added.set(name, temporary);
    for (const { shards, index } of weights) {
      for (const [name, temporary] of shards) added.set(name, temporary);
      if (index) added.set(index.name, await index.stage([...shards.keys()]));
    }
    const old = weights.flatMap(({ old }) => old);
    for (const find of this.#removalFinders) old.push(...find([...added.keys(), ...old]));
    return {
      added,
      weights: [...added.keys()].filter((name) => !this.#files.has(name)),
      removed: [...new Set(old)].filter((name) => !added.has(name) && !this.#files.has(name)),
    };
  }

  async #journalOf(weights: readonly NewWeights[], changes: FolderChanges, lock?: FolderLock): Promise<Journal> {
    const { folder } = this.#top;
    const { added, removed } = changes;
    if (added.size <= 1 && removed.length === 0) {
      return { closesFolder: false, phases: [Array.from(added, ([to, from]) => ({ from, to }))] };
    }
    const [only] = weights;
    const old = new Set(only?.old);
    const isOneModel = weights.length === 1 && added.size === changes.weights.length &&
      removed.every((name) => old.has(name));
    if (!isOneModel) return closedOrder(folder, changes);
    const duplicate = (how: "stageLink" | "stageCopy") => async (name: string): Promise<string> => {
      const staging = this.stagingOf(posix.dirname(name));
      lock?.renew();
      return staging.nameOf(await staging[how](this.#top.pathOf(name), posix.basename(name)));
    };
    return await openOrder(folder, only, { link: duplicate("stageLink"), copy: duplicate("stageCopy") });
  }

  async #run(journal: Journal, lock: FolderLock | undefined): Promise<void> {
    const top = this.#top;
    const renames = journal.phases.flat();
    if (renames.length === 1) {
      const [{ from, to }] = renames;
      lock?.renew();
      await top.rename(top.pathOf(from), to, { overwrite: lock !== undefined || this.#options.overwrite });
    } else if (renames.length > 1) {
      try {
        await runWaiting(runJournal(top.folder, journal, lock!));
      } finally {
        this.#isUnfinished = hasJournal(top.folder);
      }
    }
    const placed = new Set(renames.map(({ from }) => top.pathOf(from)));
    for (const staging of this.#stagings.values()) await staging.discard(placed);
  }
}

function isLink(path: string): boolean {
  try {
    return lstatSync(path, { throwIfNoEntry: false })?.isSymbolicLink() ?? false;
  } catch (error) {
    throw systemError("write", path, error);
  }
}
