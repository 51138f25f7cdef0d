import { linkSync, lstatSync, readlinkSync, type Stats, statSync } from "node:fs";
import { basename, dirname, posix, resolve } from "node:path";
import { isAllowed } from "../../../ffi/runtime.ts";
import { explain, Fault, TensorfileError } from "../../format/errors.ts";
import { quote } from "../../format/text.ts";
import { isFitName, UNFIT_NAME } from "../../io/files/file_names.ts";
import { isFolder, makeFolder, syncFolder } from "../../io/files/folder.ts";
import { OpenFile } from "../../io/files/open_file.ts";
import { anchored, within } from "../../io/files/paths.ts";
import { finishIfIdle } from "../../io/files/recovery.ts";
import { deleteFile, renameFile } from "../../io/files/renames.ts";
import { runWaiting } from "../../io/files/retrying.ts";
import { scratchName } from "../../io/files/scratch_names.ts";
import { sweep } from "../../io/files/sweep.ts";
import { codeOf, systemError } from "../../io/files/system_error.ts";
import { TemporaryFile } from "./temporary_file.ts";

/** Where the links to a process's own descriptors lead, such as `/dev/stdout`. */
const DESCRIPTOR_PATH = /^\/(?:proc\/.*|dev)\/fd\/\d+$/;
const MAX_LINKS = 8;
const COPY_BYTES = 2 ** 22;

/** The new files of a commit in one folder, under their temporary names. */
export class Staging {
  /** The folder's path as the caller spelled it. */
  readonly label: string;
  /** Its full path. */
  readonly folder: string;
  /** The folders that were made for it, the outermost first. */
  readonly madeFolders: string[] = [];
  /** Its path from the top of the commit. */
  readonly #name: string;
  /** By their paths. A link has nothing to close. */
  readonly #files = new Map<string, TemporaryFile | undefined>();
  #isReady = false;

  /** Finishes an interrupted commit in `folder`, so that the caller finds the files that are really there. */
  constructor(folder: string, name: string) {
    this.label = folder;
    this.folder = anchored(folder);
    this.#name = name;
    finishIfIdle(this.folder);
  }

  /** Whether the folder is there. */
  get exists(): boolean {
    return this.#isReady || isFolder(this.folder);
  }

  /** The full path of `name`. */
  pathOf(name: string): string {
    return within(this.folder, name);
  }

  /** The path of `name` as the caller would spell it. */
  labelOf(name: string): string {
    return this.label === "." ? name : within(this.label, name);
  }

  /** What the commit calls the file `name`, or the temporary file `{ path }`. */
  nameOf(file: string | { readonly path: string }): string {
    return posix.join(this.#name, typeof file === "string" ? file : basename(file.path));
  }

  /** Makes the folder, and deletes what dead writers have left in it. */
  prepare(): void {
    if (this.#isReady) return;
    try {
      this.madeFolders.push(...makeFolder(this.folder));
    } catch (error) {
      throw systemError("write", this.label, error);
    }
    sweep(this.folder);
    this.#isReady = true;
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
    this.prepare();
    const replaced = this.existing(name) ?? otherwise;
    const file = new TemporaryFile(this.pathOf(scratchName("tmp")), this.labelOf(name), { replaced });
    this.#files.set(file.path, file);
    return file;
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

  /** The same for a hard link to it. FAT and many FUSE file systems have none, and get a copy. */
  async stageLink(path: string, name: string): Promise<{ readonly path: string }> {
    const link = this.pathOf(scratchName("tmp"));
    this.prepare();
    try {
      linkSync(path, link);
    } catch {
      return await this.stageCopy(path, name, { otherwise: statSync(path) });
    }
    this.#files.set(link, undefined);
    return { path: link };
  }

  /** Gives the file at `path` its `name`, in one step. Without `overwrite`, the name must be free. */
  async rename(path: string, name: string, { overwrite = true } = {}): Promise<void> {
    try {
      const isLinked = !overwrite && this.#claim(path, name);
      await runWaiting(isLinked ? deleteFile(path) : renameFile(path, this.pathOf(name)));
    } catch (error) {
      throw systemError("write", this.labelOf(name), error);
    }
    syncFolder(dirname(this.pathOf(name)));
  }

  /** Deletes the temporary files, but for those whose paths are in `renamed`. It does not fail. */
  async discard(renamed?: ReadonlySet<string>): Promise<void> {
    const left = [...this.#files].filter(([path]) => !renamed?.has(path));
    this.#files.clear();
    await Promise.allSettled(left.map(([path, file]) => file ? file.remove() : runWaiting(deleteFile(path))));
  }

  /** Unlike a rename, a link fails if another writer has just taken the name. Returns `false` where there are no links. */
  #claim(path: string, name: string): boolean {
    try {
      linkSync(path, this.pathOf(name));
      return true;
    } catch (error) {
      if (codeOf(error) === "EEXIST" || this.existing(name)) throw outputExists(this.labelOf(name));
      return false;
    }
  }
}

function leadsToDescriptor(start: string): boolean {
  if (!lstatSync(start, { throwIfNoEntry: false })?.isSymbolicLink()) return false;
  try {
    let path = start;
    for (let hops = 0; hops < MAX_LINKS; hops++) {
      path = resolve(dirname(path), readlinkSync(path));
      if (DESCRIPTOR_PATH.test(path)) return true;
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
    `Cannot write ${quote(path)}: it exists. Choose another path. To replace it, pass { overwrite: true }.`,
    { path },
  );
}
