import { Buffer } from "node:buffer";
import { closeSync, constants, fstatSync, openSync, read, readSync, type Stats, statSync, type write } from "node:fs";
import { isUncached, tryRead } from "../../../ffi/file_io.ts";
import { canLend } from "../../../ffi/loan.ts";
import { adviseHugePages } from "../../../ffi/mapping.ts";
import { hasRoomForThreads } from "../../../ffi/threads.ts";
import { Limiter } from "../../engine/limiter.ts";
import { type ByteSource, changedSinceOpening, type Share, stampOf } from "../../engine/source.ts";
import { ioLanes } from "../../engine/tuning.ts";
import { explain, Fault, type TensorfileError } from "../../format/errors.ts";
import { SNIFF_BYTES } from "../../format/wrong_file.ts";
import type { BackingFile } from "../../tensor/mappings.ts";
import { acquire, adopt, closeIfIdle, type Descriptor, release, tieToThread } from "./descriptors.ts";
import { DirectReader } from "./direct_reader.ts";
import { anchored } from "./paths.ts";
import { codeOf, systemError } from "./system_error.ts";

/** `node:fs` takes less than 2 GiB per call. */
const MAX_CALL_BYTES = 2 ** 30;
/** A second read for a longer header costs less than a larger buffer for each of many shards. */
const FIRST_READ_BYTES = 2 ** 12;
/** Modification times are coarse, so a rewrite this soon after the last one may leave the time unchanged. */
const TICK_MS = 20;

/** Each read in flight takes a thread and a descriptor, so all jobs share these. */
const reads = new Limiter(ioLanes);

/** A file as it was when it was opened. Its descriptors come and go, and each new one must find the same file. */
export class OpenFile implements ByteSource, BackingFile {
  readonly path: string;
  readonly byteLength: number;
  /** Identifies this version of the file. */
  readonly stamp: string;
  readonly #anchoredPath: string;
  readonly #stats: Stats;
  readonly #descriptors: Descriptor[] = [];
  #direct: DirectReader | undefined;
  #closed = false;
  /** The first bytes. They are kept while the header is read, and while the file is too new for its time to show a rewrite. */
  #start: Uint8Array | undefined;

