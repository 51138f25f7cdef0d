// The files behind a model, and their lifetime.
import type { Listing } from "../listing/listing.ts";
import type { Stored } from "../listing/part.ts";

/** Where on a disk a safetensors model was opened. */
export interface Provenance {
  /** The full path of its file or its index. */
  readonly path: string;
  /**
   * The stamps of its files as they were opened, and of the files that saving this model has since replaced them with.
   */
  readonly stamps: Set<string>;
}

/** What a model reads from. */
export interface ModelFiles {
  readonly listings: readonly Listing[];
  /** The `weight_map` of its index, if it has one. Its shards may hold tensors that this omits. */
  readonly weightMap: ReadonlyMap<string, string> | undefined;
  readonly provenance: Provenance | undefined;
  /** For files on the web: the options with which they and their neighbours are requested. */
  readonly webOptions: object | undefined;
  /** Whether any of the files is in a format other than safetensors. */
  readonly isCheckpoint: boolean;
  /** Checks the CRCs that cover `tensors`, and yields the bytes of each step. Throws a `TensorfileError`. */
  checkCrcs(tensors: Iterable<Stored>): Iterable<number>;
  /** For a computed model: the tensors that it reads from models which own their files. */
  readonly borrowed?: readonly Borrowed[];
  isClosed(): boolean;
  /** Closes the files. Jobs that have already started still finish. */
  close(): void;
}

/** Some tensors of a model that owns its files. */
export interface Borrowed {
  readonly files: ModelFiles;
  crcSteps(): Iterable<number>;
}

/** What is known of a model's files apart from their listings. Only a checkpoint has `checkCrcs`. */
export type FileFacts = Partial<Pick<ModelFiles, "weightMap" | "provenance" | "webOptions" | "checkCrcs">>;

/** Files that a model has opened, and closes. */
export function ownFiles(listings: readonly Listing[], facts: FileFacts = {}): ModelFiles {
  let isClosed = false;
  return {
    listings,
    weightMap: facts.weightMap,
    provenance: facts.provenance,
    webOptions: facts.webOptions,
    isCheckpoint: facts.checkCrcs !== undefined,
    checkCrcs: facts.checkCrcs ?? (() => []),
    isClosed: () => isClosed,
    close(): void {
      isClosed = true;
      for (const listing of listings) listing.close?.();
    },
  };
}

/** The files of a pipeline's components, which are closed together. CRCs are checked through each component. */
export function joinedFiles(all: readonly ModelFiles[]): ModelFiles {
  return {
    ...ownFiles(all.flatMap(({ listings }) => listings), { webOptions: all.at(0)?.webOptions }),
    isClosed: () => all.some((files) => files.isClosed()),
    close: () => all.forEach((files) => files.close()),
  };
}
