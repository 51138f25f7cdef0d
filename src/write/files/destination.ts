import { createReadStream, type Stats } from "node:fs";
import { basename, posix } from "node:path";
import { explain, Fault } from "../../format/errors.ts";
import type { Layout } from "../../format/header_writer.ts";
import { encodeIndex, isIndexPath, MAX_INDEX_BYTES } from "../../format/shard_index.ts";
import { quote } from "../../format/text.ts";
import { spellingIn } from "../../io/files/file_names.ts";
import { stampAt } from "../../io/files/open_file.ts";
import { exists, systemError } from "../../io/files/system_error.ts";
import { Commit } from "../commit/commit.ts";
import type { NewWeights } from "../commit/rename_order.ts";
import { outputExists } from "../commit/staging.ts";
import type { TemporaryFile } from "../commit/temporary_file.ts";
import type { Destination, Placed, Spool } from "../sink.ts";
import { checkLoadable, interpret, liesIn, type PathOptions } from "./output_path.ts";
import { findOldSet, type OldSet, planSet, type SetPlan, unsharedOldFiles } from "./shard_set.ts";

/** How to write to a path. */
export interface DestinationOptions extends PathOptions {
  readonly overwrite: boolean;
  readonly signal: AbortSignal | undefined;
  /** A commit that the files join, which its owner publishes or discards. By default they have their own. */
  readonly joined: Commit | undefined;
}

const SPOOL_READ_BYTES = 2 ** 20;

