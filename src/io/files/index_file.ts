import { normalize } from "node:path";
import { explain } from "../../format/errors.ts";
import { MAX_INDEX_BYTES, parseIndex, shardsOfIndex } from "../../format/shard_index.ts";
import type { Index } from "../../model/place.ts";
import { OpenFile, readWhole } from "./open_file.ts";
import { codeOf } from "./system_error.ts";

const PASSING_FAILURES = ["EMFILE", "ENFILE", "ENOMEM", "EIO", "ESTALE", "ETIMEDOUT"];

/** Reads and checks an index. It stays open, so that its inode cannot pass to a new index. */
export function openIndex(path: string): Required<Index> {
  const file = new OpenFile(path);
  try {
    return {
      weightMap: parseIndex(file.whole(MAX_INDEX_BYTES)),
      isCurrent: () => file.isAtPath(),
      close: () => file.close(),
    };
  } catch (error) {
    file.close();
    throw explain("open", error, path);
  }
}

/** The shards that the index at `path` names: none if it is absent, forbidden or no index. A passing failure throws. */
export function shardsNamedBy(path: string): string[] {
  try {
    return shardsOfIndex(readWhole(path, MAX_INDEX_BYTES)).map((shard) => normalize(shard));
  } catch (error) {
    // Shards that seem to be named by nothing get deleted.
    if (PASSING_FAILURES.includes(codeOf((error as Error).cause) ?? "")) throw error;
    return [];
  }
}
