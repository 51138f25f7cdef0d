// A file of the Hub on its way to the disk. What has arrived stays under its hash, so that a later run goes on from there.
import { lstatSync, readdirSync, renameSync, rmSync, type Stats, statSync } from "node:fs";
import { settleAll } from "../../engine/limiter.ts";
import { explain, Fault } from "../../format/errors.ts";
import { isFolder } from "../../io/files/folder.ts";
import { anchored, within } from "../../io/files/paths.ts";
import { isRunning, parseScratchName, removeIfAllowed, scratchName } from "../../io/files/scratch_names.ts";
import { exists } from "../../io/files/system_error.ts";
import type { HubFile } from "../../io/hub/describe.ts";
import { piecesOf, type WholeFileOptions } from "../../io/web/whole_file.ts";
import { TemporaryFile } from "../../write/commit/temporary_file.ts";
import { FileHash } from "./file_hash.ts";

/** huggingface_hub's own ending, so that its commands for clearing the cache know these files. */
const ENDING = ".incomplete";
const PAUSED = ".tensorfile";
const PARTIAL_NAME = /^([0-9a-f]+)(\..*)\.incomplete$/;
/** A writer that cannot be seen from here is taken for dead after this long without a byte. */
const IDLE_MS = 120_000;

/** How to fetch it. */
export interface PartialFileOptions extends Pick<WholeFileOptions, "connections" | "signal"> {
  /** Called with the size of each piece, and whether it came over the network or was there. */
  onPiece(byteLength: number, isFetched: boolean): void;
}

/** One writer's copy of a file. It has a name of its own, so two writers never share one and need no lock. */
export class PartialFile {
  readonly path: string;
  readonly #folder: string;
  readonly #file: HubFile;

  constructor(folder: string, file: HubFile) {
    this.#folder = anchored(folder);
    this.#file = file;
    this.path = within(this.#folder, file.hash + scratchName("tmp") + ENDING);
  }

  /** Completes the file and checks it. Throws `integrity` if the Hub's hash is not that of its bytes. */
  async fetch(options: PartialFileOptions): Promise<void> {
    const { hash, remote } = this.#file;
    if (this.#claim()) {
      if (await this.#fill(true, options)) return;
      // What an earlier run had left was damaged.
      rmSync(this.path);
    }
    if (await this.#fill(false, options)) return;
    rmSync(this.path);
    const detail =
      `its bytes do not have the hash ${hash}, which the Hub gives. Check the server, and any proxy before it.`;
    throw explain("download", new Fault("integrity", detail), remote.name);
  }

  /** Leaves what has arrived to a later run. It does not fail. */
  pause(): void {
    try {
      if (statSync(this.path).size === 0) rmSync(this.path);
      else renameSync(this.path, within(this.#folder, this.#file.hash + PAUSED + ENDING));
    } catch {
      // It has its real name by now, or was never started.
    }
  }

  /** Takes over what a writer has left, if there is any. Of two that try, one wins the rename. */
  #claim(): boolean {
    const { hash, byteLength } = this.#file;
    for (const { path, stats } of abandonedIn(this.#folder, new Set([hash]))) {
      // A file with a second name is in a snapshot already, and must not be written to.
      if (stats.nlink > 1 || stats.size > byteLength) continue;
      try {
        renameSync(path, this.path);
        return true;
      } catch {
        continue;
      }
    }
    return false;
  }

  async #fill(resumes: boolean, options: PartialFileOptions): Promise<boolean> {
    const { remote } = this.#file;
    using hash = await FileHash.start(this.#file);
    let from = resumes ? await hash.addFile(this.path, options.signal) : 0;
    const output = new TemporaryFile(this.path, remote.name, { resumes });
    options.onPiece(from, false);
    try {
      for await (const piece of piecesOf(remote, { ...options, from })) {
        await settleAll([output.write(piece, from), hash.add(piece)]);
        from += piece.length;
        options.onPiece(piece.length, true);
      }
      await output.finish();
    } finally {
      await output.abandon();
    }
    return await hash.matches();
  }
}

/** Deletes the partial files that our earlier downloads have left: all, or those of `hashes`. Gives their paths. */
export function removeAbandoned(folder: string, hashes?: ReadonlySet<string>): string[] {
  const paths = isFolder(folder) ? abandonedIn(folder, hashes).map(({ path }) => path) : [];
  paths.forEach(removeIfAllowed);
  return paths.filter((path) => !exists(path));
}

/**
 * The partial files of downloads that were paused or killed. Those of the Hub's client have other names, and are not
 * listed.
 */
function abandonedIn(folder: string, hashes?: ReadonlySet<string>): { path: string; stats: Stats }[] {
  return readdirSync(anchored(folder)).flatMap((name) => {
    const [, hash, middle] = PARTIAL_NAME.exec(name) ?? [];
    if (hash === undefined || hashes?.has(hash) === false) return [];
    const path = within(folder, name);
    const stats = lstatSync(path, { throwIfNoEntry: false });
    const owner = parseScratchName(middle)?.owner;
    if (!stats?.isFile()) return [];
    const isRecent = Date.now() - stats.mtimeMs <= IDLE_MS;
    const isLeft = owner === undefined ? middle === PAUSED : !(isRunning(owner) ?? isRecent);
    return isLeft ? { path, stats } : [];
  });
}
