// Listing a file whose bytes must be waited for.
import type { ByteSource } from "../../engine/source.ts";
import { runAsync } from "../../engine/steps.ts";
import type { Candidate } from "../../format/header_reader.ts";
import { type AsyncFile, NotFetched, Preview, retryUntilFetched } from "../../formats/preview.ts";

/** A file on the web, a blob or a stream. Its `byteLength` is infinite while it is not known. */
export interface Distant extends AsyncFile {
  /** Its first bytes: fewer than `byteLength` only if it has no more. */
  start(byteLength: number): Promise<Uint8Array>;
}

/** How to list it. */
export interface DistantOptions {
  /** What to fetch before the reader first runs. */
  readonly firstBytes: number;
  /** Is aborted when the opening ends. */
  readonly signal?: AbortSignal;
  /** Whether a checkpoint's tensors are going to be read. Finding out where they are takes more requests. */
  readonly isReadable?: boolean;
}

/** Runs a synchronous reader on the start of `file`, and again each time that it asks for other bytes. */
export async function readDistant<T>(
  file: Distant,
  read: (file: Candidate & ByteSource) => T,
  { firstBytes, signal, isReadable }: DistantOptions,
): Promise<T> {
  const preview = new Preview(file, signal);
  const { source } = preview;
  let first: Uint8Array;
  let byteLength: number;
  async function fetchStart(end: number): Promise<void> {
    first = await file.start(end);
    preview.setStart(first);
    byteLength = first.length < end ? first.length : file.byteLength;
  }
  function start(end: number): Uint8Array {
    if (end > first.length) throw new NotFetched(() => fetchStart(end));
    return first.subarray(0, end);
  }
  function readIntoSync(target: Uint8Array, byteOffset: number): void {
    if (byteOffset === 0) target.set(start(target.length));
    else source.readIntoSync(target, byteOffset);
  }
  await fetchStart(firstBytes);
  return await runAsync(retryUntilFetched(() => {
    return read({ ...isReadable ? source : { isListingOnly: true }, byteLength, start, readIntoSync });
  }));
}

/** For the synchronous reads that a distant source does not have. */
export function cannotWait(): never {
  throw new TypeError("A remote model cannot be read synchronously. Use read(), or save().");
}
