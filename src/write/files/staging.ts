import { closeSync, fsyncSync, linkSync, lstatSync, openSync, readlinkSync, type Stats, statSync } from "node:fs";
import { dirname, resolve } from "node:path";
import { isAllowed } from "../../../ffi/runtime.ts";
import { explain, Fault, TensorfileError } from "../../format/errors.ts";
import { isWeightsName, startsAsWeights } from "../../format/file_kinds.ts";
import { modelOfIndex } from "../../format/shard_index.ts";
import { quote } from "../../format/text.ts";
import { isFitName, UNFIT_NAME } from "../../io/files/file_names.ts";
import { headAt, OpenFile } from "../../io/files/open_file.ts";
import { anchored, IS_WINDOWS, within } from "../../io/files/paths.ts";
import { scratchName } from "../../io/files/scratch_names.ts";
import { codeOf, systemError } from "../../io/files/system_error.ts";
import { sweep } from "./leftovers.ts";
import { moveFile, removeFile } from "./renames.ts";
import { TemporaryFile } from "./temporary_file.ts";

/** Where the links to a process's own descriptors lead, such as `/dev/stdout`. */
const DESCRIPTOR_PATH = /^\/(?:proc\/.*|dev)\/fd\/\d+$/;
const MAX_LINKS = 8;
const MODEL_JSON = /^(?:\w*config|tokenizer|vocab|model_index|params)\.json$/i;
const COPY_BYTES = 2 ** 22;

/** New files in one folder, on their way to their real names. */
export class Staging {
  readonly #label: string;
  /** Its full path. */
  readonly folder: string;
  readonly #files = new Set<TemporaryFile>();
  #hasSwept = false;

  constructor(folder: string) {
    this.#label = folder;
    this.folder = anchored(folder);
  }

  /** The full path of `name`. */
  pathOf(name: string): string {
    return within(this.folder, name);
  }

  /** The path of `name` as the caller would spell it. */
  labelOf(name: string): string {
    return this.#label === "." ? name : within(this.#label, name);
  }

  /** A path that nothing has. */
  freshPath(): string {
    return this.pathOf(scratchName("tmp"));
  }

  /** What `name` is now, if anything. Refuses a folder or a device, which a rename must not replace. */
  existing(name: string): Stats | undefined {
    if (!isFitName(name)) throw explain("write", new Fault("io-error", `it has ${UNFIT_NAME}.`), this.labelOf(name));
    try {
      const path = this.pathOf(name);
      const stats = statSync(path, { throwIfNoEntry: false });
      if ((!stats || stats.isFile()) && !leadsToDescriptor(path)) return stats;
    } catch (error) {
      throw systemError("write", this.labelOf(name), error);
    }
    throw new TensorfileError(
      "io-error",
      `Cannot write ${quote(this.labelOf(name))}: it exists and is not a regular file.`,
      { path: this.labelOf(name) },
    );
  }

