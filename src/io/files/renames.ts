// Renaming and deleting. Windows renames over no file that is open or read-only, and a program can forbid both outright.
import { chmodSync, linkSync, lstatSync, renameSync, rmSync } from "node:fs";
import { dirname } from "node:path";
import { suspend } from "./descriptors.ts";
import { IS_WINDOWS, within } from "./paths.ts";
import type { Retrying } from "./retrying.ts";
import { removeIfAllowed, scratchName } from "./scratch_names.ts";
import { isInUse } from "./system_error.ts";

/** Long enough for a virus scanner, an indexer or a reader to let go, and well within the life of a folder's lock. */
const PATIENCE_MS = 5000;
const MAX_PAUSE_MS = 20;
const OWNER_WRITES = 0o200;

/** Gives a file the path `to` in one step, in place of whatever has it. */
export function renameFile(from: string, to: string): Retrying<void> {
  return whileInUse(() => IS_WINDOWS ? renameOnWindows(from, to) : renameSync(from, to));
}

/** Deletes a file, if it is there. */
export function deleteFile(path: string): Retrying<void> {
  return whileInUse(() => rmSync(path, { force: true }));
}

function* whileInUse(change: () => void): Retrying<void> {
  for (const end = performance.now() + PATIENCE_MS;;) {
    try {
      return change();
    } catch (error) {
      if (!isInUse(error) || performance.now() > end) throw error;
      yield Math.random() * MAX_PAUSE_MS;
    }
  }
}

/**
 * Moving the old file away first would work while it is open, but a kill could then leave the name with no file. So our
 * own descriptors are closed for the moment of the rename, and find the old file again by a link that is then deleted.
 */
function renameOnWindows(from: string, to: string): void {
  const old = lstatSync(to, { bigint: true, throwIfNoEntry: false });
  if (!old?.isFile()) return renameSync(from, to);
  const mode = Number(old.mode);
  const isReadOnly = !(mode & OWNER_WRITES);
  const link = within(dirname(to), scratchName("tmp"));
  if (isReadOnly) chmodSync(to, mode | OWNER_WRITES);
  const resume = suspend(old);
  try {
    if (resume) linkSync(to, link);
  } catch {
    // Without hard links, a model of the old file is `file-changed` from here on.
  }
  try {
    renameSync(from, to);
    resume?.(link);
  } catch (error) {
    resume?.(to);
    if (isReadOnly) chmodSync(to, mode);
    throw error;
  } finally {
    if (resume) removeIfAllowed(link);
  }
}
