// Where a GGUF model goes on a disk: one file, or its numbered parts.

import { readdirSync } from "node:fs";
import { basename, dirname } from "node:path";
import { UsageError } from "../../format/errors.ts";
import { quote } from "../../format/text.ts";
import { ggufModelOf, ggufPartName } from "../../formats/gguf/split.ts";
import { Commit } from "../commit/commit.ts";
import type { NewWeights } from "../commit/rename_order.ts";
import { outputExists } from "../commit/staging.ts";
import type { TemporaryFile } from "../commit/temporary_file.ts";
import type { Destination } from "../sink.ts";
import { writingTo } from "./destination.ts";
import { isGgufPath } from "./output_path.ts";

/**
 * The file at `path`. If it may be `split`, the result replaces the whole of an earlier model of that name, in one file
 * or in parts. Nothing is created before the first write.
 */
export function ggufDestination(
  path: string,
  { split, overwrite, signal }: { split: boolean; overwrite: boolean; signal: AbortSignal | undefined },
): Destination {
  const name = basename(path);
  if (!isGgufPath(path) || ggufModelOf(name) !== name) {
    throw new UsageError(
      `A GGUF model needs a path that ends in .gguf, with no number of a part, and not ${quote(path)}.`,
    );
  }
  const commit = new Commit(dirname(path), { overwrite, signal });
  const staging = commit.stagingOf(".");
  const files: TemporaryFile[] = [];
  const nameOf = (index: number, count: number): string => count > 1 ? ggufPartName(name, index, count) : name;

  /** The files that the result replaces. Throws unless it may. */
  function survey(): string[] {
    const parts = split && staging.exists
      ? readdirSync(staging.folder).filter((file) => file !== name && ggufModelOf(file) === name)
      : [];
    const old = [name, ...parts.sort()].filter((file) => staging.existing(file));
    if (old.length > 0 && !overwrite) throw outputExists(staging.labelOf(old[0]));
    return old;
  }

  function planWeights(): NewWeights {
    const shards = new Map(files.map((file, i) => [nameOf(i, files.length), staging.nameOf(file)]));
    return { shards, old: writingTo(path, survey) };
  }

  writingTo(path, survey);
  return {
    label: quote(path),
    path,
    ordered: false,
    open(layouts, index) {
      files[index] = writingTo(path, () => staging.create(nameOf(index, layouts.length)));
      return files[index];
    },
    commit() {
      commit.addWeights({ isPlainFile: !split, plan: planWeights });
      return commit.publish();
    },
    discard: () => commit.discard(),
  };
}
