import { copyFileSync, linkSync, readdirSync, renameSync, rmSync, type Stats } from "node:fs";
import { basename } from "node:path";
import type { Layout } from "../format/header_writer.ts";
import { encodeIndex, INDEX_SUFFIX, modelOfShard, shardName } from "../format/shard_index.ts";
import { shardsNamedBy } from "./index_file.ts";
import { type Staging, syncPath, TEMPORARY_NAME } from "./staging.ts";
import type { TemporaryFile } from "./temporary_file.ts";

/** The finished files of a model, and where they go. */
export interface NewSet {
  readonly staging: Staging;
  /** The model's name as one file, such as `model.safetensors`. */
  readonly name: string;
  readonly layouts: readonly Layout[];
  readonly files: readonly TemporaryFile[];
  /** The model's old file or index, whose mode new names take. */
  readonly former: Stats | undefined;
}

/** The file names of a model of `count` shards. A lone shard has the model's own name, and no index. */
export function namesOfSet(name: string, count: number): string[] {
  return count === 1 ? [name] : Array.from({ length: count }, (_, index) => shardName(name, index, count));
}

/** The files in the folder that belong to the model called `name`: itself, its index and its numbered shards. */
export function filesOfSet(staging: Staging, name: string): string[] {
  return readdirSync(staging.pathOf("")).filter((file) =>
    [file, modelOfShard(file)].includes(name) || file === name + INDEX_SUFFIX
  );
}

/**
 * Replaces a model, sharded or not, so that the folder opens as the whole old one or the whole new one at every moment.
 * That rests on a single file hiding an index of the same name. Returns the new files' names.
 */
export async function replaceSet(set: NewSet): Promise<string[]> {
  const { staging, name, layouts, files } = set, index = name + INDEX_SUFFIX;
  const remove = (file: string): void => rmSync(staging.pathOf(file), { force: true });
  const names = namesOfSet(name, files.length), old = filesOfSet(staging, name);
  // A save that was killed midway has left its index pointing at temporary names.
  const leftovers = shardsNamedBy(staging.pathOf(index)).filter((shard) => TEMPORARY_NAME.test(shard));
  const writeIndex = (shards: readonly string[]): Promise<void> =>
    staging.publishBytes(encodeIndex(layouts.map(({ tensors }, i) => [shards[i], tensors])), index, set.former);

  if (files.length === 1) {
    staging.publish(files[0], name);
    remove(index);
  } else if (!names.some((shard) => old.includes(shard))) {
    files.forEach((file, i) => renameSync(file.path, staging.pathOf(names[i])));
    staging.sync();
    await writeIndex(names).catch((error) => {
      names.forEach(remove);
      throw error;
    });
    remove(name);
  } else {
    // The old index needs the names that the new shards are to have, so a first new index uses the temporary ones.
    const temporaries = files.map((file) => basename(file.path));
    await writeIndex(temporaries);
    files.forEach((file) => staging.keep(file));
    remove(name);
    files.forEach((file, i) => giveSecondName(staging, file.path, names[i]));
    staging.sync();
    await writeIndex(names);
    leftovers.push(...temporaries);
  }
  staging.sync();
  const current = files.length === 1 ? names : [...names, index];
  for (const file of [...old, ...leftovers]) if (!current.includes(file)) remove(file);
  return current;
}

function giveSecondName(staging: Staging, path: string, name: string): void {
  const second = staging.freshPath();
  try {
    try {
      linkSync(path, second);
    } catch {
      // FAT and many FUSE file systems have no hard links.
      copyFileSync(path, second);
      syncPath(second);
    }
    renameSync(second, staging.pathOf(name));
  } finally {
    rmSync(second, { force: true });
  }
}
