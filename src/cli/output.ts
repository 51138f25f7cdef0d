// What the commands that write a model have in common.
import { escapeText, type JobOptions, quote, type Saved, type SaveOptions } from "../../mod.ts";
import { locate } from "../ops/mod.ts";
import type { Arguments, Usage } from "./arguments.ts";
import type { Report } from "./command.ts";
import { counted, size } from "./text.ts";

/** The options that say where a model goes. */
export const OUTPUT_OPTIONS: Usage["options"] = {
  output: { short: "o", value: "OUTPUT", help: "a file, or a folder, where a sharded input keeps its shards" },
  "max-shard-size": { value: "SIZE", help: "write shards of at most this size, such as 5GB or 512MiB" },
  force: { help: "replace an existing output" },
};

/** Where and how to save what was made of the command's first input. */
export function outputOf(args: Arguments, job: () => JobOptions): { target: string; options: SaveOptions } {
  const inPlace = args.has("in-place"), output = args.one("output");
  if (inPlace === (output !== undefined)) {
    throw new TypeError(inPlace ? "Give -o or --in-place, not both." : "Give -o OUTPUT.");
  }
  const { path, sharded, fileName } = locate(args.operands[0]), target = output ?? path;
  const keepShards = sharded && !target.endsWith(".safetensors");
  const overwrite = inPlace || args.has("force");
  return { target, options: { maxShardSize: args.one("max-shard-size"), keepShards, fileName, overwrite, ...job() } };
}

/** Says what was written, after the command's own `notes`. */
export function reportSaved(saved: Saved, notes: readonly string[] = []): Report {
  const { files, tensors, byteLength, staleKeys, unsharedKeys } = saved;
  const all = [
    ...notes,
    ...staleKeys.map((key) => `Removed the metadata ${quote(key)}: it was a hash of data that has changed.`),
    ...unsharedKeys.map((key) => `Left out the metadata ${quote(key)}: the input's shards do not agree on it.`),
  ];
  const place = `${files.length > 1 ? `${files.length - 1} shards and ` : ""}${escapeText(files.at(-1)!)}`;
  return {
    json: { ...saved, notes: all },
    lines: () => [...all, `Wrote ${counted(tensors, "tensor")} (${size(byteLength)}) to ${place}`],
  };
}
