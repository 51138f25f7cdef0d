// The order of a commit's renames, which decides what a loader sees if the writer is killed between two of them.

import { readdirSync } from "node:fs";
import { posix } from "node:path";
import { isIndexPath } from "../../format/shard_index.ts";
import { spellingIn } from "../../io/files/file_names.ts";
import { isFolder } from "../../io/files/folder.ts";
import type { FileRename, Journal } from "../../io/files/journal.ts";
import { stampAt } from "../../io/files/open_file.ts";
import { within } from "../../io/files/paths.ts";
import { scratchName } from "../../io/files/scratch_names.ts";
import { isPresent } from "../../io/files/system_error.ts";

/** The finished weights of one model. Names are paths from the commit's folder. */
export interface NewWeights {
  /** The temporary name of each shard, by its final one. A model of one file is a lone shard. */
  readonly shards: ReadonlyMap<string, string>;
  readonly index?: {
    readonly name: string;
    /** Writes an index that calls the shards by these names, and gives its temporary name. */
    stage(shards: readonly string[]): Promise<string>;
  };
  /** The files of the model that they replace, with its indexes first. */
  readonly old: readonly string[];
}

/** Everything that a commit changes. */
export interface FolderChanges {
  /** The temporary name of each new file, by its final one. */
  readonly added: ReadonlyMap<string, string>;
  /** Those of them that are weights, each index after its shards. */
  readonly weights: readonly string[];
  /** The files that go, and are not replaced. */
  readonly removed: readonly string[];
}

const STEM = String.raw`^(?:(?:pytorch_|diffusion_pytorch_|adapter_)?model|consolidated)(?:\.[^.]+)?`;
const INDEX = String.raw`(?:\.[^.]+)?\.index(?:\.[^.]+)?\.json$`;
/** The files from which transformers, diffusers and PEFT start, with the one that they prefer first. */
const ENTRY_NAMES: readonly RegExp[] = [
  new RegExp(String.raw`${STEM}\.safetensors$`),
  new RegExp(String.raw`${STEM}\.safetensors${INDEX}`),
  new RegExp(String.raw`${STEM}\.bin$`),
  new RegExp(String.raw`${STEM}\.bin${INDEX}`),
  // diffusers starts from this alone. It is last so that it appears after everything else.
  /^model_index\.json$/,
];
/** vLLM reads the shards without their index, but not without one of these. */
const CONFIG_NAMES = ["config.json", "adapter_config.json", "params.json"];

/** The place of a file in `ENTRY_NAMES`, or -1. */
function preferenceOf(name: string): number {
  return ENTRY_NAMES.findIndex((pattern) => pattern.test(posix.basename(name)));
}

function isEntry(name: string): boolean {
  return preferenceOf(name) >= 0;
}

function isConfig(name: string): boolean {
  return CONFIG_NAMES.includes(posix.basename(name));
}

function depthOf(name: string): number {
  return name.split("/").length;
}

/** Sorts the new files of a folder so that a loader finds nothing to start from until all else is there. */
export function inOrderOfAppearance(names: Iterable<string>): string[] {
  const stageOf = (name: string): number => {
    // A configuration with no weights does not load, but weights with no configuration can, so they come after it.
    if (isEntry(name)) return 2;
    return isConfig(name) || isIndexPath(name) ? 1 : 0;
  };
  return [...names].sort((a, b) =>
    stageOf(a) - stageOf(b) || depthOf(b) - depthOf(a) || preferenceOf(a) - preferenceOf(b)
  );
}

function setAside(folder: string, name: string): FileRename {
  return { from: name, to: posix.join(posix.dirname(name), scratchName("old")), stamp: stampAt(within(folder, name)) };
}

/**
 * The order for any changes. The files that loaders start from are set aside first and appear last, so the folder does
 * not open while it is a mix. That includes those that stay, such as a `pytorch_model.bin` that a loader would fall
 * back on.
 */
