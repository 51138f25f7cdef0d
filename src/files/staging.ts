import { closeSync, fsyncSync, openSync, renameSync, type Stats, statSync } from "node:fs";
import { TensorfileError } from "../format/errors.ts";
import { quote } from "../format/text.ts";
import { anchored, within } from "./paths.ts";
import { systemError } from "./system_error.ts";
import { TemporaryFile } from "./temporary_file.ts";

/** The names that `Staging` gives. They are hidden, and no loader's pattern matches them. */
export const TEMPORARY_NAME = /^\.tensorfile-[0-9a-f-]{36}\.tmp$/;

/** New files in one folder, on their way to their real names. */
export class Staging {
  readonly #label: string;
  readonly #folder: string;
  readonly #files = new Set<TemporaryFile>();

  constructor(folder: string) {
    this.#label = folder;
    this.#folder = anchored(folder);
  }

  /** The full path of `name`. */
  pathOf(name: string): string {
    return within(this.#folder, name);
  }

  /** The path of `name` as the caller would spell it. */
  labelOf(name: string): string {
    return this.#label === "." ? name : within(this.#label, name);
  }

  /** A path that nothing has. */
  freshPath(): string {
    return this.pathOf(`.tensorfile-${crypto.randomUUID()}.tmp`);
  }

  /** What `name` is now, if anything. Refuses a folder or a device, which a rename must not replace. */
  existing(name: string): Stats | undefined {
    let stats: Stats | undefined;
    try {
      stats = statSync(this.pathOf(name), { throwIfNoEntry: false });
    } catch (error) {
      throw systemError("write", this.labelOf(name), error);
    }
    if (!stats || stats.isFile()) return stats;
    throw new TensorfileError(
      "io-error",
      `Cannot write ${quote(this.labelOf(name))}: it exists and is not a regular file.`,
    );
  }

  /** Starts the file that will be `name`. If there is none yet, it takes the mode of `otherwise`. */
  create(name: string, otherwise?: Stats): TemporaryFile {
    const file = new TemporaryFile(this.freshPath(), this.labelOf(name), this.existing(name) ?? otherwise);
    this.#files.add(file);
    return file;
  }

  /** Makes `file` no longer temporary under the name that it has. */
  keep(file: TemporaryFile): void {
    this.#files.delete(file);
  }

  /** Renames a finished file to `name`, which readers see happen at once. */
  publish(file: TemporaryFile, name: string): void {
    renameSync(file.path, this.pathOf(name));
    this.keep(file);
    this.sync();
  }

  /** Replaces `name` with `bytes`. */
  async publishBytes(bytes: Uint8Array, name: string, otherwise?: Stats): Promise<void> {
    const file = this.create(name, otherwise);
    await file.write(bytes, 0);
    await file.finish();
    this.publish(file, name);
  }

  /** Writes one small file as the whole of a job. Without `overwrite`, one that exists is `output-exists`. */
  async replaceFile(name: string, bytes: Uint8Array, { overwrite }: { overwrite: boolean }): Promise<void> {
    try {
      if (!overwrite && this.existing(name)) throw outputExists(this.labelOf(name));
      await this.publishBytes(bytes, name);
    } catch (error) {
      await this.discard();
      throw systemError("write", this.labelOf(name), error);
    }
  }

  /** Makes the renames so far survive a power cut. */
  sync(): void {
    try {
      syncPath(this.#folder);
    } catch {
      // Windows and some network file systems cannot sync a folder, and the rename has happened all the same.
    }
  }

  /** Deletes the files that are still temporary. */
  async discard(): Promise<void> {
    await Promise.allSettled([...this.#files].map((file) => file.remove()));
    this.#files.clear();
  }
}

/** The error for a path that may not be replaced. */
export function outputExists(path: string): TensorfileError {
  return new TensorfileError(
    "output-exists",
    `Cannot write ${quote(path)}: it exists. Choose another path, or allow overwriting (--force).`,
  );
}

/** Waits until a file or a folder is on the disk. */
export function syncPath(path: string): void {
  const fd = openSync(path, "r");
  try {
    fsyncSync(fd);
  } finally {
    closeSync(fd);
  }
}
