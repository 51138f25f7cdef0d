// Clearing up after a replacement, be it our own or that of a writer that was killed.
import { lstatSync, readdirSync, readFileSync, writeFileSync } from "node:fs";
import { TensorfileError } from "../../format/errors.ts";
import { isIndexPath, staysInside } from "../../format/shard_index.ts";
import { spellingIn } from "../../io/files/file_names.ts";
import { shardsNamedBy } from "../../io/files/index_file.ts";
import { stampAt } from "../../io/files/open_file.ts";
import { within } from "../../io/files/paths.ts";
import { isRunning, parseScratchName, removeIfAllowed, scratchName } from "../../io/files/scratch_names.ts";
import { systemError } from "../../io/files/system_error.ts";
import { removeFile } from "./renames.ts";

/** The files of an old model and of the new one that replaces it. Once one of the two has won, the other's can go. */
export interface Journal {
  /** The model's name as one file, unless a file of that name is another model. */
  readonly single: string | undefined;
  /** A file is deleted only while it has this stamp, so never one that was put there later. */
  readonly files: readonly { readonly name: string; readonly stamp: string | undefined; readonly isNew: boolean }[];
}

/** A writer that cannot be seen from here is taken for dead once it has written nothing for a day. */
const ABANDONED_MS = 86_400_000;
/** Listing a folder of more names than this is done once a minute, or saving many files in it would take ever longer. */
const LARGE_FOLDER = 1000;
const LARGE_FOLDER_PAUSE_MS = 60_000;

const largeFolders = new Map<string, number>();

/** The shards that the indexes in `folder` name, leaving out the indexes in `except`. */
export function shardsInUse(folder: string, except: readonly string[] = []): Set<string> {
  const own = except.map(spellingIn(folder));
  const indexes = readdirSync(folder).filter((name) => isIndexPath(name) && !own.includes(name));
  return new Set(indexes.flatMap((index) => shardsNamedBy(within(folder, index))));
}

/**
 * Runs `change`, and then deletes the files of whichever model it has not left in place. Needs the folder's lock. `change`
 * gives the names that it has put in place, for which no index need then be read.
 */
export async function withJournal(
  folder: string,
  journal: Journal,
  change: () => Promise<readonly string[]>,
): Promise<void> {
  const path = within(folder, scratchName("journal"));
  let placed: ReadonlySet<string> | undefined;
  try {
    writeFileSync(path, JSON.stringify(journal), { flag: "wx" });
    placed = new Set(await change());
  } finally {
    await settle(folder, journal, placed);
    await removeFile(path);
  }
}

/** Finishes the clearing up of every replacement that was cut short. Needs the folder's lock. */
export async function settleJournals(folder: string): Promise<void> {
  for (const name of readdirSync(folder).filter((name) => parseScratchName(name)?.kind === "journal")) {
    const path = within(folder, name);
    try {
      await settle(folder, JSON.parse(readFileSync(path, "utf8")));
    } catch (error) {
      // What cannot be deleted yet waits for a later writer. A journal that is cut off was never acted on.
      if (error instanceof TensorfileError) continue;
    }
    removeIfAllowed(path);
  }
}

async function settle(folder: string, { single, files }: Journal, placed?: ReadonlySet<string>): Promise<void> {
  const spelled = spellingIn(folder);
  const present = files.filter(({ name, stamp }) =>
    stamp && staysInside(name) && stampAt(within(folder, name)) === stamp
  );
  const remove = (path: string): Promise<void> =>
    removeFile(path).catch((error) => Promise.reject(systemError("delete the unused file", path, error)));
  const winner = present.find(({ name }) => name === single);
  const indexes = present.filter(({ name }) => isIndexPath(name));
  // A single file hides an index of the same name, so while there is one, its side has won.
  for (const { name, isNew } of indexes) if (winner && isNew !== winner.isNew) await remove(within(folder, name));
  const spare = present.filter(({ name }) => name !== single && !isIndexPath(name) && !placed?.has(name));
  const used = spare.length > 0 ? shardsInUse(folder) : undefined;
  for (const { name } of spare) if (!used!.has(spelled(name))) await remove(within(folder, name));
}

/** Deletes the temporary files and locks of writers that are dead, unless an index names them. It never fails. */
export function sweep(folder: string): void {
  if (performance.now() < (largeFolders.get(folder) ?? 0)) return;
  try {
    const names = readdirSync(folder);
    if (names.length > LARGE_FOLDER) largeFolders.set(folder, performance.now() + LARGE_FOLDER_PAUSE_MS);
    // A journal is left to the next holder of the lock.
    const temporaries = names.filter((name) => ["tmp", "lock"].includes(parseScratchName(name)?.kind ?? ""));
    const isRecent = (name: string): boolean => Date.now() - lstatSync(within(folder, name)).mtimeMs < ABANDONED_MS;
    const dead = [...Map.groupBy(temporaries, (name) => parseScratchName(name)!.owner)]
      .filter(([owner, some]) => !(isRunning(owner) ?? some.some(isRecent))).flatMap(([, some]) => some);
    const used = dead.length > 0 ? shardsInUse(folder) : undefined;
    for (const name of dead) if (!used!.has(name)) removeIfAllowed(within(folder, name));
  } catch {
    // A folder can be writable without being readable, and a living writer's files come and go.
  }
}
