// The other files of the folder that a model was opened by, wherever that is.

/** A file in or below a model's folder. */
export interface FolderFile {
  /** Its path from that folder, with `/` between the steps. */
  readonly name: string;
  /** Asked only of a file of weights that the names do not settle. */
  byteLength(): number | Promise<number>;
}

/** A file or a folder that was not taken along. */
export interface LeftBehind {
  /** Its path from the model's folder. */
  readonly name: string;
  /** Why, in a few words. */
  readonly reason: string;
}

/** A file that can be taken along. */
export interface HomeFile extends FolderFile {
  /** A path on a disk from which it can be read, or else why it must stay behind. */
  locate(): Promise<string | LeftBehind>;
}

/** All of them. Disposing of it deletes whatever was downloaded or computed. */
export interface Home extends Disposable {
  /** Its path, if it is on a disk. */
  readonly root?: string;
  readonly files: readonly HomeFile[];
  /** Sentences on files that are not the folder's own. More may be added as files are located. */
  readonly notes?: readonly string[];
}

/** Gives the files of a computed model, from those of its base. It adds what it opens to `stack`. */
export type HomeAmendment = (
  home: Home,
  context: { readonly stack: DisposableStack; readonly signal?: AbortSignal },
) => Promise<Home>;
