// Where models lie. The rules for folders and shards are written once, as steps, for a disk and for the web.
import type { Awaitable } from "../engine/steps.ts";
import type { Listing, Reader } from "../listing/listing.ts";

/** The file that says which shard holds each tensor. */
export interface Index {
  readonly weightMap: ReadonlyMap<string, string>;
  /** Whether it is still the file at its path. */
  isCurrent?(): boolean;
  close?(): void;
}

/** Lists names and opens files. Each place has its own way to spell a path. */
export interface Place {
  /** How many files it opens at once. */
  readonly width: number;
  /** Whether it is a disk, whose files can be read at any time without waiting. */
  readonly isLocal: boolean;
  /** Whether checkpoints are only listed there, so that their tensors cannot be read. */
  readonly isListingOnly?: boolean;
  /** Is aborted when the opening ends. */
  readonly signal?: AbortSignal;
  /** The options that a request for one of its files needs. */
  readonly webOptions?: object;
  /** What messages call a path. */
  nameOf(path: string): string;
  /** The path of the relative path `name` in `folder`. */
  within(folder: string, name: string): string;
  folderOf(path: string): string;
  /** The path from `folder` to `path`, which is in it, with `/` between the steps. */
  relative(folder: string, path: string): string;
  /** A full path or a URL by which a file or a folder can be found later, if there is one. */
  addressOf(path: string): string | undefined;
  isFolder(path: string): Awaitable<boolean>;
  /** The names in a folder that are not hidden. If some are the usual names of a model, the rest may be left out. */
  list(folder: string): Awaitable<{ files: string[]; folders: string[] }>;
  /** All of a file, or `undefined` if it is longer than `maxBytes`. */
  readSmall(path: string, maxBytes: number): Awaitable<Uint8Array | undefined>;
  /** Reads and checks an index. */
  openIndex(path: string): Awaitable<Index>;
  /** The shards that the index at `path` names: none if it is absent, forbidden or no index. */
  shardsNamedBy(path: string): Awaitable<readonly string[]>;
  /** Lists a file, whose header may take about `headerBytes`. Throws `file-not-found` if it is not there. */
  open<More>(path: string, reader: Reader<More>, headerBytes?: number): Awaitable<Listing & More>;
  /** The same on a copy of the whole file, where that suits formats other than safetensors better. */
  openCopy?<More>(path: string, reader: Reader<More>): Awaitable<Listing & More>;
  /** Whether links take `path`, which the file `owner` names, out of the folder of that file. */
  leadsOut?(path: string, owner: string): boolean;
}
