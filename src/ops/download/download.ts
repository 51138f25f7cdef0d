// One model from the Hub, with its companions, to the cache or to a folder.

import { JOB_OPTIONS, type JobOptions } from "../../engine/job_options.ts";
import { Limiter, settleAll } from "../../engine/limiter.ts";
import { runAsync } from "../../engine/steps.ts";
import { explain, Fault, UsageError } from "../../format/errors.ts";
import { checkOptions, type Known } from "../../format/options.ts";
import { sumOf } from "../../format/shape.ts";
import { quote } from "../../format/text.ts";
import { FORMATS } from "../../formats/table.ts";
import { nameChecker } from "../../io/files/file_names.ts";
import { toPath, within } from "../../io/files/paths.ts";
import { systemError } from "../../io/files/system_error.ts";
import { describeHubFile, type HubFile, sizeOnHub } from "../../io/hub/describe.ts";
import { siteOf } from "../../io/web/address.ts";
import type { ClientOptions } from "../../io/web/client.ts";
import { badAnswer } from "../../io/web/failures.ts";
import { WebPlace } from "../../io/web/place.ts";
import { RemoteFile } from "../../io/web/remote_file.ts";
import type { Site } from "../../io/web/site.ts";
import { readSmallFile } from "../../io/web/small_file.ts";
import type { LeftBehind } from "../../model/home.ts";
import { filesOf } from "../../open/files_of.ts";
import { locateOnSite } from "../../open/web.ts";
import { MAX_CONFIG_BYTES } from "../../quantized/settings.ts";
import { modulesIn, sortCompanions } from "../../write/folder/companions.ts";
import { cacheStore } from "./cache_store.ts";
import { folderStore } from "./folder_store.ts";
import type { Store } from "./store.ts";

/** Options of {@linkcode download}. */
export interface DownloadOptions extends ClientOptions, JobOptions {
  /** Takes the weights of this variant, such as `fp16`. */
  readonly variant?: string;
  /** A folder for the files, instead of the Hub's cache. */
  readonly folder?: string | URL;
  /**
   * With `false`, a file in that folder that differs from the Hub's, or an old model there, is the error
   * `output-exists`.
   */
  readonly overwrite?: boolean;
}

/** What `download` has put on the disk. */
export interface Downloaded {
  /** The model's folder, or its file if the address named one. */
  readonly path: string;
  /** The commit that the files are of. */
  readonly commit: string;
  /** Their paths in the repository. */
  readonly files: readonly string[];
  /** Their size. */
  readonly byteLength: number;
  /** How much of that was fetched now. */
  readonly fetchedBytes: number;
  /** The paths of the files that were deleted: what was left of an old model, and partial files of earlier downloads. */
  readonly removed: readonly string[];
  /** What was not taken, such as the same weights in other formats. */
  readonly leftBehind: readonly LeftBehind[];
  /** Sentences on what else a user should know. */
  readonly notes: readonly string[];
}

/** How many small requests are under way at once. */
const SMALL_REQUESTS = 8;
/** Larger files share the connections, each of which holds a piece in memory. */
const SMALL_BYTES = 2 ** 21;
const LARGE_FILES = 4;
const CONNECTIONS = 8;

const DOWNLOAD_OPTIONS: Known<DownloadOptions> = {
  ...JOB_OPTIONS,
  headers: true,
  fetch: true,
  retries: true,
  stallMs: true,
  variant: true,
  folder: true,
  overwrite: true,
};

/**
 * Fetches the model at `hf://owner/repo[@revision][/path]` with its configuration, tokenizer and card, and checks the
 * Hub's hashes. A download that was cut short goes on where it stopped. In the cache, `huggingface_hub` finds the files.
 *
 * ```ts
 * import { open } from "@tensorfile/tensorfile";
 *
 * await download("hf://openai-community/gpt2");
 * using model = open("hf://openai-community/gpt2");
 * ```
 */
export async function download(address: string | URL, options: DownloadOptions = {}): Promise<Downloaded> {
  checkOptions("download()", options, DOWNLOAD_OPTIONS);
  const site = siteOf(address, options);
  const { hub, path } = site;
  const { signal, overwrite = true } = options;
  if (!hub) throw new UsageError(`${quote(site.nameOf(path))} is not on the Hub. Give hf://owner/repo.`);
  try {
    const { isFolder, paths, all, ...about } = await choose(site, options);
    const commit = hub.commit();
    if (commit === undefined) throw badAnswer(site.nameOf(path), "the server names no commit");
    checkNames(paths);
    const prefix = isFolder ? path && `${path}/` : path.replace(/[^/]*$/, "");
    const describe = (other: string): Promise<HubFile | undefined> =>
      all.includes(other) ? describeHubFile(site, other, signal) : Promise.resolve(undefined);
    const store = options.folder === undefined
      ? cacheStore(hub.address, commit)
      : await folderStore(toPath(options.folder), {
        prefix,
        paths,
        isWholeModel: isFolder,
        overwrite,
        signal,
        describe,
      });
    const amounts = await fetchAll(paths, { site, store }, { signal, onProgress: options.onProgress });
    const notes = [...about.notes, ...store.notes ?? []];
    const inner = options.folder === undefined ? path : path.slice(prefix.length);
    return { path: inner ? within(store.root, inner) : store.root, commit, files: paths, ...amounts, ...about, notes };
  } catch (error) {
    throw explain("download", error, site.nameOf(path));
  }
}

