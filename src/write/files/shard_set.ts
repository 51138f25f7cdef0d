// Which files of a folder are the old model, sharded or not, and which names the new one takes.
import { readdirSync, realpathSync } from "node:fs";
import { basename, dirname, sep } from "node:path";
import { explain, Fault } from "../../format/errors.ts";
import { startsAsSafetensors } from "../../format/file_kinds.ts";
import { EXTENSION, indexOfModel, isIndexPath, modelOfIndex, shardName } from "../../format/shard_index.ts";
import { spellingIn } from "../../io/files/file_names.ts";
import { isFolder } from "../../io/files/folder.ts";
import { shardsInUse, shardsNamedBy } from "../../io/files/index_file.ts";
import { headAt } from "../../io/files/open_file.ts";
import { exists } from "../../io/files/system_error.ts";
import type { Staging } from "../commit/staging.ts";
import type { OutputPath } from "./output_path.ts";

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
  /** Indexes come first. */
  readonly old: readonly string[];
  readonly oldIndexes: readonly string[];
}

/** Looks at what the folder has of the model. */
export function findOldSet(staging: Staging, { name, index }: OutputPath): OldSet {
  // Where case is ignored, the model's files may be listed under other names than ours.
  const spelled = spellingIn(staging.folder);
  const own = [name, index ?? indexOfModel(name)];
  const asOurs = (file: string): string => own.find((ours) => spelled(ours) === file) ?? file;
  const names = exists(staging.folder) ? readdirSync(staging.folder).map(asOurs) : [];
  const indexes = names.filter((file) => file === index || modelOfIndex(file) === name).sort();
  const shards = new Set(indexes.flatMap((file) => shardsNamedBy(staging.pathOf(file))).map(asOurs));
  // An index is text from a file, and could name a configuration.
  const isSafetensors = (shard: string): boolean =>
    shard.endsWith(EXTENSION) || startsAsSafetensors(headAt(staging.pathOf(shard)));
  return {
    hasSingle: names.includes(name),
    indexes,
    shards: [...shards].filter((shard) => isFileInside(staging, shard) && isSafetensors(shard)),
  };
}

/** Whether `name` is a file in or below the folder. A path from an index could lead out of it through a link. */
export function isFileInside(staging: Staging, name: string): boolean {
  const path = staging.pathOf(name);
  if (!exists(path) || isFolder(path)) return false;
  return basename(name) === name || (realpathSync(dirname(path)) + sep).startsWith(realpathSync(staging.folder) + sep);
}

/** Plans a model of `count` shards. A lone shard has the model's own name, and needs no index. */
export function planSet(output: OutputPath, { hasSingle, indexes, shards }: OldSet, count: number): SetPlan {
  const { name, index, replaced } = output;
  // A folder can hold a single file and an index of one name as two models. If one of them is meant, the other stays.
  const areTwo = hasSingle && indexes.length > 0 && !shards.includes(name);
  const byIndex = replaced && isIndexPath(replaced.path);
  const sparesSingle = areTwo && (index !== undefined || byIndex === true);
  const sparesIndex = areTwo && byIndex === false && count === 1;
  const isNumbered = count > 1 || sparesSingle;
  const needsIndex = isNumbered || (output.isNamedByIndex && (indexes.length > 0 || !modelOfIndex(index!)));
  const oldIndexes = sparesIndex ? [] : indexes;
  return {
    shards: isNumbered ? Array.from({ length: count }, (_, i) => shardName(name, i, count)) : [name],
    index: needsIndex ? index ?? indexOfModel(name) : undefined,
    old: [...new Set([...oldIndexes, ...hasSingle && !sparesSingle ? [name] : [], ...sparesIndex ? [] : shards])],
    oldIndexes,
  };
}

/** The old files that may go. A shard that the index of another model names stays, and no new shard may take its name. */
export function unsharedOldFiles(staging: Staging, single: string, { shards, old, oldIndexes }: SetPlan): string[] {
  const isShard = (name: string): boolean => name !== single && !oldIndexes.includes(name);
  const taken = shards.filter((shard) => isShard(shard) && exists(staging.pathOf(shard)));
  if (taken.length === 0 && !old.some(isShard)) return [...old];
  const used = shardsInUse(staging.folder, oldIndexes);
  const spelled = spellingIn(staging.folder);
  const shared = taken.map(spelled).find((name) => used.has(name));
  if (shared === undefined) return old.filter((name) => !isShard(name) || !used.has(spelled(name)));
  const detail = "the index of another model names it. Choose another folder.";
  throw explain("write", new Fault("output-exists", detail), staging.labelOf(shared));
}
