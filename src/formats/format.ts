// What a row of the table of formats says.
import type { Header } from "../format/header_reader.ts";
import type { Listing } from "../listing/listing.ts";
import type { Container } from "./container.ts";
import type { Extent } from "./extent.ts";
import type { FileSet } from "./file_set.ts";
import type { PickleUsage } from "./pytorch/pickle.ts";

/** What loading a file takes. `document` is a configuration, a vocabulary, a text or a picture. */
export type Need = "tensor-data" | "weights-only" | "pickle" | "code" | "unknown" | "document";

/** What a loader must do with a file. */
export interface LoaderNeed {
  /** What loading it takes. */
  readonly need: Need;
  /** Why, in a few words. */
  readonly detail: string;
}

/** What is at hand while a file is listed. */
export interface ListContext {
  /** What the entries of a safetensors header refer to. */
  readonly listing: Listing;
  /** Collects what pickles use, for an audit. */
  readonly usage?: PickleUsage;
}

/** A format whose files can be opened one by one. */
export interface FileFormat {
  readonly kind: "file";
  /** What a file of it is. It completes "it is". */
  readonly name: string;
  /** The endings by which its files are found in a folder. A file that is named may have any. */
  readonly extensions: readonly string[];
  /** The files that loaders look for unless they are told otherwise. */
  readonly usualNames?: readonly string[];
  /** The folders below a model's own in which it is usually put. */
  readonly usualFolders?: readonly string[];
  /** The files of a folder compete only with those of the same tier. The tier that comes first in the table wins. */
  readonly tier: string;
  /** Whether it names tensors in a way of its own, so that the `config.json` beside it does not fit a copy of them. */
  readonly hasOwnNames?: boolean;
  /** Whether a file may leave the data of its tensors to other files. */
  readonly hasDataFiles?: boolean;
  /** For a model that is split over several files: their format, and their names given one of them. */
  readonly split?: FileSet;
  /** Whether a file is of this format. `head` is its start, with one character per byte. */
  sniff(head: string, path: string): boolean;
  /** Lists a file without reading its tensors. Throws a `Fault`. */
  list(file: Extent, context: ListContext): Header<Listing> | Container;
  /** What a loader must do with a file that has been listed. */
  loaderNeed(container: Container, usage: PickleUsage): LoaderNeed;
}

/** A format that is recognised, so that an error can name it, and not read. */
export interface UnreadFormat extends Pick<FileFormat, "name" | "sniff"> {
  readonly kind: "unread";
  /** What to do about it, as a sentence without its full stop. */
  readonly advice?: string;
  /** Whether it is bare data, which a file of another format describes. */
  readonly isData?: boolean;
}

/** A folder with an index that names the folders of several models. */
export interface PipelineFormat {
  readonly kind: "pipeline";
  readonly indexName: string;
}

/** A row of the table. */
export type ModelFormat = FileFormat | FileSet | UnreadFormat | PipelineFormat;