  /** Starts the file that will be `name`. If there is none yet, it takes the mode of `otherwise`. */
  create(name: string, otherwise?: Stats): TemporaryFile {
    if (!this.#hasSwept) sweep(this.folder);
    this.#hasSwept = true;
    const file = new TemporaryFile(this.freshPath(), this.labelOf(name), {
      replaced: this.existing(name) ?? otherwise,
    });
    this.#files.add(file);
    return file;
  }

  /** Makes `file` no longer temporary under the name that it has. */
  keep(file: TemporaryFile): void {
    this.#files.delete(file);
  }

  /** Gives a finished file its `name`, which readers see happen at once. Without `overwrite`, the name must be free. */
  async publish(file: TemporaryFile, name: string, { overwrite = true } = {}): Promise<void> {
    await (overwrite ? this.move(file.path, name) : this.#claim(file, name));
    this.keep(file);
    this.sync();
  }

  /** Renames the file at `path` to `name`. */
  move(path: string, name: string): Promise<void> {
    return moveFile(path, this.pathOf(name)).catch((error) =>
      Promise.reject(systemError("write", this.labelOf(name), error))
    );
  }

  /** Makes `name` a second name of the file at `path`, or else a copy of it. */
  async link(path: string, name: string): Promise<void> {
    const second = this.freshPath();
    try {
      linkSync(path, second);
    } catch {
      // FAT and many FUSE file systems have no hard links.
      return await this.publish(await this.stageCopy(path, name, { otherwise: statSync(path) }), name);
    }
    await this.move(second, name).finally(() => removeFile(second));
  }

  /** A finished file of `bytes` that is to be `name`. */
  async stage(bytes: Uint8Array, name: string, otherwise?: Stats): Promise<TemporaryFile> {
    const file = this.create(name, otherwise);
    await file.write(bytes, 0);
    await file.finish();
    return file;
  }

  /** The same for a copy of the file at `path`. */
  async stageCopy(
    path: string,
    name: string,
    { signal, otherwise }: { signal?: AbortSignal; otherwise?: Stats } = {},
  ): Promise<TemporaryFile> {
    const source = new OpenFile(path);
    try {
      const file = this.create(name, otherwise);
      const buffer = new Uint8Array(Math.min(COPY_BYTES, source.byteLength));
      for (let at = 0; at < source.byteLength; at += COPY_BYTES) {
        const bytes = buffer.subarray(0, source.byteLength - at);
        signal?.throwIfAborted();
        await source.readInto(bytes, at);
        await file.write(bytes, at);
      }
      await file.finish();
      source.verify();
      return file;
    } finally {
      source.close();
    }
  }

  /** Throws if a small file, such as a signature, would take the place of a model's own file under `name`. */
  checkNotOfModel(name: string): void {
    const isOwn = isWeightsName(name) || modelOfIndex(name) !== undefined ||
      (this.existing(name) && (MODEL_JSON.test(name) || startsAsWeights(headAt(this.pathOf(name)))));
    if (!isOwn) return;
    throw new TensorfileError(
      "unsupported-job",
      `Cannot write ${
        quote(this.labelOf(name))
      }: that path is for a model's own file, and this output is not one. Choose another.`,
    );
  }

  /** Writes one small file as the whole of a job. Without `overwrite`, one that exists is `output-exists`. */
  async replaceFile(name: string, bytes: Uint8Array, { overwrite }: { overwrite: boolean }): Promise<void> {
    try {
      this.checkNotOfModel(name);
      if (!overwrite && this.existing(name)) throw outputExists(this.labelOf(name));
      await this.publish(await this.stage(bytes, name), name, { overwrite });
    } catch (error) {
      await this.discard();
      throw systemError("write", this.labelOf(name), error);
    }
  }

  /** Makes the renames so far survive a power cut. */
  sync(): void {
    try {
      // Windows syncs only what is open for writing.
      const fd = openSync(this.folder, IS_WINDOWS ? "r+" : "r");
      try {
        fsyncSync(fd);
      } finally {
        closeSync(fd);
      }
    } catch {
      // Some file systems cannot sync a folder, and the rename has happened all the same.
    }
  }

  /** Deletes the files that are still temporary. */
  async discard(): Promise<void> {
    await Promise.allSettled([...this.#files].map((file) => file.remove()));
    this.#files.clear();
  }

  /** Unlike a rename, a link fails if another writer has taken the name since it was last seen to be free. */
  async #claim(file: TemporaryFile, name: string): Promise<void> {
    try {
      linkSync(file.path, this.pathOf(name));
    } catch (error) {
      if (codeOf(error) === "EEXIST" || this.existing(name)) throw outputExists(this.labelOf(name));
      // FAT and many FUSE file systems have no hard links.
      return await this.move(file.path, name);
    }
    await removeFile(file.path);
  }
}

function leadsToDescriptor(start: string): boolean {
  if (!lstatSync(start, { throwIfNoEntry: false })?.isSymbolicLink()) return false;
  try {
    for (let path = start, hops = 0; hops < MAX_LINKS; hops++) {
      if (DESCRIPTOR_PATH.test(path = resolve(dirname(path), readlinkSync(path)))) return true;
      // On Deno, looking further would need a permission.
      if (!isAllowed({ name: "read", path })) break;
    }
  } catch {
    // The last link has been read.
  }
  return false;
}

/** The error for a path that may not be replaced. */
export function outputExists(path: string): TensorfileError {
  return new TensorfileError(
    "output-exists",
    `Cannot write ${quote(path)}: it exists. Choose another path, or allow overwriting (--force).`,
    { path },
  );
}
