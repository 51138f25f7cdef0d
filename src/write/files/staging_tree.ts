// New files in and below one folder.

import { lstatSync } from "node:fs";
import { posix } from "node:path";
import { explain, Fault } from "../../format/errors.ts";
import { isIndexPath } from "../../format/shard_index.ts";
import { makeFolder, removeEmpty } from "../../io/files/folder.ts";
import { systemError } from "../../io/files/system_error.ts";
import { Staging } from "./staging.ts";

/** The folders of an output, each made when it is first needed. */
export class StagingTree {
  readonly #folder: string;
  readonly #stagings = new Map<string, Staging>();
  /** The outermost first. */
  readonly #made: string[] = [];

  constructor(folder: string) {
    this.#folder = folder;
  }

  /** The folder with the relative path `name`, which is `.` for the top. A link below that is refused: it could lead anywhere. */
  stagingOf(name: string): Staging {
    if (this.#stagings.has(name)) return this.#stagings.get(name)!;
    const path = name === "." ? this.#folder : this.stagingOf(posix.dirname(name)).labelOf(posix.basename(name));
    try {
      if (name !== "." && lstatSync(path, { throwIfNoEntry: false })?.isSymbolicLink()) {
        throw explain("write", new Fault("io-error", "it is a link, where the model needs a folder."), path);
      }
      this.#made.push(...makeFolder(path));
    } catch (error) {
      throw systemError("write", path, error);
    }
    return this.#stagings.set(name, new Staging(path)).get(name)!;
  }

  /** Takes back whatever has not appeared yet. It does not fail. */
  async discard(): Promise<void> {
    for (const staging of this.#stagings.values()) await staging.discard();
    this.removeMadeFolders();
  }

  /** Deletes the folders that it has made, if they are empty. */
  removeMadeFolders(): void {
    removeEmpty(this.#made);
  }
}

/** Relative paths in the order in which to publish them. What makes a loader take a folder for a model comes last. */
export function inOrderOfAppearance(names: readonly string[]): string[] {
  const rankOf = (name: string): number =>
    (name.includes("/") ? 0 : 3) + (/(?:^|\/)(?:config|model_index)\.json$/.test(name) ? 2 : Number(isIndexPath(name)));
  return names.toSorted((a, b) => rankOf(a) - rankOf(b));
}
