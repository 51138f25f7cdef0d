// Replacing one model in a folder, sharded or not, and nothing else that is there.
import { readdirSync, realpathSync, type Stats } from "node:fs";
import { basename, dirname, sep } from "node:path";
import { Fault, TensorfileError } from "../../format/errors.ts";
import { startsAsSafetensors } from "../../format/file_kinds.ts";
import type { Layout } from "../../format/header_writer.ts";
import {
  encodeIndex,
  EXTENSION,
  indexOfModel,
  isIndexPath,
  MAX_INDEX_BYTES,
  modelOfIndex,
  shardName,
} from "../../format/shard_index.ts";
import { quote } from "../../format/text.ts";
import { spellingIn } from "../../io/files/file_names.ts";
import { isFolder } from "../../io/files/folder.ts";
import { shardsNamedBy } from "../../io/files/index_file.ts";
import { headAt, stampAt } from "../../io/files/open_file.ts";
import { exists } from "../../io/files/system_error.ts";
import { Changes } from "./changes.ts";
import type { FolderLock } from "./folder_lock.ts";
import { shardsInUse, withJournal } from "./leftovers.ts";
import type { OutputPath } from "./output_path.ts";
import type { Staging } from "./staging.ts";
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
  // Where case is ignored, the model's files may be listed under other names than ours.
  const spelled = spellingIn(staging.folder);
  const own = [name, index ?? indexOfModel(name)];
  const asOurs = (file: string): string => own.find((ours) => spelled(ours) === file) ?? file;
  const names = exists(staging.folder) ? readdirSync(staging.folder).map(asOurs) : [];
  const indexes = names.filter((file) => file === index || modelOfIndex(file) === name).sort();
  const shards = new Set(indexes.flatMap((file) => shardsNamedBy(staging.pathOf(file))).map(asOurs));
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
 * single file hiding an index of the same name. A failure puts the old one back.
 */
export async function replaceSet(set: NewSet): Promise<void> {
  const { staging, lock, plan, files } = set;
  const { shards, index, single, old, oldIndexes } = plan;
  const taken = shards.filter((shard) => exists(staging.pathOf(shard)));
  checkUnshared(staging, taken.filter((shard) => shard !== single), oldIndexes);
  // If the old index needs the names that the new shards are to have, a first new index uses the temporary ones.
  const temporaries = files.map(({ path }) => basename(path));
  const bridge = index !== undefined && taken.length > 0 ? await stageIndex(set, temporaries) : undefined;
  const final = index === undefined ? undefined : await stageIndex(set, shards);
  const oldSingle = old.filter((name) => name === single && name !== shards[0]);
  const changes = new Changes(staging, lock, final ? [...taken, ...oldSingle] : []);

  const entryOf = (name: string, path: string, isNew = true) => ({ name, stamp: stampAt(path), isNew });
  const journal = {
    single,
    files: [
      ...old.map((name) => entryOf(name, staging.pathOf(name), false)),
      ...Array.from(changes.hidden, ([name, hidden]) => entryOf(hidden, staging.pathOf(name), false)),
      ...files.flatMap(({ path }, i) => [entryOf(shards[i], path), entryOf(temporaries[i], path)]),
      ...[bridge, final].flatMap((file) => file ? entryOf(index!, file.path) : []),
    ],
  };
  const switchTo = async (file: TemporaryFile): Promise<void> => {
    await changes.setIndex(index!, file);
    for (const shard of files) staging.keep(shard);
    for (const name of oldIndexes.filter((name) => name !== index)) await changes.setIndex(name, undefined);
    for (const name of oldSingle) await changes.hide(name);
  };
  await withJournal(staging.folder, journal, async () => {
    try {
      if (!final) {
        // An index that names the single file would go on describing the old one.
        const naming = oldIndexes.filter((name) => String(shardsNamedBy(staging.pathOf(name))) === single);
        for (const name of naming) await changes.setIndex(name, undefined);
        lock.renew();
        await staging.publish(files[0], shards[0]);
        return shards;
      }
      if (bridge) await switchTo(bridge);
      for (const [i, { path }] of files.entries()) {
        await changes.hide(shards[i]);
        await (bridge ? staging.link(path, shards[i]) : staging.move(path, shards[i]));
      }
      await (bridge ? changes.setIndex(index!, final) : switchTo(final));
      return shards;
    } catch (error) {
      await changes.undo();
      throw error;
    }
  });
  await staging.discard();
  staging.sync();
}

function checkUnshared(staging: Staging, names: readonly string[], ownIndexes: readonly string[]): void {
  const used = names.length > 0 ? shardsInUse(staging.folder, ownIndexes) : undefined;
  const shared = used && names.map(spellingIn(staging.folder)).find((name) => used.has(name));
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
