// Finding a model's shards when its index is missing, damaged or out of date.
import { basename, dirname, normalize } from "node:path";
import { runSync } from "../engine/steps.ts";
import { Fault } from "../format/errors.ts";
import type { Declared } from "../format/header_writer.ts";
import {
  EXTENSION,
  indexOfModel,
  isIndexPath,
  modelOfIndex,
  modelOfShard,
  USUAL_NAMES,
} from "../format/shard_index.ts";
import { quoteSome } from "../format/text.ts";
import { inRankOrder } from "../formats/file_set.ts";
import { isFolder, visibleNames } from "../io/files/folder.ts";
import { openIndex } from "../io/files/index_file.ts";
import { within } from "../io/files/paths.ts";
import { diskPlace } from "../io/files/place.ts";
import { finishCommit } from "../io/files/recovery.ts";
import { codeOf, exists } from "../io/files/system_error.ts";
import { chooseAmong, modelsIn, ofVariant } from "../open/folder.ts";

/** The shards of one model, found without trusting its index. */
export interface ShardSet {
  /** Where its index is, or belongs. */
  readonly index: string;
  /** Their paths from the index's folder. */
  readonly shards: readonly string[];
  /** What the index says, if it can be read. */
  readonly rows?: ReadonlyMap<string, string>;
}

const NUMBERS = /-(\d{5,})-of-(\d{5,})/;

/** The shards that a folder or the path of an index stands for. Gives `undefined` if it is not a sharded model. */
export function shardSetAt(path: string, variant: string | undefined): ShardSet | undefined {
  const index = isFolder(path) ? indexIn(path, variant) : path;
  if (!isIndexPath(index)) return undefined;
  const folder = dirname(index);
  // The index may only have been set aside by a write that was interrupted.
  finishCommit(folder);
  const rows = rowsOf(index);
  const named = [...new Set(rows?.values())];
  const numbered = visibleNames(folder).filter((name) =>
    modelOfNumbered(name) === (modelOfIndex(basename(index)) ?? "")
  );
  const sets = Map.groupBy(numbered, (name) => Number(NUMBERS.exec(name)![2]));
  const hasAllNamed = named.length > 0 && named.every((name) => exists(within(folder, name)));
  // An index may have lost all rows of one shard. So take every shard with the same `-of-N` as one that it names.
  const own = [...sets].filter(([, names]) => hasAllNamed ? names.some((name) => named.includes(name)) : true);
  if (own.length === 0) return hasAllNamed ? { index, rows, shards: named } : undefined;
  const complete = own.filter(([count, names]) => names.length === count);
  if (own.length > 1 && complete.length !== 1) {
    throw new Fault(
      "ambiguous-folder",
      `it has the shards of several saves: ${quoteSome(numbered)}. Move away the stale ones.`,
    );
  }
  const [[count, names]] = complete.length > 0 ? complete : own;
  // Some publishers count from 0.
  const first = names.some((name) => Number(NUMBERS.exec(name)![1]) === 0) ? 0 : 1;
  if (!hasAllNamed) inRankOrder(names, NUMBERS, { first, count });
  return { index, rows, shards: [...new Set([...names, ...hasAllNamed ? named.map(normalize) : []])] };
}

function modelOfNumbered(name: string): string | undefined {
  return name.endsWith(EXTENSION) ? modelOfShard(name)?.replace(EXTENSION + EXTENSION, EXTENSION) : undefined;
}

function indexIn(folder: string, variant: string | undefined): string {
  const place = diskPlace();
  const names = runSync(modelsIn(place, folder));
  const indexes = names.flatMap((name) => modelOfNumbered(name) ?? []).map(indexOfModel);
  const chosen = chooseAmong(folder, ofVariant([...names, ...indexes], variant), USUAL_NAMES);
  return chosen === undefined ? folder : within(folder, chosen);
}

function rowsOf(index: string): ReadonlyMap<string, string> | undefined {
  try {
    const { weightMap, close } = openIndex(index);
    close();
    return weightMap;
  } catch (error) {
    if (!["invalid-index", "file-not-found"].includes(codeOf(error)!)) throw error;
  }
}

/** How an index that lists `shards` differs from `rows`, in words, and the tensors that only `rows` has. */
export function indexChanges(
  rows: ShardSet["rows"],
  shards: readonly (readonly [string, readonly Declared[]])[],
): { changes: string[]; absent: string[] } {
  if (!rows) return { changes: [`rebuilt the index from ${shards.length} shards`], absent: [] };
  const found = new Map(
    shards.flatMap(([shard, tensors]) => tensors.map(({ name }) => [name, normalize(shard)] as const)),
  );
  const absent = [...rows.keys()].filter((name) => !found.has(name));
  const added = [...found.keys()].filter((name) => !rows.has(name));
  const moved = [...rows].filter(([name, shard]) => (found.get(name) ?? normalize(shard)) !== normalize(shard)).map((
    [name],
  ) => name);
  const changes: string[] = [];
  if (added.length > 0) changes.push(`added to the index ${quoteSome(added, 3)}`);
  if (moved.length > 0) changes.push(`corrected the shard of ${quoteSome(moved, 3)}`);
  if (absent.length > 0) changes.push(`dropped from the index, since no shard holds it, ${quoteSome(absent, 3)}`);
  return { changes, absent };
}
