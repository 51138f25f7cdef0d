// Finishing a commit whose writer was killed. Every command does so before it reads or writes a folder.

import { isAllowed } from "../../../ffi/runtime.ts";
import { type ErrorCode, explain, Fault, type TensorfileError } from "../../format/errors.ts";
import { quote } from "../../format/text.ts";
import { allNames } from "./folder.ts";
import { type FolderLock, isLocked, isLockedByThisThread, lockPause, tryLock } from "./folder_lock.ts";
import {
  clearUp,
  type FileRename,
  hasJournal,
  isSetAside,
  type Journal,
  makeRename,
  pointsTo,
  readJournal,
  removeJournal,
  subfoldersOf,
  syncFoldersOf,
} from "./journal.ts";
import { stampAt } from "./open_file.ts";
import { anchored, within } from "./paths.ts";
import { deleteFile } from "./renames.ts";
import { type Retrying, runBlocking } from "./retrying.ts";
import { JOURNAL_NAME } from "./scratch_names.ts";
import { sweep } from "./sweep.ts";
import { codeOf, isPresent, systemError } from "./system_error.ts";

const MAX_LISTINGS = 4;

/**
 * Makes the folder at `path` whole before it is read: finishes a commit that was interrupted there, or waits for one
 * that has closed the folder. Where there is none, that costs one `stat`.
 */
export function finishCommit(path: string): void {
  // Deno and Node can allow a program one file without its folder.
  if (!isAllowed({ name: "read", path: within(path, JOURNAL_NAME) }) || !hasJournal(path)) return;
  const folder = anchored(path);
  const root = journalFolderOf(folder);
  const journal = readJournal(root);
  if (!journal || !("phases" in journal) || !journal.closesFolder) return finishIfIdle(folder);
  if (isLockedByThisThread(root)) throw cannotFinish(folder, "it is being replaced. Try again.", "file-changed");
  try {
    runBlocking(recover(folder));
  } catch (error) {
    // A user who may not write there can still read a folder in which no rename is left to do.
    if (codeOf(error) !== "io-error" || remainingRenames(root, journal).length > 0) throw error;
  }
}

/** The visible names in `folder`, from a listing that was not made in the middle of a commit that closes it. */
export function committedNames(folder: string): string[] {
  let names = allNames(folder);
  // The journal of a commit that keeps the folder open is not waited for, so it may still be there after the last try.
  for (let tries = 0; tries < MAX_LISTINGS && names.includes(JOURNAL_NAME); tries++) {
    finishCommit(folder);
    names = allNames(folder);
  }
  return names.filter((name) => !name.startsWith("."));
}

/** Finishes an interrupted commit if that needs no waiting. It does not fail. */
export function finishIfIdle(folder: string): void {
  try {
    const recovery = recover(folder);
    recovery.next();
    recovery.return(undefined);
  } catch {
    // The folder opens as it is, or else the caller is a writer, which tries again before it commits.
  }
}

/** Waits until no commit is under way in `folder`, and finishes one that was interrupted. */
export function* recover(folder: string): Retrying<void> {
  while (hasJournal(folder)) {
    const root = journalFolderOf(folder);
    try {
      using lock = isLocked(root) ? undefined : tryLock([root]);
      if (lock) yield* finishLocked(folder, root, lock);
      else yield lockPause();
    } catch (error) {
      const failure = systemError("write", root, error);
      if (codeOf(failure) !== "io-error") throw failure;
      const detail =
        "a write to it was interrupted, and cannot be finished now. Open it once where you may write to it.";
      throw cannotFinish(folder, `${detail} ${(failure as Error).message}`);
    }
  }
}

function journalFolderOf(folder: string): string {
  const found = readJournal(folder);
  if (!found || !("journalFolder" in found)) return folder;
  const root = within(folder, found.journalFolder);
  // A pointer is deleted before its journal, so one that outlasts it has been moved away from it.
  const journal = readJournal(root);
  if ((journal && "phases" in journal) || !hasJournal(folder)) return root;
  throw cannotFinish(
    folder,
    `it was part of a folder whose write was interrupted. Move it back there, or delete ${quote(JOURNAL_NAME)} in it.`,
  );
}

