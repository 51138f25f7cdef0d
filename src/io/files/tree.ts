// Every file in and below a folder, for the checks that must not miss one.
import { posix } from "node:path";
import { isWeightsName } from "../../format/file_kinds.ts";
import { isIndexPath } from "../../format/shard_index.ts";
import { type TreeEntry, walkTree } from "./folder.ts";
import { shardsNamedBy } from "./index_file.ts";
import { headAt } from "./open_file.ts";
import { finishCommit } from "./recovery.ts";
import { parseScratchName } from "./scratch_names.ts";

/** A file, or a link of any kind. */
export interface ListedFile {
  /** Its path from the folder, with `/` between the steps. */
  readonly name: string;
  readonly path: string;
  readonly isLink: boolean;
  /** Whether an index names it, which makes it weights whatever it is called. */
  readonly isShard: boolean;
  /** Set if a tool has left it there and no loader reads it: to its name, or to that of the tool's folder. */
  readonly clutter: string | undefined;
}

/** The records that Git and the Hub's client keep. */
const RECORDS = /^(?:.*?\/)??(?:\.git|\.cache\/huggingface)(?=\/|$)/s;
/** How the `._` files start in which macOS keeps attributes on other systems' disks. */
const APPLE_DOUBLE = "\x00\x05\x16\x07";

/** Lists a folder in the order of its names, hidden ones too. A link to a folder is listed, and not followed. */
export function listFiles(folder: string): ListedFile[] {
  // An interrupted commit is finished first, or it would add files after they were checked. If it cannot be, its
  // journal is listed.
  const enters = ({ path }: TreeEntry): boolean => {
    finishCommit(path);
    return true;
  };
  finishCommit(folder);
  const found = [...walkTree(folder, enters)].filter(({ entry }) => !entry.isDirectory())
    .map(({ name, path, entry }) => ({ name, path, isLink: entry.isSymbolicLink() }));
  const shards = new Set(
    found.filter(({ name }) => isIndexPath(name)).flatMap(({ name, path }) =>
      shardsNamedBy(path).map((shard) => posix.join(posix.dirname(name), shard.replaceAll("\\", "/")))
    ),
  );
  return found.map((file) => {
    const isShard = shards.has(file.name);
    return { ...file, isShard, clutter: isShard ? undefined : clutterOf(file) };
  });
}

function clutterOf({ name, path }: Pick<ListedFile, "name" | "path">): string | undefined {
  const last = posix.basename(name);
  if (
    last === ".DS_Store" || parseScratchName(last) ||
    (last.startsWith("._") && headAt(path).startsWith(APPLE_DOUBLE))
  ) return name;
  return isWeightsName(last) ? undefined : RECORDS.exec(name)?.[0];
}
