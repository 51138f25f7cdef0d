// A file of the Hub on its way to the disk. What has arrived stays under its hash, so that a later run goes on from there.
import { createHash, type Hash } from "node:crypto";
import { lstatSync, readdirSync, renameSync, rmSync, statSync } from "node:fs";
import { explain, Fault } from "../../format/errors.ts";
import { OpenFile } from "../files/open_file.ts";
import { within } from "../files/paths.ts";
import { isRunning, parseScratchName, scratchName } from "../files/scratch_names.ts";
import { TemporaryFile } from "../files/temporary_file.ts";
import { piecesOf, type WholeOptions } from "../web/whole_file.ts";
import type { HubFile } from "./describe.ts";

/** huggingface_hub's own ending, so that its commands for clearing the cache know these files. */
const ENDING = ".incomplete", PAUSED = ".tensorfile";
/** A writer that cannot be seen from here is taken for dead after this long without a byte. */
const IDLE_MS = 120_000;
const READ_BYTES = 2 ** 22;

/** How to fetch it. */
export interface IncomingOptions extends Pick<WholeOptions, "connections" | "signal"> {
  /** Called with the size of each piece, and whether it came over the network or was there. */
  onPiece(byteLength: number, isFetched: boolean): void;
}

/** One writer's copy of a file. It has a name of its own, so two writers never share one and need no lock. */
export class Incoming {
  readonly path: string;
  readonly #folder: string;
  readonly #file: HubFile;

  constructor(folder: string, file: HubFile) {
    this.#folder = folder;
    this.#file = file;
    this.path = within(folder, file.hash + scratchName("tmp") + ENDING);
  }

  /** Completes the file and checks it. Throws `integrity` if the Hub's hash is not that of its bytes. */
  async fetch(options: IncomingOptions): Promise<void> {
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
    for (const name of readdirSync(this.#folder).filter((name) => name.startsWith(hash) && name.endsWith(ENDING))) {
      const path = within(this.#folder, name), middle = name.slice(hash.length, -ENDING.length);
      const owner = parseScratchName(middle)?.owner;
      try {
        const stats = lstatSync(path), isIdle = Date.now() - stats.mtimeMs > IDLE_MS;
        const isLeft = owner === undefined ? middle === PAUSED : !(isRunning(owner) ?? !isIdle);
        if (!isLeft || !stats.isFile() || stats.nlink > 1 || stats.size > byteLength) continue;
        renameSync(path, this.path);
        return true;
      } catch {
        continue;
      }
    }
    return false;
  }

  async #fill(resumes: boolean, options: IncomingOptions): Promise<boolean> {
    const { hash, remote } = this.#file, hasher = hasherOf(this.#file);
    let from = resumes ? await hashFile(this.path, hasher, options.signal) : 0;
    const output = new TemporaryFile(this.path, remote.name, { resumes });
    options.onPiece(from, false);
    try {
      for await (const piece of piecesOf(remote, { ...options, from })) {
        const writing = output.write(piece, from);
        hasher.update(piece);
        await writing;
        from += piece.length;
        options.onPiece(piece.length, true);
      }
      await output.finish();
    } finally {
      await output.abandon();
    }
    return hasher.digest("hex") === hash;
  }
}

/** Whether the file at `path` is that file of the Hub. */
export async function isCopyOfHubFile(path: string, file: HubFile, signal?: AbortSignal): Promise<boolean> {
  const hasher = hasherOf(file), stats = statSync(path, { throwIfNoEntry: false });
  if (!stats?.isFile() || stats.size !== file.byteLength) return false;
  await hashFile(path, hasher, signal);
  return hasher.digest("hex") === file.hash;
}

function hasherOf({ hash, byteLength }: HubFile): Hash {
  return hash.length === 64 ? createHash("sha256") : createHash("sha1").update(`blob ${byteLength}\0`);
}

async function hashFile(path: string, hasher: Hash, signal: AbortSignal | undefined): Promise<number> {
  const file = new OpenFile(path), buffer = new Uint8Array(Math.min(READ_BYTES, file.byteLength));
  try {
    for (let at = 0; at < file.byteLength; at += READ_BYTES) {
      const bytes = buffer.subarray(0, file.byteLength - at);
      signal?.throwIfAborted();
      await file.readInto(bytes, at);
      hasher.update(bytes);
    }
    return file.byteLength;
  } finally {
    file.close();
  }
}
