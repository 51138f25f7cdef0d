// The list of renames that replaces the files of a folder. It is on the disk while they are under way, so that the next
// command can finish them if the writer is killed.
//
// No progress is recorded: the files that exist show which renames have happened. A journal can come with a folder from
// anyone, so finishing it deletes only scratch files, and moves a visible file only if it still has the recorded stamp.

import { closeSync, fsyncSync, openSync, realpathSync, statSync, utimesSync, writeFileSync } from "node:fs";
import { posix, relative, sep } from "node:path";
import { TensorfileError } from "../../format/errors.ts";
import { isIndexPath, staysInside } from "../../format/shard_index.ts";
import { syncFolder } from "./folder.ts";
import type { FolderLock } from "./folder_lock.ts";
import { readWhole } from "./open_file.ts";
import { within } from "./paths.ts";
import { deleteFile, renameFile } from "./renames.ts";
import type { Retrying } from "./retrying.ts";
import { containsScratchName, JOURNAL_NAME, parseScratchName } from "./scratch_names.ts";
import { exists, systemError } from "./system_error.ts";

/** One rename. Names are paths from the journal's folder, with `/` between the steps. */
export interface FileRename {
  readonly from: string;
  readonly to: string;
  /** The stamp of the old file that it moves aside or replaces. */
  readonly stamp?: string;
  /** A copy of the file that it replaces, with which it can be undone. */
  readonly backup?: string;
}

/** All renames of one commit. */
export interface Journal {
  /** Whether no loader can open the folder between the first rename and the last. */
  readonly closesFolder: boolean;
  /** Each phase is on the disk before the next begins. */
  readonly phases: readonly (readonly FileRename[])[];
}

/** What a subfolder has under the journal's name, so that a command which is given that folder finds the journal. */
interface Pointer {
  readonly journalFolder: string;
}

const MAX_JOURNAL_BYTES = 2 ** 27;

/** Whether a commit in `folder` is under way, or was interrupted. */
export function hasJournal(folder: string): boolean {
  return exists(within(folder, JOURNAL_NAME));
}

/**
 * The journal in `folder`, or its pointer to one. One that is cut off or unsafe was never acted on, and gives
 * `undefined`.
 */
export function readJournal(folder: string): Journal | Pointer | undefined {
  try {
    const parsed = JSON.parse(new TextDecoder().decode(readWhole(within(folder, JOURNAL_NAME), MAX_JOURNAL_BYTES)));
    const { journalFolder, closesFolder, phases } = parsed;
    if (typeof journalFolder === "string") return { journalFolder };
    return phases.flat().every(isSafe) ? { closesFolder, phases } : undefined;
  } catch (error) {
    if (error instanceof TensorfileError && error.code !== "file-not-found") throw error;
  }
}

function isSafe({ from, to, backup = from }: FileRename): boolean {
  return [from, to, backup].every(staysInside) && (isSetAside(to) || containsScratchName(posix.basename(from)));
}

/** Whether `name` is where an old file waits, until it is deleted or brought back. */
export function isSetAside(name: string): boolean {
  return parseScratchName(posix.basename(name))?.kind === "old";
}

/** The paths of the folders below `folder` that `journal` changes. */
export function subfoldersOf(folder: string, { phases }: Journal): string[] {
  const names = new Set(phases.flat().map(({ to }) => posix.dirname(to)));
  names.delete(".");
  return Array.from(names, (name) => within(folder, name));
}

/** Whether `subfolder` has a pointer to the journal of `folder`. */
export function pointsTo(subfolder: string, folder: string): boolean {
  const found = readJournal(subfolder);
  return found !== undefined && "journalFolder" in found && found.journalFolder === pathUpTo(folder, subfolder);
}

function pathUpTo(folder: string, subfolder: string): string {
  return relative(realpathSync(subfolder), realpathSync(folder)).replaceAll(sep, "/");
}

/** Puts `journal` in `folder`, and a pointer to it in each subfolder that it changes. */
function writeJournal(folder: string, journal: Journal): void {
  writeRecord(folder, journal, journal.closesFolder);
  for (const subfolder of subfoldersOf(folder, journal)) {
    writeRecord(subfolder, { journalFolder: pathUpTo(folder, subfolder) }, journal.closesFolder);
  }
}

function writeRecord(folder: string, record: Journal | Pointer, isDurable: boolean): void {
  const fd = openSync(within(folder, JOURNAL_NAME), "wx");
  try {
    writeFileSync(fd, JSON.stringify(record));
    if (isDurable) fsyncSync(fd);
  } finally {
    closeSync(fd);
  }
  if (isDurable) syncFolder(folder);
}

/** Deletes the pointers, and then the journal. */
export function* removeJournal(folder: string, journal: Journal): Retrying<void> {
  for (const subfolder of subfoldersOf(folder, journal)) {
    if (pointsTo(subfolder, folder)) yield* deleteFile(within(subfolder, JOURNAL_NAME));
  }
  yield* deleteFile(within(folder, JOURNAL_NAME));
}

/** Makes the renames of `journal`, and deletes the old files. After a failure it puts those back, if it can. */
export function* runJournal(folder: string, journal: Journal, lock: FolderLock): Retrying<void> {
  const done: FileRename[] = [];
  try {
    writeJournal(folder, journal);
    for (const phase of journal.phases) {
      for (const rename of phase) {
        yield* makeRename(folder, rename, lock);
        done.push(rename);
      }
      syncFoldersOf(folder, phase);
    }
  } catch (error) {
    try {
      for (const { from, to, backup } of done.toReversed()) {
        yield* makeRename(folder, { from: backup ?? to, to: backup === undefined ? from : to }, lock);
      }
      syncFoldersOf(folder, done);
      lock.renew();
      yield* removeJournal(folder, journal);
    } catch {
      // The journal stays for the next command, and the first failure is the one to report.
    }
    throw error;
  }
  yield* clearUp(folder, journal);
}

/** Makes one rename. */
export function* makeRename(folder: string, { from, to }: FileRename, lock: FolderLock): Retrying<void> {
  lock.renew();
  if (isSetAside(from) && isIndexPath(to)) touch(within(folder, from));
  try {
    yield* renameFile(within(folder, from), within(folder, to));
  } catch (error) {
    throw isSetAside(to)
      ? systemError("replace", within(folder, from), error)
      : systemError("write", within(folder, to), error);
  }
}

/** A reader trusts the shards that it opened while the index kept its stamp. So an index that comes back gets a new one. */
function touch(path: string): void {
  try {
    const now = new Date(Math.max(Date.now(), statSync(path).mtimeMs + 1));
    utimesSync(path, now, now);
  } catch {
    // Only its owner may set a file's time.
  }
}

/** Makes `renames` survive a power cut. */
export function syncFoldersOf(folder: string, renames: readonly FileRename[]): void {
  for (const name of new Set(renames.map(({ to }) => posix.dirname(to)))) syncFolder(within(folder, name));
}

/** Deletes the old files that are still set aside, and then the journal. */
export function* clearUp(folder: string, journal: Journal): Retrying<void> {
  for (const { to } of journal.phases.flat()) {
    if (isSetAside(to)) yield* deleteUnused(within(folder, to));
  }
  yield* removeJournal(folder, journal);
}

function* deleteUnused(path: string): Retrying<void> {
  try {
    yield* deleteFile(path);
  } catch (error) {
    throw systemError("delete the unused file", path, error);
  }
}
