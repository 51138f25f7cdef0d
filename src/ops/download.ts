// For jobs that need whole files on a disk: those that read a pickle, a damaged file, or every file of a delivery.
import { mkdirSync, mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { dirname, join } from "node:path";
import type { JobOptions } from "../engine/job_options.ts";
import { explain, Fault } from "../format/errors.ts";
import { isIndexPath, staysInside } from "../format/shard_index.ts";
import { systemError } from "../io/files/system_error.ts";
import { siteOf } from "../io/web/address.ts";
import { WebPlace } from "../io/web/place.ts";
import { RemoteFile } from "../io/web/remote_file.ts";
import type { Site } from "../io/web/site.ts";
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
  const site = siteOf(url, {}), folder = temporaryFolder();
  const remove = (): void => rmSync(folder, { recursive: true, force: true });
  try {
    for (const path of await pathsOf(site, options)) await fetchFile(site, path, { ...options, folder });
  } catch (error) {
    remove();
    throw explain("download", error, site.nameOf(site.path));
  }
  const root = site.nameOf("").replace(/\/$/, "");
  return {
    path: join(folder, site.path),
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

async function pathsOf(site: Site, { wanted, signal }: DownloadOptions): Promise<string[]> {
  const { path } = site, prefix = path === "" ? "" : `${path}/`, files = await site.list?.(signal);
  using place = new WebPlace(site, signal);
  const isFile = !files || files.includes(path),
    index = isFile && isIndexPath(path) ? await place.openIndex(path) : undefined;
  const paths = isFile
    ? [path, ...Array.from(index?.weightMap.values() ?? [], (shard) => place.within(place.folderOf(path), shard))]
    : files.filter((file) => file.startsWith(prefix) && wanted(file.slice(prefix.length)));
  if (paths.length > 0 && paths.every(staysInside)) return [...new Set(paths)];
  throw new Fault("file-not-found", "it names no file to read.");
}

async function fetchFile(site: Site, path: string, options: JobOptions & { folder: string }): Promise<void> {
  const file = new RemoteFile(site, path),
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
