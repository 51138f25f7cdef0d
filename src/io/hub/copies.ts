// For jobs that need whole files on a disk: those that read a pickle, a damaged file, or every file of a delivery.

import { mkdirSync, mkdtempSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { dirname, join, sep } from "node:path";
import type { JobOptions } from "../../engine/job_options.ts";
import { explain, Fault, TensorfileError } from "../../format/errors.ts";
import { staysInside } from "../../format/shard_index.ts";
import { isFitName, UNFIT_NAME } from "../files/file_names.ts";
import { isFolder, removeTree } from "../files/folder.ts";
import { systemError } from "../files/system_error.ts";
import { RemoteFile } from "../web/remote_file.ts";
import type { Site } from "../web/site.ts";
import { piecesOf } from "../web/whole_file.ts";

/** Files of a site in a temporary folder, which disposing of it deletes. */
export class TemporaryCopies implements Disposable {
  readonly #site: Site;
  readonly #options: JobOptions;
  readonly #fetched = new Set<string>();
  #folder: string | undefined;

  constructor(site: Site, options: JobOptions) {
    this.#site = site;
    this.#options = options;
  }

  /** Where the file or the folder at `path` of the site is, or would be. */
  pathOf(path: string): string {
    try {
      this.#folder ??= mkdtempSync(join(tmpdir(), "tensorfile-"));
      return join(this.#folder, path);
    } catch (error) {
      throw systemError("make", "a temporary folder", error);
    }
  }

  /** Downloads a file unless it is there, and gives its path. */
  async fetch(path: string): Promise<string> {
    const file = new RemoteFile(this.#site, path);
    const target = this.pathOf(path);
    const { signal, onProgress } = this.#options;
    if (!staysInside(path)) {
      throw explain("download", new Fault("file-not-found", "it names no file to read."), file.name);
    }
    if (!isFitName(path)) throw explain("download", new Fault("io-error", `it has ${UNFIT_NAME}.`), file.name);
    if (this.#fetched.has(path)) return target;
    try {
      let doneBytes = 0;
      mkdirSync(dirname(target), { recursive: true });
      writeFileSync(target, "", { flag: "wx" });
      for await (const piece of piecesOf(file, { signal, connections: 4 })) {
        writeFileSync(target, piece, { flag: "a" });
        doneBytes += piece.length;
        if (file.byteLength < Infinity) onProgress?.({ doneBytes, totalBytes: file.byteLength });
      }
    } catch (error) {
      throw systemError("write", target, error);
    }
    this.#fetched.add(path);
    return target;
  }

  /** `text` with the site's address in place of the temporary folder. */
  rename(text: string): string {
    if (!this.#folder) return text;
    // On Windows the rest of the path has backslashes, which a message doubles when it quotes the path.
    const pattern = this.#folder.split(sep).map(RegExp.escape).join(`${RegExp.escape(sep)}+`);
    return text.replace(
      new RegExp(String.raw`${pattern}((?:\\+[^\\":\n]+)*)`, "g"),
      (_, rest: string) => this.#site.nameOf("").replace(/\/$/, "") + rest.replace(/\\+/g, "/"),
    );
  }

  /** The same for an error. */
  renameIn(error: unknown): unknown {
    if (!(error instanceof TensorfileError)) return error;
    const { code, message, cause, path, tensor } = error;
    return new TensorfileError(code, this.rename(message), { cause, path: path && this.rename(path), tensor });
  }

  [Symbol.dispose](): void {
    if (this.#folder && isFolder(this.#folder)) removeTree(this.#folder);
  }
}
