import type { Stats } from "node:fs";
import { basename } from "node:path";
import { Fault } from "../../format/errors.ts";
import type { Layout } from "../../format/header_writer.ts";
import { isIndexPath } from "../../format/shard_index.ts";
import { quote } from "../../format/text.ts";
import { spellingIn } from "../../io/files/file_names.ts";
import { stampAt } from "../../io/files/open_file.ts";
import { parseScratchName } from "../../io/files/scratch_names.ts";
import { exists, systemError } from "../../io/files/system_error.ts";
import type { Destination, Placed } from "../sink.ts";
import { lockFolder } from "./folder_lock.ts";
import { settleJournals } from "./leftovers.ts";
import { checkLoadable, interpret, liesIn, type PathOptions } from "./output_path.ts";
import { findOldSet, type OldSet, planSet, replaceSet, type SetPlan } from "./shard_set.ts";
import { outputExists, Staging } from "./staging.ts";
import type { TemporaryFile } from "./temporary_file.ts";

/** How to write to a path. */
export interface DestinationOptions extends PathOptions {
  readonly overwrite: boolean;
  readonly signal: AbortSignal | undefined;
}

/** A file or a set of shards at `path`. Nothing is created before the first write. Throws a `Fault`. */
export function fileDestination(path: string, options: DestinationOptions): Destination {
  const output = interpret(path, options);
  const { name, isSet, replaced } = output;
  const { overwrite, signal } = options;
  const staging = new Staging(output.folder);
  const files: TemporaryFile[] = [];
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
    const isShard = options.sources.some(({ origin, listings }) =>
      listings.length > 1 && origin?.stamps.has(stamp) && liesIn(output.folder, origin.path)
    );
    if (isShard) {
      throw new Fault("unsupported-job", "it is one shard of the input, which would be broken. Choose another name.");
    }
  }

  function checkSourceIsNoShardOf({ shards }: OldSet): void {
    const inputs = new Set(
      options.sources.flatMap(({ origin }) => origin && liesIn(output.folder, origin.path) ? basename(origin.path) : [])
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

  async function commit(layouts: readonly Layout[]): Promise<Placed> {
    const stamps = files.map((file) => stampAt(file.path)!);
    using lock = isSet || replaced ? await lockFolder(staging.folder, signal) : undefined;
    if (lock) await settleJournals(staging.folder);
    const plan = isSet ? planFor(layouts.length) : void survey();
    // A later save of the same source may replace this one.
    for (const stamp of stamps) replaced?.stamps.add(stamp);
    if (plan) await replaceSet({ staging, lock: lock!, plan, layouts, files, former });
    else await staging.publish(files[0], name, { overwrite });
    const names = plan ? [...plan.shards, ...plan.index === undefined ? [] : [plan.index]] : [name];
    const removed = plan?.old.filter((file) => !exists(staging.pathOf(file)) && !parseScratchName(file)) ?? [];
    return { files: names.map((file) => staging.labelOf(file)), removed: removed.map((file) => staging.labelOf(file)) };
  }

  function guarded<T>(work: () => T): T {
    try {
      return work();
    } catch (error) {
      throw systemError("write", path, error);
    }
  }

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
        return files[index] = staging.create(firstPlan?.shards[index] ?? name, former);
      }),
    commit: (layouts) => commit(layouts).catch((error) => Promise.reject(systemError("write", path, error))),
    discard: () => staging.discard(),
  };
}
