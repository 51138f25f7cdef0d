import { normalize } from "node:path";
import { explain, Fault } from "../../format/errors.ts";
import { MAX_INDEX_BYTES, parseIndex } from "../../format/shard_index.ts";
import { quote } from "../../format/text.ts";
import { OpenFile } from "./open_file.ts";
import { codeOf } from "./system_error.ts";

const PASSING_FAILURES = ["EMFILE", "ENFILE", "ENOMEM", "EIO", "ESTALE", "ETIMEDOUT"];

/** An index on disk. */
export interface IndexFile {
  readonly weightMap: ReadonlyMap<string, string>;
  /** Whether it is still the file at its path. */
  isCurrent(): boolean;
  close(): void;
}

/** Reads and checks an index. It stays open, so that its inode cannot pass to a new index. */
export function openIndex(path: string): IndexFile {
  const file = new OpenFile(path);
  try {
    if (file.byteLength > MAX_INDEX_BYTES) {
      throw new Fault("invalid-index", `it has ${file.byteLength} bytes, and an index may have ${MAX_INDEX_BYTES}.`);
    }
    return {
      weightMap: parseIndex(file.start(file.byteLength)),
      isCurrent: () => file.isAtPath(),
      close: () => file.close(),
    };
  } catch (error) {
    file.close();
    throw explain(`open ${quote(path)}`, error);
  }
}

/** The shards that the index at `path` names: none if it is absent, forbidden or no index. A passing failure throws. */
export function shardsNamedBy(path: string): string[] {
  try {
    const index = openIndex(path);
    index.close();
    return [...new Set(index.weightMap.values())].map((shard) => normalize(shard));
  } catch (error) {
    // Shards that seem to be named by nothing get deleted.
    if (PASSING_FAILURES.includes(codeOf((error as Error).cause) ?? "")) throw error;
    return [];
  }
}
