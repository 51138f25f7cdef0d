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
  /** What messages call a path. */
  nameOf(path: string): string;
  /** The path of the relative path `name` in `folder`. */
  within(folder: string, name: string): string;
  folderOf(path: string): string;
  /** The names in a folder that are not hidden. If some are the usual names of a model, the rest may be left out. */
  list(folder: string): Awaitable<{ files: string[]; folders: string[] }>;
  /** Reads and checks an index. */
  openIndex(path: string): Awaitable<Index>;
  /** The shards that the index at `path` names: none if it is absent, forbidden or no index. */
  shardsNamedBy(path: string): Awaitable<readonly string[]>;
  /** Lists a file, whose header may take about `headerBytes`. Throws `file-not-found` if it is not there. */
  open<More>(path: string, reader: Reader<More>, headerBytes?: number): Awaitable<Listing & More>;
}
