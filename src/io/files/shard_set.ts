// Replacing one model in a folder, sharded or not, and nothing else that is there.
import { copyFileSync, linkSync, readdirSync, realpathSync, renameSync, rmSync, type Stats } from "node:fs";
import { basename, dirname, sep } from "node:path";
import { Fault, TensorfileError } from "../../format/errors.ts";
import { startsAsSafetensors } from "../../format/file_kinds.ts";
import type { Layout } from "../../format/header_writer.ts";
import {
  encodeIndex,
  EXTENSION,
  indexOfModel,
  MAX_INDEX_BYTES,
  modelOfIndex,
  shardName,
} from "../../format/shard_index.ts";
import { quote } from "../../format/text.ts";
import { isFolder } from "./folder.ts";
import type { FolderLock } from "./folder_lock.ts";
import { shardsNamedBy } from "./index_file.ts";
import { shardsInUse, withJournal } from "./leftovers.ts";
import { headAt, stampAt } from "./open_file.ts";
import type { OutputPath } from "./output_path.ts";
import { type Staging, syncPath } from "./staging.ts";
import { exists } from "./system_error.ts";
import type { TemporaryFile } from "./temporary_file.ts";

/** The files of the model that is there now. */
export interface OldSet {
  /** Whether there is a single file of the model's name. */
  readonly hasSingle: boolean;
  readonly indexes: readonly string[];
  /** What those indexes name. */
  readonly shards: readonly string[];
}

/** Which names a new model takes, and which of the old files it replaces. */
export interface SetPlan {
  readonly shards: readonly string[];
  readonly index: string | undefined;
  /** The model's name as one file, unless the file of that name is another model. */
  readonly single: string | undefined;
  /** Indexes come first. */
  readonly old: readonly string[];
  readonly oldIndexes: readonly string[];
}

/** Looks at what the folder has of the model. */
export function findOldSet(staging: Staging, { name, index }: OutputPath): OldSet {
  const names = exists(staging.folder) ? readdirSync(staging.folder) : [];
  const indexes = names.filter((file) => file === index || modelOfIndex(file) === name).sort();
  const shards = new Set(indexes.flatMap((file) => shardsNamedBy(staging.pathOf(file))));
  return {
    hasSingle: names.includes(name),
    indexes,
    shards: [...shards].filter((shard) => isOwnShard(staging, shard)),
  };
}

/** An index is text from a file: it may name a configuration, or lead out of the folder through a link. */
function isOwnShard(staging: Staging, shard: string): boolean {
  const path = staging.pathOf(shard);
  if (!exists(path) || isFolder(path)) return false;
  const isInside = basename(shard) === shard ||
    (realpathSync(dirname(path)) + sep).startsWith(realpathSync(staging.folder) + sep);
  return isInside && (shard.endsWith(EXTENSION) || startsAsSafetensors(headAt(path)));
}

/** Plans a model of `count` shards. A lone shard has the model's own name, and needs no index. */
export function planSet(output: OutputPath, { hasSingle, indexes, shards }: OldSet, count: number): SetPlan {
  const { name, index, replaced } = output;
  // A folder can hold a single file and an index of one name as two models. If one of them is meant, the other stays.
  const areTwo = hasSingle && indexes.length > 0 && !shards.includes(name), entry = replaced && basename(replaced.path);
  const sparesSingle = areTwo && (index !== undefined || (entry !== undefined && entry !== name));
  const sparesIndex = areTwo && entry === name && count === 1;
  const isNumbered = count > 1 || sparesSingle;
  const needsIndex = isNumbered || (output.isNamedByIndex && (indexes.length > 0 || !modelOfIndex(index!)));
  const oldIndexes = sparesIndex ? [] : indexes;
  return {
    shards: isNumbered ? Array.from({ length: count }, (_, i) => shardName(name, i, count)) : [name],
    index: needsIndex ? index ?? indexOfModel(name) : undefined,
    single: sparesSingle ? undefined : name,
    old: [...new Set([...oldIndexes, ...hasSingle && !sparesSingle ? [name] : [], ...sparesIndex ? [] : shards])],
    oldIndexes,
  };
}

