// A model's home: the folder that it was opened by, on a disk or the web, with its configuration and its tokenizer.

/** A file in or below a model's folder. */
export interface FolderFile {
  /** Its path relative to that folder, with `/` as the separator. */
  readonly name: string;
  /** Its size. This may cost a request, so it is used only for a weight file that cannot be classified by its name. */
  byteLength(): number | Promise<number>;
}

/** A file or a folder that was not copied with the model. */
export interface LeftBehind {
  /** Its path from the model's folder. */
  readonly name: string;
  /** Why, in a few words. */
  readonly reason: string;
}

/** A file that can be copied with the model. */
export interface HomeFile extends FolderFile {
  /** Gives a local path to read it from, after a download if need be, or else the reason why it is not copied. */
  locate(): Promise<string | LeftBehind>;
}

/** The files of a model's folder. Disposing of it deletes whatever was downloaded or computed. */
export interface Home extends Disposable {
  /** Its path, if it is on a disk. */
  readonly root?: string;
  readonly files: readonly HomeFile[];
  /** Sentences on files that were computed or taken from elsewhere. `locate` may add more. */
  readonly notes?: readonly string[];
}

/** Gives the files of a computed model, from those of its base. It adds what it opens to `stack`. */
export type HomeAmendment = (
  home: Home,
  context: { readonly stack: DisposableStack; readonly signal?: AbortSignal },
) => Promise<Home>;