export function closedOrder(folder: string, { added, removed }: FolderChanges): Journal {
  const going = [...added.keys(), ...removed].filter((name) => isPresent(within(folder, name)));
  const kept = startingPoints(folder, [...added.keys(), ...removed]);
  const hiding = inOrderOfAppearance([...going, ...kept]).reverse().map((name) => setAside(folder, name));
  const sources = new Map([
    ...hiding.filter(({ from }) => kept.includes(from)).map(({ from, to }) => [from, to] as const),
    ...added,
  ]);
  const placing = inOrderOfAppearance(sources.keys()).map((name) => ({ from: sources.get(name)!, to: name }));
  const opens = ({ to }: FileRename): boolean => isEntry(to);
  return { closesFolder: true, phases: [hiding, placing.filter((rename) => !opens(rename)), placing.filter(opens)] };
}

/** The other files that a loader could start from, at the top of `folder` and beside the `changed` ones. */
function startingPoints(folder: string, changed: readonly string[]): string[] {
  const byFolder = Map.groupBy(changed, posix.dirname);
  return [...new Set([".", ...byFolder.keys()])].flatMap((inner) => {
    const path = within(folder, inner);
    const spelled = spellingIn(path);
    const own = new Set(byFolder.get(inner)?.map((name) => spelled(posix.basename(name))));
    const isStart = (name: string): boolean => isEntry(name) || isConfig(name);
    return readdirSync(path).filter((name) => isStart(name) && !own.has(name) && !isFolder(within(path, name)))
      .map((name) => posix.join(inner, name));
  });
}

/** Makes further temporary files for `openOrder`. Each takes the name of a file, and gives that of the new one. */
export interface Duplicator {
  link(name: string): Promise<string>;
  copy(name: string): Promise<string>;
}

/**
 * The order for the weights of one model and nothing else. The folder opens as the whole old model or the whole new one
 * at every moment, because one rename of the index or of the single file switches between them. The parts of a GGUF
 * model have no index, so for a moment they may not open at all.
 */
export async function openOrder(folder: string, weights: NewWeights, duplicator: Duplicator): Promise<Journal> {
  const { shards, index, old } = weights;
  const stampOf = (name: string): string | undefined => stampAt(within(folder, name));
  const taken = [...shards.keys()].filter((name) => isPresent(within(folder, name)));
  const hiding = old.filter((name) => !shards.has(name) && name !== index?.name).map((name) => setAside(folder, name));
  const placing = Array.from(shards, ([to, from]) => ({ from, to }));
  const journalOf = (...phases: FileRename[][]): Journal => ({ closesFolder: false, phases });
  if (!index && shards.size > 1) {
    // Nothing switches between two sets of parts that have no index. No new part appears while an old one is there.
    return { closesFolder: true, phases: [[...hiding, ...taken.map((name) => setAside(folder, name))], placing] };
  }
  if (!index && taken.length === 0) return journalOf(placing, hiding);
  // A single file hides its index. Replacing it cannot be undone, so that comes last.
  if (!index) return journalOf(hiding, [{ ...placing[0], stamp: stampOf(taken[0]) }]);

  const final = await index.stage([...shards.keys()]);
  const stamp = stampOf(index.name);
  const backup = stamp === undefined ? undefined : await duplicator.copy(index.name);
  if (taken.length === 0) return journalOf(placing, [{ from: final, to: index.name, stamp, backup }], hiding);

  // The old shards have the names that the new ones need. Meanwhile, an interim index names the temporary files.
  const interim = await index.stage([...shards.values()]);
  const linking: FileRename[] = [];
  for (const [to, temporary] of shards) linking.push({ from: await duplicator.link(temporary), to });
  return journalOf(
    [{ from: interim, to: index.name, stamp, backup }],
    [...hiding, ...taken.map((name) => setAside(folder, name)), ...linking],
    [{ from: final, to: index.name, stamp: stampOf(interim) }],
  );
}
