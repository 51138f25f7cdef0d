import {
  closeSync,
  fchmodSync,
  fchownSync,
  fdatasync,
  fstatSync,
  fsync,
  fsyncSync,
  openSync,
  type Stats,
  write,
  writeSync,
} from "node:fs";
import { promisify } from "node:util";
import { copyRange } from "../../../ffi/file_io.ts";
import { hasRoomForThreads } from "../../../ffi/threads.ts";
import { Limiter } from "../../engine/limiter.ts";
import type { ByteSource } from "../../engine/source.ts";
import { onThread, OpenFile } from "../../io/files/open_file.ts";
import { deleteFile } from "../../io/files/renames.ts";
import { runWaiting } from "../../io/files/retrying.ts";
import { systemError } from "../../io/files/system_error.ts";
import type { Sink } from "../sink.ts";

/** A sync starts after this many bytes, so that the disk writes while we compute and the last sync is short. */
const FLUSH_BYTES = 2 ** 25;

/** Each call in flight takes one of the runtime's threads, so all jobs share these. */
const writes = new Limiter(() => 4);
const syncs = new Limiter(() => 3);

/** A new file that becomes durable before anything is renamed. */
export class TemporaryFile implements Sink {
  readonly path: string;
  /** The path that it is meant for, which messages name. */
  readonly #label: string;
  readonly #replaced: Stats | undefined;
  readonly #fds: number[] = [];
  #unflushedBytes = 0;
  #flushing: Promise<void> | undefined;
  #flushFailure: unknown;

  /**
   * Creates `path`, or with `resumes` opens it. It takes the mode and owner of `replaced`, and without that follows the
   * umask.
   */
  constructor(path: string, label: string, { replaced, resumes }: { replaced?: Stats; resumes?: boolean }) {
    this.path = path;
    this.#label = label;
    this.#replaced = replaced;
    try {
      this.#fds.push(openSync(path, resumes ? "r+" : "wx", replaced ? 0o600 : 0o666));
    } catch (error) {
      throw systemError("write", label, error);
    }
  }

  async write(bytes: Uint8Array, byteOffset: number): Promise<void> {
    try {
      for (let done = 0; done < bytes.length;) {
        const [fd] = this.#fds;
        const rest = bytes.subarray(done);
        const at = byteOffset + done;
        done += hasRoomForThreads()
          ? await writes.run(() => onThread(write, fd, rest, at))
          : writeSync(fd, rest, 0, rest.length, at);
      }
      this.#wrote(bytes.length);
    } catch (error) {
      throw systemError("write", this.#label, error);
    }
  }

  copy(source: ByteSource, range: { byteOffset: number; byteLength: number }, byteOffset: number): boolean {
    const copied = source instanceof OpenFile &&
      source.withDescriptor((fd) => copyRange({ ...range, fd }, this.#fds[0], byteOffset));
    if (copied) this.#wrote(range.byteLength);
    return copied;
  }

  async finish(): Promise<void> {
    try {
      await this.#flushing;
      if (this.#flushFailure) throw this.#flushFailure;
      if (this.#replaced) inherit(this.#fds[0], this.#replaced);
      if (hasRoomForThreads()) await syncs.run(() => promisify(fsync)(this.#fds[0]));
      else fsyncSync(this.#fds[0]);
      this.#close();
    } catch (error) {
      throw systemError("write", this.#label, error);
    }
  }

  /** Closes the file as far as it has come. */
  async abandon(): Promise<void> {
    await this.#flushing;
    this.#close();
  }

  /** Closes and deletes the file, if it is still there. */
  async remove(): Promise<void> {
    try {
      await this.abandon();
    } finally {
      await runWaiting(deleteFile(this.path));
    }
  }

  #wrote(byteLength: number): void {
    this.#unflushedBytes += byteLength;
    if (this.#flushing || this.#unflushedBytes < FLUSH_BYTES || !hasRoomForThreads()) return;
    this.#unflushedBytes = 0;
    this.#flushing = this.#flush();
  }

  async #flush(): Promise<void> {
    try {
      await syncs.run(() => {
        // On Deno, a sync would hold up the writes on its descriptor, so it gets one of its own.
        this.#fds[1] ??= openSync(this.path, "r+");
        return promisify(fdatasync)(this.#fds[1]);
      });
    } catch (error) {
      this.#flushFailure = error;
    }
    this.#flushing = undefined;
  }

  #close(): void {
    for (const fd of this.#fds.splice(0)) closeSync(fd);
  }
}

function inherit(fd: number, { uid, gid, mode }: Stats): void {
  const own = fstatSync(fd);
  // Only root may give a file away, but anyone may choose among their own groups.
  for (const owner of own.uid === uid && own.gid === gid ? [] : [uid, own.uid]) {
    try {
      fchownSync(fd, owner, gid);
      break;
    } catch {
      continue;
    }
  }
  if (own.mode !== mode) fchmodSync(fd, mode & 0o777);
}
