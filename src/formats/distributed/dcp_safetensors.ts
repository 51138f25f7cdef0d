// PyTorch's distributed checkpoints as each rank's own safetensors files. Names repeat across them, and the metadata
// says where each part goes.
import { UsageRangeError } from "../../format/errors.ts";
import { lastStepOf, RANK_SHARD_NAME } from "../../format/file_kinds.ts";
import { readHeader } from "../../format/header_reader.ts";
import type { Metadata } from "../../format/header_scanner.ts";
import { membersOf } from "../../format/json.ts";
import { counted, quote } from "../../format/text.ts";
import { bytesAt } from "../../tensor/expression.ts";
import { toSizes } from "../array.ts";
import { emptyContainer } from "../container.ts";
import { bytesOf, partOf } from "../extent.ts";
import { corrupt, partOfCheckpoint } from "../faults.ts";
import { type FileSet, inRankOrder } from "../file_set.ts";
import type { PickleValue } from "../pytorch/values.ts";
import { assemble, type Fragment } from "./assemble.ts";
import { checkNoRankIsMissing, type ShardedTensor } from "./completeness.ts";

/** The metadata key that gives each tensor's offsets. */
const SHARDING_KEY = "DCP_SHARDING_INFO";

/** The form that `HuggingFaceStorageWriter` writes. */
export const DCP_SAFETENSORS: FileSet<Map<string, Fragment>> = {
  kind: "set",
  filesAmong: (names) => names.filter((name) => RANK_SHARD_NAME.test(name)),
  read(extent, file) {
    const { source, byteLength } = extent;
    const start = (end: number): Uint8Array => bytesOf(partOf(extent, 0, end));
    const { entries, metadata } = readHeader({ byteLength, start }, { source });
    const sharding = membersOf(metadata[SHARDING_KEY]);
    return new Map(Array.from(entries, ([name, entry]) => {
      const offsets = membersOf(sharding.get(name)).get("saved_offsets") as PickleValue | undefined;
      if (!offsets) throw corrupt(`its metadata does not say where its part of ${quote(name)} goes`);
      return [name, { offsets: toSizes(offsets), expression: bytesAt(source, entry.byteOffset, entry), file }];
    }));
  },
  needsConfig: true,
  join(files, { ranks: given, config }) {
    const names = [...files.keys()];
    if (given !== undefined && !(Number.isSafeInteger(given) && given > 0)) {
      throw new UsageRangeError(`The number of ranks must be a whole number above 0, not ${given}.`);
    }
    const { length: ranks } = inRankOrder(names, RANK_SHARD_NAME, { first: 1, count: given });
    inRankOrder(names, /-model-(\d+)-/, { first: 1, count: Number(/-of-(\d+)/.exec(names[0])![1]) });
    const byName = Map.groupBy([...files.values()].flatMap((file) => [...file]), ([name]) => name);
    const tensors = Array.from(byName, ([name, pairs]) => shardedTensorOf(name, pairs.map(([, fragment]) => fragment)));
    if (given === undefined) checkNoRankIsMissing(tensors, ranks, config);
    const container = emptyContainer("dcp-safetensors");
    for (const tensor of tensors) {
      const { name, dtype, shape, fragments } = tensor;
      container.tensors.push({
        path: name,
        group: undefined,
        found: { dtype, shape, join: () => assemble(tensor, fragments) },
      });
    }
    container.notes.push(`Joined the files of ${counted(ranks, "rank")}.`);
    return container;
  },
};

function shardedTensorOf(name: string, fragments: readonly Fragment[]): ShardedTensor {
  const { dtype, shape: first } = fragments[0].expression;
  const shape = first.map((_, axis) =>
    fragments.reduce((end, { offsets, expression }) => Math.max(end, offsets[axis] + expression.shape[axis] || 0), 0)
  );
  return { name, dtype, shape, fragments };
}

/** Throws a `Fault` for one rank's safetensors file of a distributed checkpoint. */
export function checkIsNoRankShard(path: string, metadata: Metadata): void {
  const sharding = metadata[SHARDING_KEY];
  const isOffset = (tensor: unknown): boolean =>
    membersOf(membersOf(tensor).get("saved_offsets")).values().some(Boolean);
  if (sharding !== undefined && (/^shard-\d+-/.test(lastStepOf(path)) || membersOf(sharding).values().some(isOffset))) {
    throw partOfCheckpoint("one rank's file of a PyTorch distributed checkpoint");
  }
}
