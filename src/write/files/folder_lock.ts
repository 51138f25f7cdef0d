// Lets one writer at a time change the names in a folder, among processes and machines, with no help from the kernel.
//
// A writer makes a file of its own and then lists the folder. If it sees another writer's, it steps back and tries again.
// Of two that come at once, at least one sees the other. No name is ever shared, so a dead writer's is simply deleted.
import { readdirSync, rmSync, type Stats, statSync, writeFileSync } from "node:fs";
import { TensorfileError } from "../../format/errors.ts";
import { quote } from "../../format/text.ts";
import { within } from "../../io/files/paths.ts";
import { isRunning, parseScratchName, removeIfAllowed, scratchName } from "../../io/files/scratch_names.ts";
import { codeOf, isInUse } from "../../io/files/system_error.ts";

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

/** Waits until no other writer holds the lock of `folder`. */
export async function lockFolder(folder: string, signal?: AbortSignal): Promise<FolderLock> {
  const name = scratchName("lock");
  const path = within(folder, name);
  const release = (): void => rmSync(path, { force: true });
  for (;;) {
    writeFileSync(path, "", { flag: "wx" });
    let isFree = false;
    try {
      // The file system's clock, which on a network is not this machine's.
      const now = statSync(path).mtimeMs;
      isFree = !readdirSync(folder).some((other) => other !== name && isHeld(folder, other, now));
    } finally {
      if (!isFree) release();
    }
    if (isFree) return { renew: () => renew(path, folder), [Symbol.dispose]: release };
    await new Promise((resolve) => setTimeout(resolve, Math.random() * MAX_WAIT_MS));
    signal?.throwIfAborted();
  }
}

/** Whether `name` is the lock of a living writer. A dead one's is deleted. */
function isHeld(folder: string, name: string, now: number): boolean {
  const scratch = parseScratchName(name);
  const path = within(folder, name);
  const stats = scratch?.kind === "lock" && statsOf(path);
  if (!stats) return false;
  const running = isRunning(scratch.owner);
  const limit = running ? RUNNING_LIMIT_MS : UNSEEN_LIMIT_MS;
  if (running !== false && Math.abs(now - stats.mtimeMs) < limit) return true;
  removeIfAllowed(path);
  return false;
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
