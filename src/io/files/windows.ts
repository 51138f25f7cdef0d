import { mapFile, maxMappedBytes } from "../../../ffi/mapping.ts";
import { lastAtMost } from "../../engine/ranges.ts";
import type { Listing } from "../../listing/listing.ts";
import type { Stored } from "../../listing/part.ts";
import { tooLarge } from "../../listing/read.ts";
import { noteMapping } from "../../tensor/mappings.ts";
import type { OpenFile } from "./open_file.ts";

/** A mapping starts at a multiple of a page, and may be shifted to a huge page. This leaves room for both. */
const SLACK_BYTES = 2 ** 22;
/** No disk or cache takes in a rewritten file faster than this. */
const REWRITE_BYTES_PER_MS = 2e7;

/** Whole neighbouring tensors that are mapped together. */
interface Window {
  readonly byteOffset: number;
  byteLength: number;
  /** `null` once mapping has failed. */
  bytes?: Uint8Array | null;
}

/** The mapped parts of one file. */
export class Windows {
  readonly #file: OpenFile;
  readonly #mayMap: boolean;
  #windows: Window[] | undefined;
  #starts: number[] = [];
  #verifiedUntil = 0;

  constructor(file: OpenFile, mayMap: boolean) {
    this.#file = file;
    this.#mayMap = mayMap;
  }

  /** A view of a tensor's bytes, unless the file cannot be mapped. Throws a `Fault`. */
  view(stored: Stored): Uint8Array | undefined {
    if (!this.#mayMap) return undefined;
    const { byteOffset, byteLength } = stored;
    if (byteLength === 0) return new Uint8Array();
    const window = this.#windowOf(stored);
    // A length of 0 means that the buffer was transferred, which Bun's byte streams can do.
    const mapped = window.bytes?.length && performance.now() <= this.#verifiedUntil ? window.bytes : this.#map(window);
    const start = byteOffset - window.byteOffset;
    return mapped && start + byteLength <= mapped.length
      ? new Uint8Array(mapped.buffer, mapped.byteOffset + start, byteLength)
      : undefined;
  }

  /** Closes the file, and leaves the mappings to the tensors that use them. */
  close(): void {
    this.#windows = undefined;
    this.#file.close();
  }

  #windowOf({ name, byteOffset, byteLength, listing }: Stored): Window {
    const size = this.#file.byteLength;
    // V8 runs a full garbage collection for each large mapping, so windows are as large as a buffer can be.
    const windowBytes = (maxMappedBytes() ?? Infinity) - SLACK_BYTES;
    if (size <= windowBytes) {
      this.#windows ??= [{ byteOffset: listing.dataOffset, byteLength: size - listing.dataOffset }];
      return this.#windows[0];
    }
    if (byteLength > (maxMappedBytes() ?? Infinity)) throw tooLarge(name, byteLength);
    if (!this.#windows) {
      this.#windows = cutWindows(listing, windowBytes);
      this.#starts = this.#windows.map(({ byteOffset }) => byteOffset);
    }
    return this.#windows[lastAtMost(this.#starts, byteOffset)];
  }

  #map(window: Window): Uint8Array | null {
    const file = this.#file;
    if (window.bytes === null) return null;
    // A mapping shows a rewrite in place. Looking for one costs more than a view, so it is not done more often than a
    // rewrite could happen.
    if (window.bytes?.length) file.verifyInPlace();
    else {
      file.verify();
      window.bytes = file.withDescriptor((fd) => mapFile(fd, window.byteOffset, window.byteLength)) ?? null;
      if (window.bytes) noteMapping(window.bytes, file, window.byteOffset);
    }
    this.#verifiedUntil = performance.now() + Math.min(1, file.byteLength / REWRITE_BYTES_PER_MS);
    return window.bytes;
  }
}

function cutWindows({ entries }: Listing, windowBytes: number): Window[] {
  const ordered = [...entries.values()].filter(({ byteLength, expression }: Stored) => byteLength > 0 && !expression)
    .sort((a, b) => a.byteOffset - b.byteOffset);
  const windows: Window[] = [];
  for (const { byteOffset, byteLength } of ordered) {
    const last = windows.at(-1);
    // A checkpoint's tensors can overlap, or have gaps between them.
    const reach = last ? Math.max(last.byteLength, byteOffset + byteLength - last.byteOffset) : Infinity;
    if (last && (reach <= windowBytes || byteOffset === last.byteOffset)) last.byteLength = reach;
    else windows.push({ byteOffset, byteLength });
  }
  return windows;
}
