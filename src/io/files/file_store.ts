import { allocate, mapFile, maxMappedBytes } from "../../../ffi/mapping.ts";
import type { Entry } from "../../format/entries.ts";
import { explain } from "../../format/errors.ts";
import { type Header, readHeader } from "../../format/header_reader.ts";
import { quote } from "../../format/text.ts";
import { allocateFor, tooLarge } from "../../model/read.ts";
import type { Store } from "../../model/source.ts";
import { OpenFile } from "./open_file.ts";

/** Just under Bun's limit on a buffer. Each window costs Deno a full collection, so they are as large as can be. */
const WINDOW_BYTES = 2 ** 32 - 2 ** 22;
/** No disk or cache takes in a rewritten file faster than this. */
const REWRITE_BYTES_PER_MS = 2e7;

/** Whole neighbouring tensors that are mapped together. */
interface Window {
  readonly byteOffset: number;
  byteLength: number;
  /** `null` once mapping has failed. */
  bytes?: Uint8Array | null;
}

/** How to open a file. */
export interface StoreOptions {
  readonly mmap: boolean;
  /** Another way to read the header, for mending one. */
  readonly read?: (file: OpenFile, store: Store) => Header<Store>;
}

/** One safetensors file on disk. */
export class FileStore implements Store {
  readonly path: string;
  readonly source: OpenFile;
  readonly header: Header<Store>;
  readonly #mmap: boolean;
  #windows: Window[] | undefined;
  #verifiedUntil = 0;

  /** Reads and checks the header, and nothing else. */
  constructor(path: string, { mmap, read = readHeader }: StoreOptions) {
    this.path = path;
    this.#mmap = mmap;
    this.source = new OpenFile(path);
    try {
      this.header = read(this.source, this);
      this.source.forgetStart();
    } catch (error) {
      this.source.close();
      throw explain(`open ${quote(path)}`, error);
    }
  }

  bytesOf({ name, byteOffset, byteLength }: Entry<Store>): Uint8Array {
    if (byteLength === 0) return new Uint8Array();
    const limit = this.#mmap ? maxMappedBytes() : undefined;
    if (limit !== undefined) {
      if (byteLength > limit) throw tooLarge(name, byteLength);
      const window = this.#windowAt(byteOffset), start = byteOffset - window.byteOffset;
      const mapped = this.#map(window);
      if (mapped && start + byteLength <= mapped.length) {
        return new Uint8Array(mapped.buffer, mapped.byteOffset + start, byteLength);
      }
    }
    const bytes = allocateFor({ allocate }, name, byteLength);
    this.source.readIntoSync(bytes, byteOffset);
    this.source.verify();
    return bytes;
  }

  close(): void {
    this.#windows = undefined;
    this.source.close();
  }

  #map(window: Window): Uint8Array | null {
    const file = this.source;
    // A length of 0 means that the buffer was transferred, which Bun's byte streams can do.
    if (window.bytes === undefined || window.bytes?.length === 0) {
      file.verify();
      window.bytes = file.withDescriptor((fd) => mapFile(fd, window.byteOffset, window.byteLength)) ?? null;
    } else if (window.bytes && performance.now() > this.#verifiedUntil) {
      // A mapping shows a rewrite in place. Looking for one costs more than a view, so it is not done more often than
      // a rewrite could happen.
      file.verifyInPlace();
    } else {
      return window.bytes;
    }
    this.#verifiedUntil = performance.now() + Math.min(1, file.byteLength / REWRITE_BYTES_PER_MS);
    return window.bytes;
  }

  #windowAt(byteOffset: number): Window {
    const windows = this.#windows ??= cutWindows(this.header, this.source.byteLength);
    let low = 0;
    for (let high = windows.length - 1; low < high;) {
      const middle = Math.ceil((low + high) / 2);
      if (windows[middle].byteOffset <= byteOffset) low = middle;
      else high = middle - 1;
    }
    return windows[low];
  }
}

function cutWindows({ entries, dataOffset }: Header<Store>, fileByteLength: number): Window[] {
  if (fileByteLength <= WINDOW_BYTES) return [{ byteOffset: dataOffset, byteLength: fileByteLength - dataOffset }];
  const ordered = [...entries.values()].filter(({ byteLength }) => byteLength > 0).sort((a, b) =>
    a.byteOffset - b.byteOffset
  );
  const windows: Window[] = [];
  let last: Window | undefined;
  for (const { byteOffset, byteLength } of ordered) {
    // A checkpoint's tensors can overlap, or have gaps between them.
    const reach = last ? Math.max(last.byteLength, byteOffset + byteLength - last.byteOffset) : Infinity;
    if (last && (reach <= WINDOW_BYTES || byteOffset === last.byteOffset)) last.byteLength = reach;
    else windows.push(last = { byteOffset, byteLength });
  }
  return windows;
}
