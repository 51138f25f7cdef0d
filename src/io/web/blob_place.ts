import { type ByteSource, changedSinceOpening } from "../../engine/source.ts";
import { explain, Fault, UsageError } from "../../format/errors.ts";
import { compareUtf8, quote } from "../../format/text.ts";
import { type Listing, listWith, type Reader } from "../../listing/listing.ts";
import { cannotWait, readDistant } from "./distant.ts";
import { DistantPlace, namesIn } from "./distant_place.ts";

const FIRST_READ_BYTES = 2 ** 15;

/** One file, or the files of a folder. Each has the path that it is paired with, or else that of the `File`. */
export type Blobs = Blob | Iterable<Blob | readonly [path: string, blob: Blob]>;

/** `blobs` with their paths. A blob that is no `File` has the path `""`. */
export function pathsOf(blobs: Blobs): [path: string, blob: Blob][] {
  const given = blobs instanceof Blob || !(Symbol.iterator in Object(blobs)) ? [blobs] : [...blobs];
  const all = given.map((item) => {
    const { webkitRelativePath, name } = Object(item) as { webkitRelativePath?: string; name?: string };
    return (Array.isArray(item) ? item : [webkitRelativePath || name || "", item]) as [string, Blob];
  });
  if (all.length > 0 && all.every(([path, blob]) => typeof path === "string" && blob instanceof Blob)) return all;
  throw new UsageError("Give one Blob or more. Bytes go in as new Blob([bytes]).");
}

/** What messages call a blob. */
export function subjectOf(path: string): { label: string; path?: string } {
  return path ? { label: quote(path), path } : { label: "the blob" };
}

async function readBlob(blob: Blob, path: string, [start, end]: [number, number]): Promise<Uint8Array> {
  const bytes = new Uint8Array(await blob.slice(start, end).arrayBuffer().catch(() => new ArrayBuffer(0)));
  if (bytes.length === Math.min(end, blob.size) - start) return bytes;
  throw explain("read", changedSinceOpening(), subjectOf(path));
}

/** Runs `reader` on a blob. `signal` is aborted when the opening ends. */
export async function listBlob<More>(
  [path, blob]: readonly [string, Blob],
  reader: Reader<More>,
  signal?: AbortSignal,
): Promise<Listing & More> {
  const source: ByteSource = {
    byteLength: blob.size,
    fetching: { maxGapBytes: 2 ** 16, asyncOnly: true },
    async readInto(target, at, signal) {
      signal?.throwIfAborted();
      target.set(await readBlob(blob, path, [at, at + target.length]));
    },
    readIntoSync: cannotWait,
  };
  try {
    return await readDistant(
      { ...source, start: (end) => readBlob(blob, path, [0, end]) },
      (file) => listWith(reader, file, { path: path || undefined, source }),
      { firstBytes: FIRST_READ_BYTES, signal, isReadable: true },
    );
  } catch (error) {
    throw explain("open", error, subjectOf(path));
  }
}

/** Files that were dropped on a page, or picked. */
export class BlobPlace extends DistantPlace {
  readonly blobs: Map<string, Blob> = new Map();

  constructor(blobs: Blobs, signal: AbortSignal | undefined) {
    super(signal);
    for (const [given, blob] of pathsOf(blobs).sort(([a], [b]) => compareUtf8(a, b))) {
      const path = this.within("", given);
      if (this.blobs.size < this.blobs.set(path, blob).size) continue;
      if (path === "") throw new UsageError("Several blobs need names: give Files, or pairs of a path and a Blob.");
      throw explain("open", new Fault("ambiguous-folder", `two of them are called ${quote(path)}.`), this.nameOf(""));
    }
  }

  nameOf(path: string): string {
    return path || (this.blobs.has("") ? "blob" : "the files");
  }

  addressOf(): undefined {
    return undefined;
  }

  isFolder(path: string): boolean {
    return !this.blobs.has(path);
  }

  list(folder: string): { files: string[]; folders: string[] } {
    return namesIn(folder, this.blobs.keys());
  }

  async open<More>(path: string, reader: Reader<More>): Promise<Listing & More> {
    return await listBlob([path, this.#blobAt(path)], reader, this.signal);
  }

  async readSmall(path: string, maxBytes: number): Promise<Uint8Array | undefined> {
    const blob = this.#blobAt(path);
    return blob.size > maxBytes ? undefined : await readBlob(blob, path, [0, blob.size]);
  }

  #blobAt(path: string): Blob {
    this.signal.throwIfAborted();
    const blob = this.blobs.get(path);
    if (blob) return blob;
    throw explain("open", new Fault("file-not-found", "it is not among the files."), path);
  }
}
