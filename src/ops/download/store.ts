// Where downloaded files go: the Hub's cache, or a plain folder.
import type { HubFile } from "../../io/hub/describe.ts";
import type { PartialFileOptions } from "./partial_file.ts";

/** Takes the files of one revision. Nothing shows under their names before `publish`. */
export interface Store {
  /** Where they will be. */
  readonly root: string;
  /** Sentences on what else is there. */
  readonly notes?: readonly string[];
  /** The size of a file that is known to be there, without asking the Hub. */
  sizeOf(path: string): number | undefined;
  /** Throws if the file may not be added. Returns whether its bytes are there already. */
  has(path: string, file: HubFile, signal: AbortSignal): Promise<boolean>;
  /** Fetches its bytes. */
  add(path: string, file: HubFile, options: PartialFileOptions): Promise<void>;
  /** Gives the paths of the files that it has deleted. */
  publish(): Promise<readonly string[]>;
  /** Keeps what has not been published for a later run. It does not fail. */
  pause(): Promise<void>;
}
