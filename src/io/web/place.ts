import { explain } from "../../format/errors.ts";
import { OTHER_WEIGHTS_NAME } from "../../format/file_kinds.ts";
import { INDEX_SUFFIX, isIndexPath, modelOfIndex, USUAL_NAMES } from "../../format/shard_index.ts";
import { type Listing, listWith, type Reader } from "../../listing/listing.ts";
import { namesFile } from "./address.ts";
import { readDistant } from "./distant.ts";
import { DistantPlace, namesIn } from "./distant_place.ts";
import { RemoteError } from "./failures.ts";
import { RemoteFile } from "./remote_file.ts";
import type { Site, SiteOptions } from "./site.ts";
import { readSmallFile, SMALL_FILE_BYTES } from "./small_file.ts";

/** Enough for the header of SDXL, and little next to a rank's share of any model. */
const FIRST_READ_BYTES = 2 ** 19;
const MAX_FIRST_READ_BYTES = 2 ** 20;
/** Other formats have their lists elsewhere, or say at the start how long they are. */
const FIRST_GLANCE_BYTES = 2 ** 15;
const USUAL_FILES = USUAL_NAMES.flatMap((name) => [name, name + INDEX_SUFFIX]);

/** How a site's files are opened. */
export interface WebPlaceOptions {
  /** Whether checkpoints are only listed, which takes fewer requests. They are, by default. */
  readonly isListingOnly?: boolean;
  /** The options that the site was made with. */
  readonly webOptions?: SiteOptions;
}

/** The files of a site. */
export class WebPlace extends DistantPlace {
  readonly site: Site;
  readonly isListingOnly: boolean;
  readonly webOptions: SiteOptions | undefined;
  readonly #usualFiles = new Map<string, string[]>();
  /** Files whose start came with the look for them, and is not fetched again. */
  readonly #probed = new Map<string, RemoteFile>();
  #allFiles: readonly string[] | undefined;

  constructor(site: Site, signal: AbortSignal | undefined, { isListingOnly = true, webOptions }: WebPlaceOptions = {}) {
    super(signal);
    this.site = site;
    this.isListingOnly = isListingOnly;
    this.webOptions = webOptions;
  }

  nameOf(path: string): string {
    return this.site.nameOf(path);
  }

  /** On the Hub, that names the commit, since a branch may move. */
  addressOf(path: string): string {
    const { hub } = this.site;
    if (!hub) return this.nameOf(path);
    const { kind, repository, revision = "main" } = hub.address;
    return `hf://${kind}${repository}@${hub.commit() ?? encodeURIComponent(revision)}/${path}`;
  }

  /** Only the address that was given can be a folder's. */
  async isFolder(path: string): Promise<boolean> {
    if (namesFile(this.site)) return false;
    await this.list(path);
    return !this.#allFiles?.includes(path);
  }

  /** The usual names are tried first, since that also works on a server that cannot list. */
  async list(folder: string): Promise<{ files: string[]; folders: string[] }> {
    if (!this.#allFiles) {
      const usual = this.#usualFiles.get(folder) ?? await this.#probe(folder);
      this.#usualFiles.set(folder, usual);
      if (usual.length > 0) return { files: usual, folders: [] };
    }
    return namesIn(folder, await this.listAll() ?? []);
  }

  /** Asks the server for all its files now, so that `list` leaves none out. Gives `undefined` if it cannot tell. */
  async listAll(): Promise<readonly string[] | undefined> {
    this.#allFiles ??= await this.site.list?.(this.signal);
    return this.#allFiles;
  }

  readSmall(path: string, maxBytes: number): Promise<Uint8Array | undefined> {
    return readSmallFile(this.#fileAt(path), maxBytes);
  }

  async open<More>(path: string, reader: Reader<More>, headerBytes?: number): Promise<Listing & More> {
    const source = this.#fileAt(path);
    const usual = OTHER_WEIGHTS_NAME.test(path) ? FIRST_GLANCE_BYTES : FIRST_READ_BYTES;
    const firstBytes = Math.min(MAX_FIRST_READ_BYTES, headerBytes ?? usual);
    try {
      const listing = await readDistant(
        source,
        (file) => listWith(reader, file, { path: source.name, source }),
        { firstBytes, signal: this.signal, isReadable: !this.isListingOnly },
      );
      source.byteLength = listing.fileByteLength ?? source.byteLength;
      source.finishOpening(listing.dataOffset);
      return listing;
    } catch (error) {
      source.finishOpening();
      throw explain("open", error, source.name);
    }
  }

  override [Symbol.dispose](): void {
    super[Symbol.dispose]();
    for (const file of this.#probed.values()) file.finishOpening();
  }

  #fileAt(path: string): RemoteFile {
    const file = this.#probed.get(path) ?? new RemoteFile(this.site, path, this.signal);
    this.#probed.delete(path);
    return file;
  }

  /** The first usual name that is there, and those of its rivals. The likeliest is asked for alone, and then all others. */
  async #probe(folder: string): Promise<string[]> {
    const ask = (name: string, isRival: boolean): Promise<unknown> => {
      const path = this.within(folder, name);
      const file = this.#fileAt(path);
      this.#probed.set(path, file);
      const byteLength = isIndexPath(name) ? SMALL_FILE_BYTES : FIRST_READ_BYTES;
      return file.start(isRival ? 1 : byteLength).then(() => undefined, (error) => error);
    };
    const found: string[] = [];
    const isHidden = (name: string): boolean => found.includes(modelOfIndex(name)!);
    for (const round of [USUAL_FILES.slice(0, 1), USUAL_FILES.slice(1)]) {
      const names = round.filter((name) => !isHidden(name));
      const failures = await Promise.all(names.map((name) => ask(name, found.length > 0)));
      for (const [i, failure] of failures.entries()) {
        if (isHidden(names[i])) continue;
        if (failure === undefined) found.push(names[i]);
        else if (!(found.length > 0 ? isRefusal(failure) : failure instanceof RemoteError && failure.isAbsent)) {
          throw failure;
        }
      }
    }
    return found;
  }
}

/** Whether a request was turned down for good. A store denies access to what is not there. */
export function isRefusal(error: unknown): boolean {
  return error instanceof RemoteError && error.code !== "network-error";
}
