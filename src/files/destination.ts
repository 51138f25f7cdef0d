import { mkdirSync, rmdirSync, type Stats } from "node:fs";
import { basename, dirname, sep } from "node:path";
import { UsageError } from "../format/errors.ts";
import { EXTENSION, INDEX_SUFFIX } from "../format/shard_index.ts";
import { quote } from "../format/text.ts";
import type { Destination } from "../model/sink.ts";
import { isFolder } from "./folder.ts";
import { filesOfSet, namesOfSet, replaceSet } from "./shard_set.ts";
import { outputExists, Staging } from "./staging.ts";
import { exists, systemError } from "./system_error.ts";
import type { TemporaryFile } from "./temporary_file.ts";

/** How to treat a path. */
export interface DestinationOptions {
  /** Whether the result may be several files. */
  readonly sharded: boolean;
  readonly overwrite: boolean;
  /** The model's name if the path is a folder. */
  readonly fileName: string;
}

/** What a path means: one file, or the whole set of files of the model `name` in `folder`. */
function interpret(
  path: string,
  { sharded, fileName }: DestinationOptions,
): { folder: string; name: string; isSet: boolean } {
  if (basename(fileName) !== fileName || !fileName.endsWith(EXTENSION)) {
    throw new UsageError(`The fileName ${quote(fileName)} must be a plain name that ends in ${EXTENSION}.`);
  }
  const folder = dirname(path), name = basename(path);
  if (name.endsWith(EXTENSION + INDEX_SUFFIX)) {
    return { folder, name: name.slice(0, -INDEX_SUFFIX.length), isSet: true };
  }
  const meansFolder = path.endsWith("/") || path.endsWith(sep) || isFolder(path) ||
    (sharded && !name.endsWith(EXTENSION));
  return meansFolder ? { folder: path, name: fileName, isSet: true } : { folder, name, isSet: sharded };
}

/** A file or a set of shards at `path`. Nothing is created before the first write. */
export function fileDestination(path: string, options: DestinationOptions): Destination {
  const { folder, name, isSet } = interpret(path, options);
  const staging = new Staging(folder), files: TemporaryFile[] = [];
  let former: Stats | undefined, madeFolder = false;

  function checkFree(): void {
    former = staging.existing(name) ?? (isSet ? staging.existing(name + INDEX_SUFFIX) : undefined);
    if (options.overwrite) return;
    const [taken] = isSet && exists(staging.pathOf("")) ? filesOfSet(staging, name) : former ? [name] : [];
    if (taken !== undefined) throw outputExists(staging.labelOf(taken));
  }

  checkFree();
  return {
    label: quote(path),
    ordered: false,
    open(layouts, index) {
      try {
        if (isSet) madeFolder ||= mkdirSync(staging.pathOf(""), { recursive: true }) !== undefined;
      } catch (error) {
        throw systemError("write", path, error);
      }
      return files[index] = staging.create(namesOfSet(name, layouts.length)[index], former);
    },
    async commit(layouts) {
      try {
        checkFree();
        if (!isSet) staging.publish(files[0], name);
        const names = isSet ? await replaceSet({ staging, name, layouts, files, former }) : [name];
        return names.map((file) => staging.labelOf(file));
      } catch (error) {
        throw systemError("write", path, error);
      }
    },
    async discard() {
      await staging.discard();
      try {
        if (madeFolder) rmdirSync(staging.pathOf(""));
      } catch {
        // Something else is in it by now.
      }
    },
  };
}
