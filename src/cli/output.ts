// What the commands that write a model have in common.
import type { JobOptions } from "../engine/job_options.ts";
import { TensorfileError, UsageError } from "../format/errors.ts";
import { CODE_NAME } from "../format/file_kinds.ts";
import { counted, escapeText, quote, quoteSome, size } from "../format/text.ts";
import type { LeftBehind } from "../model/home.ts";
import type { ModelSource } from "../model/model_source.ts";
import { isUrl } from "../open/input.ts";
import { locationOf } from "../ops/locate.ts";
import { staleNotesOf } from "../ops/stale_notes.ts";
import type { SavedModel, SaveModelOptions } from "../write/folder/save_model.ts";
import type { Saved } from "../write/write.ts";
import type { Arguments, CommandUsage } from "./arguments.ts";
import type { Report } from "./command.ts";

/** The options that say where a model goes. */
export const OUTPUT_OPTIONS: CommandUsage["options"] = {
  output: { short: "o", value: "OUTPUT", help: "a file, or a folder, where a sharded input keeps its shards" },
  "max-shard-size": { value: "SIZE", help: "write shards of at most this size, such as 5GB or 512MiB" },
  force: { help: "replace an existing output" },
};

/** The options of a command that can write a whole model. */
export const MODEL_OUTPUT_OPTIONS: CommandUsage["options"] = {
  ...OUTPUT_OPTIONS,
  "only-weights": {
    help: "from a folder to a folder, do not carry the configuration, the tokenizer and the rest along",
  },
};

/** The option of the commands whose output may be their input. */
export const IN_PLACE_OPTION: CommandUsage["options"] = { "in-place": { help: "replace the input, atomically" } };

/** Where and how to save. */
export interface SaveDestination {
  readonly target: string;
  readonly options: SaveModelOptions;
}

/** Checks the options of the output now. The result says how to save what was made of a model. */
export function outputOf(args: Arguments, job: () => JobOptions): (model?: ModelSource) => SaveDestination {
  const inPlace = args.has("in-place");
  const output = args.one("output");
  const maxShardSize = args.one("max-shard-size");
  if (inPlace === (output !== undefined)) {
    throw new UsageError(inPlace ? "Give -o or --in-place, not both." : "Give -o OUTPUT.");
  }
  if (isUrl(output ?? args.operands[0])) throw new UsageError("The output must be a local path: give -o OUTPUT.");
  return (model) => {
    const options = {
      maxShardSize,
      overwrite: inPlace || args.has("force"),
      ...(inPlace || args.has("only-weights")) && { onlyWeights: true },
      ...job(),
    };
    if (!model) return { target: output!, options };
    if (model.size === 0) throw new TensorfileError("unsupported-job", "Cannot write: the input holds no tensor.");
    const { path, sharded } = locationOf(model);
    const target = output ?? path;
    return { target, options: { ...options, keepShards: sharded && !target.endsWith(".safetensors") } };
  };
}

/** Says what was written, after the command's own `notes`. */
export function reportSaved(
  saved: Saved | SavedModel,
  notes: readonly string[] = [],
  { isResigned = false } = {},
): Report {
  const { files, removed, tensors, byteLength, unsharedKeys } = saved;
  const all = [
    ...new Set([...notes, ..."carried" in saved ? folderNotesOf(saved) : []]),
    ...removalNotes(removed),
    ...staleNotesOf(saved, { isResigned }),
    ...unsharedKeys.map((key) => `Left out the metadata ${quote(key)}: the input's shards do not agree on it.`),
  ];
  const place = `${files.length > 1 ? `${counted(files.length - 1, "shard")} and ` : ""}${escapeText(files.at(-1)!)}`;
  return {
    json: saved,
    notes: all,
    notesAreResult: true,
    lines: () => [`Wrote ${counted(tensors, "tensor")} (${size(byteLength)}) to ${place}`],
  };
}

/** A sentence on the files of an old model that were deleted, if any were. */
export function removalNotes(removed: readonly string[]): string[] {
  return removed.length > 0 ? [`Deleted what was left of the old model: ${quoteSome(removed)}.`] : [];
}

function folderNotesOf({ carried, edited, leftBehind, tied, duplicates, notes }: SavedModel): string[] {
  const code = carried.filter((name) => CODE_NAME.test(name));
  const { names, byteLength } = duplicates;
  return [
    ...notes,
    ...tied.map(({ head, embeddings }) =>
      `Left out ${quote(head)}: the configuration ties it to ${quote(embeddings)}, which is equal.`
    ),
    ...names.length > 0
      ? [`Wrote a copy for each further name of a tensor, which takes ${size(byteLength)}: ${quoteSome(names, 3)}.`]
      : [],
    ...carried.length > 0 ? [`Carried along ${quoteSome(carried)}.`] : [],
    ...code.length > 0 ? [`That includes the model's own code, which a loader may run: ${quoteSome(code)}.`] : [],
    ...edited.map(({ name, changes }) => `In ${quote(name)}, ${changes.join(" and ")}.`),
    ...leftBehindNotes(leftBehind),
  ];
}

/** A sentence for each reason to leave files behind. */
export function leftBehindNotes(files: readonly LeftBehind[]): string[] {
  return Array.from(
    Map.groupBy(files, ({ reason }) => reason),
    ([reason, some]) => `Left behind ${quoteSome(some.map(({ name }) => name))}: ${reason}.`,
  );
}
