import { explain, Fault } from "../../format/errors.ts";
import { OTHER_WEIGHTS_NAME } from "../../format/file_kinds.ts";
import {
  INDEX_SUFFIX,
  isIndexPath,
  MAX_INDEX_BYTES,
  modelOfIndex,
  parseIndex,
  shardsOfIndex,
  USUAL_NAMES,
} from "../../format/shard_index.ts";
import { type Listing, listWith, type Reader } from "../../model/listing.ts";
import type { Index, Place } from "../../model/place.ts";
import { readDistant } from "./distant.ts";
import { RemoteError } from "./failures.ts";
import { RemoteFile } from "./remote_file.ts";
import type { Site } from "./site.ts";
import { readSmallFile, SMALL_FILE_BYTES } from "./small_file.ts";

/** Enough for the header of SDXL, and little next to a rank's share of any model. */
const FIRST_READ_BYTES = 2 ** 19, MAX_FIRST_READ_BYTES = 2 ** 20;
/** Other formats have their lists elsewhere, or say at the start how long they are. */
const FIRST_GLANCE_BYTES = 2 ** 15;
const USUAL_FILES = USUAL_NAMES.flatMap((name) => [name, name + INDEX_SUFFIX]);

/** The files of a site, for one opening. Disposing of it ends the requests that are still under way. */
export class WebPlace implements Place, Disposable {
  readonly width = 32;
  readonly #site: Site;
  readonly #stop = new AbortController();
  readonly #signal: AbortSignal;
  /** Files whose start came with the look for them, and is not fetched again. */
  readonly #probed = new Map<string, RemoteFile>();
  #allFiles: readonly string[] | undefined;

  constructor(site: Site, signal: AbortSignal | undefined) {
    this.#site = site;
    this.#signal = AbortSignal.any([this.#stop.signal, signal ?? this.#stop.signal]);
  }

  nameOf(path: string): string {
    return this.#site.nameOf(path);
  }

  within(folder: string, name: string): string {
    return [folder, ...name.split("/")].filter((step) => step !== "" && step !== ".").join("/");
  }

  folderOf(path: string): string {
    return path.split("/").slice(0, -1).join("/");
  }

  /** The usual names are tried first, since that also works on a server that cannot list. */
  async list(folder: string): Promise<{ files: string[]; folders: string[] }> {
    const usual = this.#allFiles ? [] : await this.#probe(folder), prefix = folder === "" ? "" : `${folder}/`;
    if (usual.length > 0) return { files: usual, folders: [] };
    this.#allFiles ??= await this.#site.list?.(this.#signal) ?? [];
    const below = this.#allFiles.filter((path) => path.startsWith(prefix)).map((path) =>
      path.slice(prefix.length).split("/")
    )
      .filter(([name]) => !name.startsWith("."));
    const namesOf = (
      isFile: boolean,
    ): string[] => [...new Set(below.filter(({ length }) => (length === 1) === isFile).map(([name]) => name))];
    return { files: namesOf(true), folders: namesOf(false) };
  }

  /** Asks the server for all its files now, so that `list` leaves none out. Gives `undefined` if it cannot tell. */
  async listAll(): Promise<readonly string[] | undefined> {
    return this.#allFiles ??= await this.#site.list?.(this.#signal);
  }

  /** Whether a listing has shown `path` to be a file. */
  isListedFile(path: string): boolean {
    return this.#allFiles?.includes(path) ?? false;
  }

  async openIndex(path: string): Promise<Index> {
    return { weightMap: parseIndex(await readSmallFile(this.#fileAt(path), MAX_INDEX_BYTES)) };
  }

  async shardsNamedBy(path: string): Promise<string[]> {
    try {
      return shardsOfIndex(await readSmallFile(this.#fileAt(path), MAX_INDEX_BYTES)).map((shard) =>
        this.within("", shard)
      );
    } catch (error) {
      if (error instanceof Fault || isRefusal(error)) return [];
      throw error;
    }
  }

  async open<More>(path: string, reader: Reader<More>, headerBytes?: number): Promise<Listing & More> {
    const source = this.#fileAt(path), usual = OTHER_WEIGHTS_NAME.test(path) ? FIRST_GLANCE_BYTES : FIRST_READ_BYTES;
    const firstBytes = Math.min(MAX_FIRST_READ_BYTES, headerBytes ?? usual);
    try {
      const listing = await readDistant(
        source,
        firstBytes,
        (file) => listWith(reader, file, { path: source.name, source }),
        this.#signal,
      );
      source.byteLength = listing.fileByteLength ?? source.byteLength;
      source.finishOpening(listing.dataOffset);
      return listing;
    } catch (error) {
      source.finishOpening();
      throw explain("open", error, source.name);
    }
  }

  [Symbol.dispose](): void {
    this.#stop.abort();
    for (const file of this.#probed.values()) file.finishOpening();
  }

  #fileAt(path: string): RemoteFile {
    const file = this.#probed.get(path) ?? new RemoteFile(this.#site, path, this.#signal);
    this.#probed.delete(path);
    return file;
  }

  /** The first usual name that is there, and those of its rivals. */
  async #probe(folder: string): Promise<string[]> {
    const isThere = (name: string, byteLength: number, isAbsence: (error: unknown) => boolean): Promise<boolean> => {
      const path = this.within(folder, name), file = this.#fileAt(path);
      this.#probed.set(path, file);
      return file.start(byteLength).then(() => true, (error) => isAbsence(error) ? false : Promise.reject(error));
    };
    for (const [i, name] of USUAL_FILES.entries()) {
      const byteLength = isIndexPath(name) ? SMALL_FILE_BYTES : FIRST_READ_BYTES;
      if (!await isThere(name, byteLength, (error) => error instanceof RemoteError && error.isAbsent)) continue;
      const others = USUAL_FILES.slice(i + 1).filter((other) => modelOfIndex(other) !== name);
      const found = await Promise.all(others.map((other) => isThere(other, 1, isRefusal)));
      return [name, ...others.filter((_, i) => found[i])];
    }
    return [];
  }
}

/** Whether a request was turned down for good. A store denies access to what is not there. */
export function isRefusal(error: unknown): boolean {
  return error instanceof RemoteError && error.code !== "network-error";
}
