// Lets one writer at a time change the names in a folder, among processes and machines, without `flock`, which Node lacks.
//
// A writer makes a file of its own and then lists the folder. If it sees another writer's, it steps back and tries again.
// Of two that come at once, at least one sees the other. No name is ever shared, so a dead writer's is simply deleted.
import { readdirSync, type Stats, statSync, writeFileSync } from "node:fs";
import { basename } from "node:path";
import { TensorfileError } from "../../format/errors.ts";
import { quote } from "../../format/text.ts";
import { within } from "./paths.ts";
import type { Retrying } from "./retrying.ts";
import { isRunning, parseScratchName, removeIfAllowed, scratchName } from "./scratch_names.ts";
import { codeOf, isInUse, isPresent } from "./system_error.ts";

/** A lock is held for a few renames. One that is not renewed for this long is taken to be a dead writer's. */
const UNSEEN_LIMIT_MS = 30_000;
/** The same where a process of that id runs, since ids are used again. */
const RUNNING_LIMIT_MS = 600_000;
const MAX_WAIT_MS = 50;

/** The right to rename and delete in a folder. */
export interface FolderLock extends Disposable {
  /** Shows that the holder is at work. Throws if another writer has taken it for dead. */
  renew(): void;
}

/** The names of the locks that this thread holds. It must not block while it waits for itself. */
const ownLocks = new Set<string>();

/** Waits until no other writer holds the lock of any of `folders`. */
export function* lockFolders(folders: readonly string[]): Retrying<FolderLock> {
  for (;;) {
    const lock = tryLock(folders);
    if (lock) return lock;
    yield lockPause();
  }
}

/** How long to wait before the next try. It is random, so that two writers do not keep stepping back for each other. */
export function lockPause(): number {
  return Math.random() * MAX_WAIT_MS;
}

/** Locks all of `folders`, or none. */
export function tryLock(folders: readonly string[]): FolderLock | undefined {
  const name = scratchName("lock");
  using stack = new DisposableStack();
  for (const folder of folders) {
    const path = within(folder, name);
    stack.defer(() => removeIfAllowed(path));
    writeFileSync(path, "", { flag: "wx" });
    // The file system's clock, which on a network is not this machine's.
    const now = statSync(path).mtimeMs;
    if (readdirSync(folder).some((other) => other !== name && isHeld(folder, other, now))) return undefined;
  }
  const held = stack.move();
  ownLocks.add(name);
  return {
    renew: () => folders.forEach((folder) => renew(within(folder, name), folder)),
    [Symbol.dispose]() {
      ownLocks.delete(name);
      held.dispose();
    },
  };
}

/** Whether a living writer holds the lock of `folder`. Finding out needs no right to write there. */
export function isLocked(folder: string): boolean {
  return readdirSync(folder).some((name) => stateOf(within(folder, name), Date.now()) === "held");
}

/** Whether a commit of this thread holds the lock of `folder`. */
export function isLockedByThisThread(folder: string): boolean {
  return ownLocks.values().some((name) => isPresent(within(folder, name)));
}

/** Whether `name` is the lock of a living writer. A dead one's is deleted. */
function isHeld(folder: string, name: string, now: number): boolean {
  const path = within(folder, name);
  const state = stateOf(path, now);
  if (state === "dead") removeIfAllowed(path);
  return state === "held";
}

/** Gives `undefined` if there is no lock at `path`. */
function stateOf(path: string, now: number): "held" | "dead" | undefined {
  const scratch = parseScratchName(basename(path));
  const stats = scratch?.kind === "lock" && statsOf(path);
  if (!stats) return undefined;
  const running = isRunning(scratch.owner);
  const limit = running ? RUNNING_LIMIT_MS : UNSEEN_LIMIT_MS;
  return running !== false && Math.abs(now - stats.mtimeMs) < limit ? "held" : "dead";
}

function statsOf(lock: string): Stats | undefined {
  try {
    return statSync(lock, { throwIfNoEntry: false });
  } catch (error) {
    // That is how Windows answers for a file that is being deleted.
    if (!isInUse(error)) throw error;
  }
}

function renew(path: string, folder: string): void {
  try {
    writeFileSync(path, "\n", { flag: "r+" });
  } catch (error) {
    if (codeOf(error) === "ENOSPC") return;
    if (codeOf(error) !== "ENOENT") throw error;
    throw new TensorfileError(
      "file-changed",
      `Cannot write to ${quote(folder)}: another writer has taken over. Try again.`,
      { path: folder },
    );
  }
}
