// The files on a disk that a bundle speaks of. They come from a listing and never from the bundle, so that no signed
// name becomes a path.
import type { JobOptions } from "../engine/job_options.ts";
import { quote } from "../format/text.ts";
import { OpenFile, readWhole } from "../io/files/open_file.ts";
import { exists } from "../io/files/system_error.ts";
import { type Hashed, hashRanges } from "./hash_ranges.ts";
import { refusal } from "./trust.ts";

/** As `model-signing` names a model that is one file. */
export const LONE_FILE = ".";
const MAX_BUNDLE_BYTES = 2 ** 28;

/** The bytes of the bundle at `path`. Throws a `Fault` if there is none. */
export function readBundle(path: string): Uint8Array {
  if (!exists(path)) throw refusal(`it is not signed: there is no ${quote(path)}`);
  const bytes = readWhole(path, MAX_BUNDLE_BYTES);
  if (!bytes) throw refusal(`${quote(path)} is too large to be a signature`);
  return bytes;
}

/**
 * Open files by the names that a bundle gives them. A link to a file is followed, since the Hub's cache is made of
 * them.
 */
export class BundleFiles implements Disposable {
  readonly #byName = new Map<string, OpenFile>();
  /** What to hash, by its name in the bundle. */
  readonly ranges: Map<string, Hashed> = new Map();

  /**
   * With `shardBytes`, a file is hashed in pieces. They are listed only up to one more than `most`, which is enough to
   * fail.
   */
  constructor(paths: Iterable<readonly [name: string, path: string]>, { shardBytes = 0, most = Infinity } = {}) {
    try {
      for (const [name, path] of paths) this.#byName.set(name, new OpenFile(path));
    } catch (error) {
      this[Symbol.dispose]();
      throw error;
    }
    for (const [name, source] of this.#byName) {
      const { byteLength } = source;
      if (!shardBytes) this.ranges.set(name, { source, starts: [0], end: byteLength });
      for (let start = 0; shardBytes && start < byteLength && start / shardBytes <= most; start += shardBytes) {
        const end = Math.min(byteLength, start + shardBytes);
        this.ranges.set(`${name}:${start}:${end}`, { source, starts: [start], end });
      }
    }
  }

  get byteLength(): number {
    return this.#byName.values().reduce((sum, file) => sum + file.byteLength, 0);
  }

  /** The SHA-256 of each range. */
  async digests(options: JobOptions): Promise<Map<string, string>> {
    const digests = await hashRanges([...this.ranges.values()], options);
    return new Map(Array.from(this.ranges.keys(), (name, i) => [name, digests[i][0]]));
  }

  [Symbol.dispose](): void {
    for (const file of this.#byName.values()) file.close();
  }
}