/** A file or a set of shards at `path`. Nothing is created before the first write. Throws a `Fault`. */
export function fileDestination(path: string, options: DestinationOptions): Destination {
  const output = interpret(path, options);
  const { name, isSet, replaced } = output;
  const { overwrite, signal, joined } = options;
  const commit = joined ?? new Commit(output.folder, { overwrite, signal });
  const staging = commit.stagingAt(output.folder);
  const files: TemporaryFile[] = [];
  /** The indexes that have been written, by the names that they give the shards. */
  const stagedIndexes = new Map<string, string>();
  let former: Stats | undefined;
  let firstPlan: SetPlan | undefined;

  /** Looks at what is there, and throws unless it may be replaced. */
  function survey(): OldSet {
    former = staging.existing(name);
    const old = isSet ? findOldSet(staging, output) : { hasSingle: former !== undefined, indexes: [], shards: [] };
    const [taken] = [...old.hasSingle ? [name] : [], ...old.indexes];
    if (taken !== undefined && !overwrite) throw outputExists(staging.labelOf(taken));
    former ??= old.indexes.length > 0 ? staging.existing(old.indexes[0]) : undefined;
    if (replaced) checkSourceIsCurrent(isSet || old.hasSingle ? old : findOldSet(staging, output));
    else if (isSet) checkSourceIsNoShardOf(old);
    else if (former) checkNotAShardOfSource();
    return old;
  }

  /** An edit of the model that was opened must not take the place of a newer one. */
  function checkSourceIsCurrent({ hasSingle, indexes, shards }: OldSet): void {
    const isSingle = hasSingle && (indexes.length === 0 || !isIndexPath(replaced!.path));
    if ((isSingle ? [name] : shards).every((file) => replaced!.stamps.has(stampAt(staging.pathOf(file))!))) return;
    throw new Fault(
      "file-changed",
      "it was changed or replaced after it was opened, and is left as it is now. Open it again.",
    );
  }

  function checkNotAShardOfSource(): void {
    const stamp = stampAt(staging.pathOf(name))!;
    const isShard = options.sources.some(({ files: { provenance: origin, listings } }) =>
      listings.length > 1 && origin?.stamps.has(stamp) && liesIn(output.folder, origin.path)
    );
    if (isShard) {
      throw new Fault("unsupported-job", "it is one shard of the input, which would be broken. Choose another name.");
    }
  }

  function checkSourceIsNoShardOf({ shards }: OldSet): void {
    const inputs = new Set(
      options.sources.flatMap(({ files: { provenance: origin } }) =>
        origin && liesIn(output.folder, origin.path) ? basename(origin.path) : []
      )
        .map(spellingIn(staging.folder)),
    );
    const given = shards.filter((shard) => inputs.has(shard));
    // All the shards together are the model.
    if (given.length === 0 || given.length === shards.length) return;
    throw new Fault(
      "unsupported-job",
      "the input is one shard of the model there, whose others would be lost. Open the whole model.",
    );
  }

  function planFor(count: number): SetPlan {
    const plan = planSet(output, survey(), count);
    const taken = overwrite ? undefined : plan.shards.find((shard) => exists(staging.pathOf(shard)));
    if (taken !== undefined) throw outputExists(staging.labelOf(taken));
    return plan;
  }

  function planWeights(layouts: readonly Layout[]): NewWeights {
    if (!isSet) {
      survey();
      return { shards: new Map([[staging.nameOf(name), staging.nameOf(files[0])]]), old: [] };
    }
    const plan = planFor(layouts.length);
    const { index } = plan;
    return {
      shards: new Map(plan.shards.map((shard, i) => [staging.nameOf(shard), staging.nameOf(files[i])])),
      index: index === undefined
        ? undefined
        : { name: staging.nameOf(index), stage: (shards) => stageIndex(index, layouts, shards) },
      old: unsharedOldFiles(staging, name, plan).map((file) => staging.nameOf(file)),
    };
  }

  async function stageIndex(index: string, layouts: readonly Layout[], shards: readonly string[]): Promise<string> {
    const key = shards.join("/");
    if (stagedIndexes.has(key)) return stagedIndexes.get(key)!;
    const bytes = encodeIndex(layouts.map(({ tensors }, i) => [posix.basename(shards[i]), tensors]));
    if (bytes.length > MAX_INDEX_BYTES) {
      const detail = `its index would take ${bytes.length} bytes, and one may have ${MAX_INDEX_BYTES}.`;
      throw explain("write", new Fault("invalid-index", detail), path);
    }
    stagedIndexes.set(key, staging.nameOf(await staging.stage(bytes, index, former)));
    return stagedIndexes.get(key)!;
  }

  async function finish(layouts: readonly Layout[]): Promise<Placed> {
    // A later save of the same source may replace this one.
    if (replaced) guarded(() => files.forEach((file) => replaced.stamps.add(stampAt(file.path)!)));
    commit.addWeights({ isPlainFile: !isSet && !replaced, plan: () => guarded(() => planWeights(layouts)) });
    return joined ? { files: [], removed: [] } : await commit.publish();
  }

  const guarded = <T>(work: () => T): T => writingTo(path, work);

  guarded(survey);
  return {
    label: quote(path),
    path,
    ordered: false,
    open: (layouts, index) =>
      guarded(() => {
        if (isSet && !firstPlan) {
          checkLoadable(name, layouts);
          firstPlan = planFor(layouts.length);
        }
        files[index] = staging.create(firstPlan?.shards[index] ?? name, former);
        return files[index];
      }),
    spool: () => spoolOf(staging.create(name), path),
    commit: finish,
    discard: () => joined ? Promise.resolve() : commit.discard(),
  };
}

/** Runs `work`, and explains its errors as failures to write `path`. */
export function writingTo<T>(path: string, work: () => T): T {
  try {
    return work();
  } catch (error) {
    throw explain("write", systemError("write", path, error), path);
  }
}

function spoolOf(file: TemporaryFile, label: string): Spool {
  return {
    write: (bytes, byteOffset) => file.write(bytes, byteOffset),
    finish: () => file.abandon(),
    async *read() {
      try {
        yield* createReadStream(file.path, { highWaterMark: SPOOL_READ_BYTES });
      } catch (error) {
        throw systemError("write", label, error);
      }
    },
    remove: () => file.remove().catch(() => {}),
  };
}