function checkNames(paths: readonly string[]): void {
  const whyUnfit = nameChecker();
  for (const path of paths) {
    const reason = whyUnfit(path);
    if (reason) throw new Fault("io-error", `its file ${quote(path)} has ${reason}.`);
  }
}

/** The files of the model, and for a folder its companions. */
async function choose(
  site: Site,
  { variant, signal }: DownloadOptions,
): Promise<Pick<Downloaded, "leftBehind" | "notes"> & { paths: string[]; all: readonly string[]; isFolder: boolean }> {
  using place = new WebPlace(site, signal);
  const all = await place.listAll() ?? [];
  const located = await locateOnSite(place, { formats: FORMATS, variant });
  const isFolder = located.folder !== undefined;
  const own = await runAsync(filesOf(place, located, FORMATS));
  const { notes } = located;
  const prefix = site.path && `${site.path}/`;
  if (!isFolder) return { paths: own, all, isFolder, leftBehind: [], notes };
  const modules = all.includes(`${prefix}modules.json`) &&
    await readSmallFile(new RemoteFile(site, `${prefix}modules.json`, signal), MAX_CONFIG_BYTES);
  const limiter = new Limiter(() => SMALL_REQUESTS);
  const sizeOf = (path: string): Promise<number> => limiter.run(() => sizeOnHub(site, path, signal));
  let total: Promise<number> | undefined;
  function totalBytes(): Promise<number> {
    total ??= Promise.all(own.map(sizeOf)).then(sumOf);
    return total;
  }
  const { taken, left } = await sortCompanions(
    all.filter((path) => path.startsWith(prefix)).map((path) => ({
      name: path.slice(prefix.length),
      byteLength: () => sizeOf(path),
    })),
    {
      own: new Set(own.map((path) => path.slice(prefix.length))),
      folders: [...located.components?.keys() ?? [""]],
      byteLength: totalBytes,
      modules: modulesIn(new TextDecoder().decode(modules || undefined)),
      isCopy: true,
    },
  );
  return { paths: [...own, ...taken.map(({ name }) => prefix + name)], all, isFolder, leftBehind: left, notes };
}

async function fetchAll(
  paths: readonly string[],
  { site, store }: { site: Site; store: Store },
  options: JobOptions,
): Promise<Pick<Downloaded, "byteLength" | "fetchedBytes" | "removed">> {
  const stop = new AbortController();
  const signal = AbortSignal.any([stop.signal, options.signal ?? stop.signal]);
  /** The first failure stops the others, and is thrown once they have all settled. */
  async function inParallel<T>(items: readonly T[], width: number, call: (item: T) => Promise<void>): Promise<void> {
    const limiter = new Limiter(() => width);
    await Promise.all(
      items.map((item) =>
        limiter.run(async () => signal.aborted || await call(item).catch((error) => stop.abort(error)))
      ),
    );
    signal.throwIfAborted();
  }
  const wanted: { path: string; file: HubFile }[] = [];
  let totalBytes = 0;
  let doneBytes = 0;
  let fetchedBytes = 0;
  try {
    await inParallel(paths, SMALL_REQUESTS, async (path) => {
      const known = store.sizeOf(path);
      const file = known === undefined ? await describeHubFile(site, path, signal) : undefined;
      totalBytes += known ?? file!.byteLength;
      if (file && !await store.has(path, file, signal)) wanted.push({ path, file });
      else doneBytes += known ?? file!.byteLength;
    });
    const onPiece = (byteLength: number, isFetched: boolean): void => {
      if (isFetched) fetchedBytes += byteLength;
      doneBytes = Math.min(totalBytes, doneBytes + byteLength);
      options.onProgress?.({ doneBytes, totalBytes });
    };
    const [large, small] = [true, false].map((isLarge) =>
      wanted.filter(({ file }) => file.byteLength > SMALL_BYTES === isLarge)
    );
    const connections = Math.floor(CONNECTIONS / Math.min(LARGE_FILES, large.length || 1));
    const add = ({ path, file }: typeof wanted[number]): Promise<void> =>
      store.add(path, file, { connections, signal, onPiece });
    await settleAll([inParallel(large, LARGE_FILES, add), inParallel(small, SMALL_REQUESTS, add)]);
    return { byteLength: totalBytes, fetchedBytes, removed: await store.publish() };
  } catch (error) {
    await store.pause();
    throw systemError("write", store.root, error);
  }
}
