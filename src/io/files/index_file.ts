import { readdirSync } from "node:fs";
import { dirname, normalize, sep } from "node:path";
import { explain } from "../../format/errors.ts";
import { isIndexPath, MAX_INDEX_BYTES, parseIndex, shardsOfIndex } from "../../format/shard_index.ts";
import type { Index } from "../place.ts";
import { spellingIn } from "./file_names.ts";
import { OpenFile, readWhole, stampAt } from "./open_file.ts";
import { within } from "./paths.ts";
import { codeOf } from "./system_error.ts";

const PASSING_FAILURES = ["EMFILE", "ENFILE", "ENOMEM", "EIO", "ESTALE", "ETIMEDOUT", "EBUSY"];

/** Reads and checks an index. It stays open, so that its inode cannot pass to a new index. */
export function openIndex(path: string): Required<Index> {
  const file = new OpenFile(path);
  try {
    return {
      weightMap: parseIndex(file.whole(MAX_INDEX_BYTES)),
      isCurrent: () => stampAt(path) === file.stamp,
      close: () => file.close(),
    };
  } catch (error) {
    file.close();
    throw explain("open", error, path);
  }
}

/**
 * The shards that the index at `path` names, as its folder spells them and with `/` between the steps. There are none if
 * it is absent, forbidden or no index. A failure that may pass, such as a lack of descriptors, throws.
 */
export function shardsNamedBy(path: string): string[] {
  try {
    const shards = shardsOfIndex(readWhole(path, MAX_INDEX_BYTES));
    return shards.map((shard) => normalize(shard).replaceAll(sep, "/")).map(spellingIn(dirname(path)));
  } catch (error) {
    // Shards that seem to be named by nothing get deleted.
    if (PASSING_FAILURES.includes(codeOf((error as Error).cause) ?? "")) throw error;
    return [];
  }
}

/** The shards that the indexes in `folder` name, leaving out the indexes in `except`. */
export function shardsInUse(folder: string, except: readonly string[] = []): Set<string> {
  const own = except.map(spellingIn(folder));
  const indexes = readdirSync(folder).filter((name) => isIndexPath(name) && !own.includes(name));
  return new Set(indexes.flatMap((index) => shardsNamedBy(within(folder, index))));
}
