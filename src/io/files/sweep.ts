// Deleting the scratch files of writers that were killed.

import { lstatSync, readdirSync } from "node:fs";
import { shardsInUse } from "./index_file.ts";
import { hasJournal } from "./journal.ts";
import { within } from "./paths.ts";
import { isRunning, parseScratchName, removeIfAllowed } from "./scratch_names.ts";

/** A writer that cannot be seen from here is taken for dead once it has written nothing for a day. */
const ABANDONED_MS = 86_400_000;
/** A folder of more names than this is listed once a minute, or saving many files in it would take ever longer. */
const LARGE_FOLDER = 1000;
const LARGE_FOLDER_PAUSE_MS = 60_000;

const largeFolders = new Map<string, number>();

/** Deletes the temporary files and locks of dead writers, unless an index or a journal may name them. It never fails. */
export function sweep(folder: string): void {
  if (performance.now() < (largeFolders.get(folder) ?? 0)) return;
  try {
    const names = readdirSync(folder);
    if (names.length > LARGE_FOLDER) largeFolders.set(folder, performance.now() + LARGE_FOLDER_PAUSE_MS);
    // An old file that was set aside may be the only copy of a model, so only its journal can have it deleted.
    const temporaries = names.filter((name) => (parseScratchName(name)?.kind ?? "old") !== "old");
    const isRecent = (name: string): boolean => Date.now() - lstatSync(within(folder, name)).mtimeMs < ABANDONED_MS;
    const dead = [...Map.groupBy(temporaries, (name) => parseScratchName(name)!.owner)]
      .filter(([owner, some]) => !(isRunning(owner) ?? some.some(isRecent))).flatMap(([, some]) => some);
    if (dead.length === 0 || hasJournal(folder)) return;
    const used = shardsInUse(folder);
    for (const name of dead) if (!used.has(name)) removeIfAllowed(within(folder, name));
  } catch {
    // A folder can be writable without being readable, and a living writer's files come and go.
  }
}
