import type { Awaitable } from "../../engine/steps.ts";
import { Fault, TensorfileError } from "../../format/errors.ts";
import { MAX_INDEX_BYTES, parseIndex, shardsOfIndex } from "../../format/shard_index.ts";
import type { Listing, Reader } from "../../listing/listing.ts";
import type { Index, Place } from "../place.ts";

/** Files that must be waited for, for one opening. Disposing of it ends the reads that are still under way. */
export abstract class DistantPlace implements Place, Disposable {
  readonly width = 32;
  readonly isLocal = false;
  readonly signal: AbortSignal;
  readonly #stop = new AbortController();

  constructor(signal: AbortSignal | undefined) {
    this.signal = AbortSignal.any([this.#stop.signal, signal ?? this.#stop.signal]);
  }

  abstract nameOf(path: string): string;
  openCopy?<More>(path: string, reader: Reader<More>): Promise<Listing & More>;
  abstract addressOf(path: string): string | undefined;
  abstract isFolder(path: string): Awaitable<boolean>;
  abstract list(folder: string): Awaitable<{ files: string[]; folders: string[] }>;
  abstract open<More>(path: string, reader: Reader<More>, headerBytes?: number): Promise<Listing & More>;
  abstract readSmall(path: string, maxBytes: number): Promise<Uint8Array | undefined>;

  within(folder: string, name: string): string {
    return [folder, ...name.split("/")].filter((step) => step !== "" && step !== ".").join("/");
  }

  folderOf(path: string): string {
    return path.split("/").slice(0, -1).join("/");
  }

  relative(folder: string, path: string): string {
    return folder === "" ? path : path.slice(folder.length + 1);
  }

  async openIndex(path: string): Promise<Index> {
    return { weightMap: parseIndex(await this.readSmall(path, MAX_INDEX_BYTES)) };
  }

  async shardsNamedBy(path: string): Promise<string[]> {
    try {
      return shardsOfIndex(await this.readSmall(path, MAX_INDEX_BYTES)).map((shard) => this.within("", shard));
    } catch (error) {
      if (error instanceof Fault || (error instanceof TensorfileError && error.code !== "network-error")) return [];
      throw error;
    }
  }

  [Symbol.dispose](): void {
    this.#stop.abort();
  }
}

/** What `folder` holds and does not hide, given the `paths` of all files. */
export function namesIn(folder: string, paths: Iterable<string>): { files: string[]; folders: string[] } {
  const prefix = folder === "" ? "" : `${folder}/`;
  const files = new Set<string>();
  const folders = new Set<string>();
  for (const path of paths) {
    const [name, inner] = path.slice(prefix.length).split("/");
    if (path.startsWith(prefix) && !name.startsWith(".")) (inner === undefined ? files : folders).add(name);
  }
  return { files: [...files], folders: [...folders] };
}