/** The finished files of a model, and where they go. */
export interface NewSet {
  readonly staging: Staging;
  readonly lock: FolderLock;
  readonly plan: SetPlan;
  readonly layouts: readonly Layout[];
  readonly files: readonly TemporaryFile[];
  /** The model's old file or index, whose mode a new index takes. */
  readonly former: Stats | undefined;
}

/**
 * Replaces a model so that the folder opens as the whole old one or the whole new one at every moment. That rests on a
 * single file hiding an index of the same name.
 */
export async function replaceSet(set: NewSet): Promise<void> {
  const { staging, lock, plan, files } = set, { shards, index, single, old, oldIndexes } = plan;
  const taken = shards.filter((shard) => exists(staging.pathOf(shard)));
  checkUnshared(staging, taken.filter((shard) => shard !== single), oldIndexes);
  // If the old index needs the names that the new shards are to have, a first new index uses the temporary ones.
  const temporaries = files.map(({ path }) => basename(path));
  const bridge = index !== undefined && taken.length > 0 ? await stageIndex(set, temporaries) : undefined;
  const final = index === undefined ? undefined : await stageIndex(set, shards);

  const entryOf = (name: string, file: TemporaryFile) => ({ name, stamp: stampAt(file.path), isNew: true });
  const journal = {
    single,
    files: [
      ...old.map((name) => ({ name, stamp: stampAt(staging.pathOf(name)), isNew: false })),
      ...files.flatMap((file, i) => [entryOf(shards[i], file), entryOf(temporaries[i], file)]),
      ...[bridge, final].flatMap((file) => file ? entryOf(index!, file) : []),
    ],
  };
  const remove = (names: readonly string[]): void =>
    names.forEach((name) => rmSync(staging.pathOf(name), { force: true }));
  const publishIndex = (file: TemporaryFile): void => {
    staging.sync();
    lock.renew();
    staging.publish(file, index!);
    for (const shard of files) staging.keep(shard);
    remove([
      ...oldIndexes.filter((name) => name !== index),
      ...old.filter((name) => name === single && name !== shards[0]),
    ]);
  };
  withJournal(staging.folder, journal, () => {
    lock.renew();
    if (!final) {
      // An index that names the single file would go on describing the old one.
      remove(oldIndexes.filter((name) => String(shardsNamedBy(staging.pathOf(name))) === single));
      return staging.publish(files[0], shards[0]);
    }
    if (bridge) publishIndex(bridge);
    for (const [i, { path }] of files.entries()) {
      lock.renew();
      if (bridge) giveSecondName(staging, path, shards[i]);
      else renameSync(path, staging.pathOf(shards[i]));
    }
    publishIndex(final);
    staging.sync();
  });
}

function checkUnshared(staging: Staging, names: readonly string[], ownIndexes: readonly string[]): void {
  const used = names.length > 0 ? shardsInUse(staging.folder, ownIndexes) : undefined,
    shared = names.find((name) => used!.has(name));
  if (shared === undefined) return;
  throw new TensorfileError(
    "output-exists",
    `Cannot write ${quote(staging.labelOf(shared))}: the index of another model names it. Choose another folder.`,
    { path: staging.labelOf(shared) },
  );
}

function stageIndex({ staging, plan, layouts, former }: NewSet, shards: readonly string[]): Promise<TemporaryFile> {
  const bytes = encodeIndex(layouts.map(({ tensors }, i) => [shards[i], tensors]));
  if (bytes.length <= MAX_INDEX_BYTES) return staging.stage(bytes, plan.index!, former);
  throw new Fault("invalid-index", `its index would take ${bytes.length} bytes, and one may have ${MAX_INDEX_BYTES}.`);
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