  constructor(path: string) {
    this.path = path;
    this.#anchoredPath = anchored(path);
    try {
      const { fd, stats } = openWithStats(path, false);
      this.#stats = stats;
      this.byteLength = stats.size;
      this.stamp = stampOf(stats);
      release(adopt(fd, false, this.#descriptors), stats.isFile());
    } catch (error) {
      throw systemError("open", path, error);
    }
    if (!this.#stats.isFile()) {
      throw explain("open", new Fault("io-error", "it is not a regular file."), path);
    }
  }

  /** A view of the first `byteLength` bytes. */
  start(byteLength: number): Uint8Array {
    const known = this.#start ?? new Uint8Array();
    if (known.length >= byteLength) return known.subarray(0, byteLength);
    this.#start = new Uint8Array(Math.min(this.byteLength, Math.max(byteLength, FIRST_READ_BYTES)));
    adviseHugePages(this.#start);
    this.#start.set(known);
    this.readIntoSync(this.#start.subarray(known.length), known.length);
    return this.#start.subarray(0, byteLength);
  }

  /** A view of all of it, or `undefined` if it is longer than `maxBytes`. */
  whole(maxBytes: number): Uint8Array | undefined {
    return this.byteLength > maxBytes ? undefined : this.start(this.byteLength);
  }

  /** Lets go of the first bytes, unless the file is so new that `verify` needs them. */
  forgetStart(): void {
    if (Math.abs(Date.now() - this.#stats.mtimeMs) > TICK_MS) this.#start = undefined;
  }

  /** Takes a descriptor, which must be given back. With `alone`, one that nobody is using if that is possible. */
  #lease({ alone = false, direct = false } = {}): Descriptor {
    let shared: Descriptor | undefined;
    for (const descriptor of this.#descriptors) {
      if (descriptor.direct !== direct) continue;
      if (!alone || descriptor.users === 0) return acquire(descriptor);
      shared = descriptor;
    }
    try {
      const { fd, stats } = openWithStats(this.#anchoredPath, direct);
      if (this.#isSame(stats)) return adopt(fd, direct, this.#descriptors);
      closeSync(fd);
      throw this.changed();
    } catch (error) {
      if (shared) return acquire(shared);
      throw codeOf(error) === "ENOENT" ? this.changed() : systemError("read", this.path, error);
    }
  }

  #giveBack(descriptor: Descriptor): void {
    release(descriptor, !this.#closed);
    if (this.#descriptors.length > 1 || descriptor.direct) this.#dropSpares();
  }

  /** Once no read is under way, one is enough to keep: it goes on reading this file after another is renamed over it. */
  #dropSpares(): void {
    const all = [...this.#descriptors];
    const kept = all.find(({ direct }) => !direct);
    if (all.some(({ users }) => users > 0)) return;
    for (const spare of all) if (spare !== kept) closeIfIdle(spare);
  }

  /** Calls `use` with a descriptor. */
  withDescriptor<T>(use: (fd: number) => T): T {
    const descriptor = this.#lease();
    try {
      return use(descriptor.fd);
    } catch (error) {
      throw systemError("read", this.path, error);
    } finally {
      this.#giveBack(descriptor);
    }
  }

  readIntoSync(target: Uint8Array, byteOffset: number): void {
    this.withDescriptor((fd) => {
      if (tryRead(fd, target, byteOffset)) return;
      for (let done = 0; done < target.length;) {
        const rest = target.subarray(done, done + MAX_CALL_BYTES);
        done += this.#progress(readSync(fd, rest, 0, rest.length, byteOffset + done));
      }
    });
  }

  readInto(target: Uint8Array, byteOffset: number): Promise<void> {
    if (!hasRoomForThreads()) return Promise.try(() => this.readIntoSync(target, byteOffset));
    this.#direct ??= new DirectReader(this);
    const reader = this.#direct;
    return reads.run(() => reader.readInto(target, byteOffset));
  }

  isCold(byteOffset: number, byteLength: number): boolean {
    return this.withDescriptor((fd) => isUncached(fd, byteOffset + Math.floor(Math.random() * byteLength)));
  }

  /** Without libc, Deno's threads cannot use this one's descriptors, so each opens the file by itself. */
  share(): Share {
    if (!canLend()) return { handle: { path: this.#anchoredPath, stamp: this.stamp } };
    const descriptor = this.#lease();
    return { handle: { fd: descriptor.fd }, release: () => this.#giveBack(descriptor) };
  }

  /** Reads on one of the runtime's threads. Deno runs one read at a time per descriptor, so each gets its own. */
  async readOnThread(target: Uint8Array, byteOffset: number, direct: boolean): Promise<void> {
    if (target.length === 0) return;
    const descriptor = this.#lease({ alone: true, direct });
    try {
      for (let done = 0; done < target.length;) {
        const rest = target.subarray(done, done + MAX_CALL_BYTES);
        done += this.#progress(await onThread(read, descriptor.fd, rest, byteOffset + done));
      }
    } catch (error) {
      throw systemError("read", this.path, error);
    } finally {
      this.#giveBack(descriptor);
    }
  }

  verify(): void {
    tieToThread();
    if (!this.#isUnchanged(this.withDescriptor((fd) => fstatSync(fd)))) throw this.changed();
    if (this.#start) this.#verifyStart(this.#start);
  }

  #verifyStart(start: Uint8Array): void {
    this.forgetStart();
    const now = new Uint8Array(start.length);
    this.readIntoSync(now, 0);
    if (Buffer.compare(now, start) === 0) return;
    this.#start = start;
    throw this.changed();
  }

  /** Like `verify`, for bytes that are in memory already. Those stay good if the path now leads to another file. */
  verifyInPlace(): void {
    if (this.#descriptors.length > 0) return this.verify();
    try {
      if (this.isAtPath()) this.verify();
    } catch (error) {
      // It may have been replaced just before `verify` opened it again.
      if (this.isAtPath()) throw error;
    }
  }

  /** Whether the path still leads to this file, changed or not. */
  isAtPath(): boolean {
    const stats = statSync(this.#anchoredPath, { throwIfNoEntry: false });
    return stats?.ino === this.#stats.ino && stats.dev === this.#stats.dev;
  }

  /** Closes the descriptors that are idle now, and the others when their reads end. */
  close(): void {
    this.#closed = true;
    this.#descriptors.slice().forEach(closeIfIdle);
  }

  #isSame(stats: Stats): boolean {
    return stats.dev === this.#stats.dev && stats.ino === this.#stats.ino && this.#isUnchanged(stats);
  }

  /** An open descriptor cannot lead to another file, though Windows may number it anew once it is moved or deleted. */
  #isUnchanged({ size, mtimeMs }: Stats): boolean {
    return size === this.#stats.size && mtimeMs === this.#stats.mtimeMs;
  }

  #progress(count: number): number {
    if (count === 0) throw this.changed();
    return count;
  }

  changed(): TensorfileError {
    return explain("read", changedSinceOpening(), this.path);
  }
}

/** The `stamp` of the file that `path` leads to, if there is one. */
export function stampAt(path: string): string | undefined {
  const stats = statSync(path, { throwIfNoEntry: false });
  return stats && stampOf(stats);
}

/** Calls `use` with the file at `path`, and closes it. */
export function withFile<T>(path: string, use: (file: OpenFile) => T): T {
  const file = new OpenFile(path);
  try {
    return use(file);
  } finally {
    file.close();
  }
}

/** All of a file, or `undefined` if it is longer than `maxBytes`. */
export function readWhole(path: string, maxBytes: number): Uint8Array | undefined {
  return withFile(path, (file) => file.whole(maxBytes));
}

/** The first bytes of a file, with one character each. Empty if it cannot be read. */
export function headAt(path: string): string {
  try {
    return withFile(path, (file) => String.fromCharCode(...file.start(Math.min(SNIFF_BYTES, file.byteLength))));
  } catch {
    return "";
  }
}

function openWithStats(path: string, direct: boolean): { fd: number; stats: Stats } {
  // Without O_NONBLOCK, opening a named pipe would wait for ever.
  const fd = openSync(path, constants.O_RDONLY | constants.O_NONBLOCK | (direct ? constants.O_DIRECT : 0));
  try {
    return { fd, stats: fstatSync(fd) };
  } catch (error) {
    closeSync(fd);
    throw error;
  }
}

/** Calls `read` or `write` of `node:fs`, and gives the number of bytes that it has moved. */
export function onThread(
  call: typeof read | typeof write,
  fd: number,
  bytes: Uint8Array,
  byteOffset: number,
): Promise<number> {
  return new Promise((resolve, reject) =>
    (call as typeof read)(
      fd,
      bytes,
      0,
      bytes.length,
      byteOffset,
      (error, count) => error ? reject(error) : resolve(count),
    )
  );
}
