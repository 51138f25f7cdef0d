// The Hub's hash of a file, worked out piece by piece.
import { Buffer } from "node:buffer";
import { createHash, type Hash } from "node:crypto";
import { statSync } from "node:fs";
import { withBuffer } from "../../engine/buffers.ts";
import { type HashStream, pool } from "../../engine/pool.ts";
import { OpenFile } from "../../io/files/open_file.ts";
import type { HubFile } from "../../io/hub/describe.ts";

const READ_BYTES = 2 ** 22;

/**
 * Checks the bytes of one file. A SHA-256 runs on one of the pool's threads, so that the next piece can arrive
 * meanwhile.
 */
export class FileHash implements Disposable {
  readonly #file: HubFile;
  readonly #hash: HashStream | Hash;

  private constructor(file: HubFile) {
    this.#file = file;
    this.#hash = file.hash.length === 64 ? pool.openStream() : createHash("sha1").update(`blob ${file.byteLength}\0`);
  }

  static async start(file: HubFile): Promise<FileHash> {
    pool.enter(file.byteLength);
    await pool.ready();
    return new FileHash(file);
  }

  /** The bytes must stay as they are until it settles. */
  async add(bytes: Uint8Array): Promise<void> {
    if ("add" in this.#hash) await this.#hash.add(bytes, false);
    else this.#hash.update(bytes);
  }

  /** Adds all of the file at `path`, and gives its size. */
  async addFile(path: string, signal: AbortSignal | undefined): Promise<number> {
    const file = new OpenFile(path);
    try {
      for (let at = 0; at < file.byteLength; at += READ_BYTES) {
        signal?.throwIfAborted();
        await withBuffer(Math.min(READ_BYTES, file.byteLength - at), async (bytes) => {
          await file.readInto(bytes, at);
          await this.add(bytes);
        });
      }
      return file.byteLength;
    } finally {
      file.close();
    }
  }

  /** Ends the hash, and says whether it is the Hub's. */
  async matches(): Promise<boolean> {
    const digest = "add" in this.#hash ? await this.#hash.add(new Uint8Array(), true) : this.#hash.digest();
    return Buffer.from(digest!).toString("hex") === this.#file.hash;
  }

  [Symbol.dispose](): void {
    if ("add" in this.#hash) this.#hash.close();
    pool.leave();
  }
}

/** Whether the file at `path` is that file of the Hub. */
export async function isCopyOfHubFile(path: string, file: HubFile, signal?: AbortSignal): Promise<boolean> {
  if (statSync(path).size !== file.byteLength) return false;
  using hash = await FileHash.start(file);
  await hash.addFile(path, signal);
  return await hash.matches();
}
