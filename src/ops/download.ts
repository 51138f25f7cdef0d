// For jobs that need whole files on a disk: those that read a pickle, a damaged file, or every file of a delivery.
import { mkdirSync, mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { dirname, join } from "node:path";
import { systemError } from "../io/files/system_error.ts";
import { explain, TensorfileError } from "../format/errors.ts";
import { isIndexPath, staysInside } from "../format/shard_index.ts";
import { quote } from "../format/text.ts";
import type { JobOptions } from "../model/execution.ts";
import { pathOfShard, readIndex } from "../io/web/open.ts";
import { type Place, placeOf } from "../io/web/place.ts";
import { RemoteFile } from "../io/web/remote_file.ts";
import { Transfer } from "../io/web/transfer.ts";

/** Files in a temporary folder, which disposing of it deletes. */
export interface Download extends Disposable {
  /** The local file or folder that stands for the URL. */
  readonly path: string;
  /** `text` with the URL in place of the temporary folder. */
  rename(text: string): string;
}

/** Options of {@linkcode download}. */
export interface DownloadOptions extends JobOptions {
  /** Which files to take of a folder on the Hub, by their paths in it. */
  readonly wanted: (path: string) => boolean;
}

const BUFFER_BYTES = 2 ** 22;

/** Downloads a file, an index with its shards, or a folder on the Hub. */
export async function downloadFiles(url: string, options: DownloadOptions): Promise<Download> {
  const place = placeOf(url, {}), folder = temporaryFolder();
  const remove = (): void => rmSync(folder, { recursive: true, force: true });
  try {
    for (const path of await pathsOf(place, options)) await fetchFile(place, path, { ...options, folder });
  } catch (error) {
    remove();
    throw explain(`download ${quote(place.nameOf(place.path))}`, error);
  }
  const root = place.nameOf("").replace(/\/$/, "");
  return {
    path: join(folder, place.path),
    rename: (text) => text.replaceAll(folder, () => root),
    [Symbol.dispose]: remove,
  };
}

function temporaryFolder(): string {
  try {
    return mkdtempSync(join(tmpdir(), "tensorfile-"));
  } catch (error) {
    throw systemError("make", "a temporary folder", error);
  }
}

async function pathsOf(place: Place, { wanted, signal }: DownloadOptions): Promise<string[]> {
  const { path } = place, prefix = path === "" ? "" : `${path}/`, files = await place.list?.(signal);
  const paths = !files || files.includes(path)
    ? [
      path,
      ...isIndexPath(path)
        ? Array.from((await readIndex(place, path, signal)).values(), (shard) => pathOfShard(path, shard))
        : [],
    ]
    : files.filter((file) => file.startsWith(prefix) && wanted(file.slice(prefix.length)));
  if (paths.length > 0 && paths.every(staysInside)) return [...new Set(paths)];
  throw new TensorfileError(
    "file-not-found",
    `Cannot download ${quote(place.nameOf(path))}: it names no file to read.`,
  );
}

async function fetchFile(place: Place, path: string, options: JobOptions & { folder: string }): Promise<void> {
  const file = new RemoteFile(place, path),
    transfer = new Transfer(file, options.signal),
    target = join(options.folder, path);
  const buffer = new Uint8Array(BUFFER_BYTES);
  const known = (): number => Number.isFinite(file.byteLength) ? file.byteLength : 0;
  try {
    mkdirSync(dirname(target), { recursive: true });
    for (let doneBytes = 0, count = buffer.length; count === buffer.length; transfer.reach = known()) {
      count = await transfer.read(buffer, doneBytes);
      writeFileSync(target, buffer.subarray(0, count), { flag: "a" });
      doneBytes += count;
      if (known() > 0) options.onProgress?.({ doneBytes, totalBytes: known() });
    }
  } catch (error) {
    throw systemError("write", target, error);
  } finally {
    transfer.close();
  }
}
