import { scratchName } from "../../io/files/scratch_names.ts";
import { exists, systemError } from "../../io/files/system_error.ts";
import type { FolderLock } from "./folder_lock.ts";
import { moveFile, removeFile } from "./renames.ts";
import type { Staging } from "./staging.ts";
import type { TemporaryFile } from "./temporary_file.ts";

/** Changes to the files of an old model, which can be taken back. */
export class Changes {
  /** The name under which each file that is in the way waits, until it is deleted or brought back. */
  readonly hidden: ReadonlyMap<string, string>;
  readonly #staging: Staging;
  readonly #lock: FolderLock;
  readonly #undoing: (() => Promise<void>)[] = [];
  readonly #changedIndexes = new Set<string>();

  constructor(staging: Staging, lock: FolderLock, inTheWay: readonly string[]) {
    this.#staging = staging;
    this.#lock = lock;
    this.hidden = new Map(inTheWay.map((name) => [name, scratchName("tmp")]));
  }

  /** Frees `name`. Unlike a rename over it, that works on Windows while a model is reading the file. */
  async hide(name: string): Promise<void> {
    const staging = this.#staging;
    const hidden = this.hidden.get(name);
    this.#lock.renew();
    if (hidden === undefined) return;
    await this.#replacing(name, moveFile(staging.pathOf(name), staging.pathOf(hidden)));
    this.#undoing.push(() => staging.move(staging.pathOf(hidden), name));
  }

  /** Makes `file` the index `name`, or deletes that index. */
  async setIndex(name: string, file: TemporaryFile | undefined): Promise<void> {
    const staging = this.#staging;
    const path = staging.pathOf(name);
    const isFirst = !this.#changedIndexes.has(name);
    // A copy comes back, and not the file itself: a reader that has it open must see that shards may have changed.
    const copy = isFirst && exists(path) ? await staging.stageCopy(path, name) : undefined;
    staging.sync();
    this.#lock.renew();
    await (file ? staging.publish(file, name) : this.#replacing(name, removeFile(path)));
    this.#changedIndexes.add(name);
    if (isFirst) this.#undoing.push(() => copy ? staging.publish(copy, name) : removeFile(path));
  }

  /** Goes back step by step. It does not fail: wherever it stops, the folder holds a whole model. */
  async undo(): Promise<void> {
    try {
      for (const step of this.#undoing.toReversed()) {
        this.#lock.renew();
        await step();
        this.#staging.sync();
      }
    } catch {
      // The caller reports the first failure.
    }
  }

  #replacing(name: string, change: Promise<void>): Promise<void> {
    return change.catch((error) => Promise.reject(systemError("replace", this.#staging.labelOf(name), error)));
  }
}