function* finishLocked(folder: string, root: string, lock: FolderLock): Retrying<void> {
  const journal = readJournal(root);
  if (!journal && root === folder) yield* deleteFile(within(folder, JOURNAL_NAME));
  if (!journal || !("phases" in journal)) return;
  const subfolders = subfoldersOf(root, journal);
  // The pointers are all there from before the first rename until the last old file has been deleted.
  const unmarked = subfolders.find((subfolder) => !pointsTo(subfolder, root));
  if (unmarked === undefined) {
    const renames = remainingRenames(root, journal);
    for (const rename of renames) yield* makeRename(root, rename, lock);
    syncFoldersOf(root, renames);
    yield* clearUp(root, journal);
    subfolders.forEach(sweep);
  } else if (journal.phases.flat().some(({ to }) => isSetAside(to) && isPresent(within(root, to)))) {
    throw changedSince(
      root,
      `${quote(unmarked)} has been moved or replaced since. Put it back, and the write is finished.`,
    );
  } else yield* removeJournal(root, journal);
  sweep(root);
}

/** What is left to do: the rest of the commit, or the way back if the files are no longer those that it was planned for. */
function remainingRenames(folder: string, { phases, closesFolder }: Journal): FileRename[] {
  const exists = (name: string): boolean => isPresent(within(folder, name));
  const hasStamp = (name: string, stamp: string | undefined): boolean => stampAt(within(folder, name)) === stamp;
  const isAdded = ({ from, to, backup = to }: FileRename): boolean => !exists(from) && exists(to) && exists(backup);

  // A rename sets an old file aside, adds a new one, or brings back an old one that stays.
  const renames = phases.flat();
  const settingAside = renames.filter(({ to }) => isSetAside(to));
  const placing = renames.filter(({ to }) => !isSetAside(to));
  const adding = placing.filter(({ from }) => !isSetAside(from));
  const aside = settingAside.filter(({ to }) => exists(to));
  const hasAdded = adding.some(isAdded);
  if (!hasAdded && aside.length === 0) return [];

  // A commit that closes the folder sets everything aside before it places anything.
  const staying = new Set(placing.map(({ to }) => to));
  const isPlacing = closesFolder &&
    (hasAdded || (adding.length === 0 && settingAside.every(({ from }) => staying.has(from) || !exists(from))));
  if (isPlacing && placing.every(({ from }) => !exists(from)) && placing.slice(-1).every(({ to }) => exists(to))) {
    return [];
  }
  const inPlace = isPlacing ? [] : settingAside.filter(({ from, to }) => exists(from) && !exists(to));
  const movable = inPlace.filter(({ from, stamp }) => hasStamp(from, stamp));

  const pending = renames.filter((rename) => {
    if (isSetAside(rename.to)) return movable.includes(rename);
    if (isSetAside(rename.from)) return exists(rename.from) || movable.some(({ to }) => to === rename.from);
    return !isAdded(rename);
  });
  const isReplaceable = (name: string): boolean =>
    movable.some(({ from }) => from === name) ||
    pending.some(({ to, stamp }) => to === name && stamp !== undefined && hasStamp(name, stamp));
  const blocked = pending.find(({ to }) => exists(to) && !isReplaceable(to));
  const hasNewFiles = adding.every((rename) => exists(rename.from) || isAdded(rename));
  if (!blocked && hasNewFiles && (movable.length === inPlace.length || !closesFolder)) return pending;

  // It cannot go on. A folder that was never closed holds a whole model as it is.
  if (!closesFolder) return [];
  const taken = isPlacing ? blocked?.to : aside.find(({ from }) => exists(from))?.from;
  if (taken !== undefined) {
    throw changedSince(folder, `${quote(taken)} has been put there since. Move that away, and the write is finished.`);
  }
  if (isPlacing) throw changedSince(folder, "some of its new files have been deleted since.");
  return aside.toReversed().map(({ from, to }) => ({ from: to, to: from }));
}

function changedSince(folder: string, obstacle: string): TensorfileError {
  const advice = `To keep the folder as it is, delete ${quote(JOURNAL_NAME)}, which lists the old files' hidden names.`;
  return cannotFinish(folder, `a write to it was interrupted, and ${obstacle} ${advice}`, "file-changed");
}

function cannotFinish(folder: string, detail: string, code: ErrorCode = "io-error"): TensorfileError {
  return explain("use", new Fault(code, detail), folder);
}
