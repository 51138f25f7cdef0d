// Finishing a commit whose writer was killed. Every command does so before it reads or writes a folder.

import { isAllowed } from "../../../ffi/runtime.ts";
import { type ErrorCode, explain, Fault, type TensorfileError } from "../../format/errors.ts";
import { quote } from "../../format/text.ts";
import { type FolderLock, isLockedByThisThread, lockPause, tryLock } from "./folder_lock.ts";
import {
  clearUp,
  type FileRename,
  hasJournal,
  isSetAside,
  type Journal,
  move,
  pointsTo,
  readJournal,
  removeJournal,
  subfoldersOf,
  syncFoldersOf,
} from "./journal.ts";
import { stampAt } from "./open_file.ts";
import { within } from "./paths.ts";
import { deleteFile } from "./renames.ts";
import { type Retrying, runBlocking } from "./retrying.ts";
import { JOURNAL_NAME } from "./scratch_names.ts";
import { sweep } from "./sweep.ts";
import { codeOf, isPresent, systemError } from "./system_error.ts";

/**
 * Makes `folder` whole before it is read: finishes a commit that was interrupted there, or waits for one that has closed
 * the folder. Returns whether there was one. Otherwise it costs one `stat`.
 */
export function finishCommit(folder: string): boolean {
  if (!mayHaveJournal(folder)) return false;
  const root = journalFolderOf(folder);
  const journal = readJournal(root);
  const isClosed = journal !== undefined && "phases" in journal && journal.closesFolder;
  if (!isClosed) finishIfIdle(folder);
  else if (isLockedByThisThread(root)) throw cannotFinish(folder, "it is being replaced. Try again.", "file-changed");
  else runBlocking(recover(folder));
  return true;
}

/** Finishes an interrupted commit if that needs no waiting. It does not fail. */
export function finishIfIdle(folder: string): void {
  try {
    if (!mayHaveJournal(folder)) return;
    const recovery = recover(folder);
    recovery.next();
    recovery.return(undefined);
  } catch {
    // The folder opens as it is, or else the caller is a writer, which tries again before it commits.
  }
}

function mayHaveJournal(folder: string): boolean {
  // Deno and Node can allow a program one file without its folder.
  return isAllowed({ name: "read", path: within(folder, JOURNAL_NAME) }) && hasJournal(folder);
}

/** Waits until no commit is under way in `folder`, and finishes one that was interrupted. */
export function* recover(folder: string): Retrying<void> {
  while (hasJournal(folder)) {
    const root = journalFolderOf(folder);
    try {
      using lock = tryLock([root]);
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
  if (journal && "phases" in journal) {
    const subfolders = subfoldersOf(root, journal);
    // The pointers are all there from before the first rename until after the last.
    const isUnderWay = subfolders.every((subfolder) => pointsTo(subfolder, root));
    const renames = isUnderWay ? remainingRenames(root, journal) : [];
    for (const rename of renames) yield* move(root, rename, lock);
    syncFoldersOf(root, renames);
    yield* isUnderWay ? clearUp(root, journal) : removeJournal(root, journal);
    for (const changed of [root, ...isUnderWay ? subfolders : []]) sweep(changed);
  } else if (root === folder && !journal) yield* deleteFile(within(folder, JOURNAL_NAME));
}

/** What is left to do: the rest of the commit, or the way back if the files are no longer those that it was planned for. */
function remainingRenames(folder: string, { phases, closesFolder }: Journal): FileRename[] {
  const exists = (name: string): boolean => isPresent(within(folder, name));
  const stampOf = (name: string): string | undefined => stampAt(within(folder, name));
  const renames = phases.flat();
  const setAside = renames.filter(({ to }) => isSetAside(to));
  const added = renames.filter(({ from, to }) => !isSetAside(to) && !isSetAside(from));
  const isAdded = ({ from, to, backup = to }: FileRename): boolean => !exists(from) && exists(to) && exists(backup);
  const hasAdded = added.some(isAdded);
  const waiting = setAside.filter(({ to }) => exists(to));
  if (!hasAdded && waiting.length === 0) return [];

  // A commit that closes the folder sets everything aside before it adds anything.
  const toSetAside = closesFolder && hasAdded ? [] : setAside.filter(({ from, to }) => !exists(to) && exists(from));
  const unchanged = toSetAside.filter(({ from, stamp }) => stampOf(from) === stamp);
  const comesBack = (name: string): boolean => exists(name) || unchanged.some(({ to }) => to === name);
  const pending = renames.filter((rename) => {
    if (isSetAside(rename.to)) return unchanged.includes(rename);
    return isSetAside(rename.from) ? comesBack(rename.from) : !isAdded(rename);
  });
  const isInTheWay = (name: string): boolean =>
    exists(name) && !unchanged.some(({ from }) => from === name) &&
    !pending.some(({ to, stamp }) => to === name && stamp !== undefined && stamp === stampOf(name));
  const blocked = pending.find(({ to }) => isInTheWay(to));
  const isComplete = added.every((rename) => isAdded(rename) || exists(rename.from));
  if (!blocked && isComplete && (unchanged.length === toSetAside.length || !closesFolder)) return pending;

  // A folder that was never closed holds a whole model as it is.
  if (!closesFolder) return [];
  const taken = hasAdded ? blocked?.to : waiting.find(({ from }) => exists(from))?.from;
  if (!hasAdded && taken === undefined) return waiting.toReversed().map(({ from, to }) => ({ from: to, to: from }));
  const obstacle = taken === undefined
    ? "some of its new files have been deleted since."
    : `${quote(taken)} has been put there since. Move that away, and the write is finished.`;
  const advice = `To keep the folder as it is, delete ${quote(JOURNAL_NAME)}, which lists the old files' hidden names.`;
  throw cannotFinish(folder, `a write to it was interrupted, and ${obstacle} ${advice}`, "file-changed");
}

function cannotFinish(folder: string, detail: string, code: ErrorCode = "io-error"): TensorfileError {
  return explain("use", new Fault(code, detail), folder);
}
