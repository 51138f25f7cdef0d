// The files of a distributed checkpoint each look like a checkpoint. Converting one would give a part of the model.
import { basename, dirname } from "node:path";
import { visibleNames } from "../io/files/folder.ts";
import { membersOf } from "../format/json.ts";
import { TensorfileError } from "../format/errors.ts";
import { elementCount } from "../format/shape.ts";
import type { Unchecked } from "./checkpoint.ts";
import { partOfCheckpoint } from "../readers/checkpoint/faults.ts";
import type { Usage } from "../readers/checkpoint/pickle.ts";

const ZERO_PARTITION =
  /(?:^|\.)(?:single_partition_of_fp32_groups|fp32_flat_groups|local_sub_partitions_of_fp32_groups)\b/;
const RANK_TENSOR = /^torch\.distributed\..*\b(?:DTensor|ShardedTensor)$/;
const DEEPSPEED_FILE = /^(?:layer_\d+-model|(?:layer_\d+_)?expert_\d+_mp_rank)_\d+[-_]model_states\.pt$/;

/** Throws a `Fault` for a name that only a part of a distributed checkpoint has. */
export function checkNameIsWhole(path: string): void {
  const name = basename(path);
  if (name.endsWith(".distcp")) throw partOfCheckpoint("one rank's file of a PyTorch distributed checkpoint", "DCP");
  if (/^model_world_size_(?!1_)\d+_rank_\d+\.pt$/.test(name)) {
    throw partOfCheckpoint("one rank's file of a training run", "ranks");
  }
  if (DEEPSPEED_FILE.test(name)) throw partOfCheckpoint("one layer of a DeepSpeed checkpoint", "ZeRO");
}

/** Throws a `Fault` if the content of a checkpoint shows that it is a part of a distributed one. */
export function checkIsWhole(
  path: string,
  { model, containers }: Unchecked,
  { usage, select }: { usage: Usage; select?: string },
): void {
  if (usage.globals.has("torch.distributed.checkpoint.metadata.Metadata")) {
    throw partOfCheckpoint("the table of contents of a PyTorch distributed checkpoint", "DCP");
  }
  if (
    usage.globals.values().some((name) => RANK_TENSOR.test(name)) &&
    model.summary.skipped.some(({ what }) => what !== "not selected")
  ) {
    throw partOfCheckpoint("one rank's file of a training run", "ranks");
  }
  const sharding = model.metadata.DCP_SHARDING_INFO;
  const isOffset = (tensor: unknown): boolean =>
    membersOf(membersOf(tensor).get("saved_offsets")).values().some(Boolean);
  if (sharding !== undefined && (/^shard-\d+-/.test(basename(path)) || membersOf(sharding).values().some(isOffset))) {
    throw partOfCheckpoint("one rank's file of a PyTorch distributed checkpoint", "DCP in safetensors");
  }

  const { prefix = "", skipped } = model.summary, isPartition = (path: string): boolean => ZERO_PARTITION.test(path);
  if (isPartition(prefix) || model.keys().some(isPartition) || skipped.some(({ path }) => isPartition(path))) {
    throw partOfCheckpoint("one rank's optimizer state of a DeepSpeed ZeRO checkpoint", "ZeRO");
  }
  const settings = new Map(containers.flatMap(({ others }) => others.map(({ path, what }) => [path, what])));
  if (!settings.has("dp_world_size") && !settings.has("ds_version")) return;
  if (model.keys().some((name) => elementCount(model.info(name).shape) === 0)) {
    throw partOfCheckpoint("a file of a DeepSpeed ZeRO checkpoint with empty tensors in place of the weights", "ZeRO");
  }
  if (Number(settings.get("mp_world_size")) > 1) {
    throw partOfCheckpoint("one model-parallel rank of a DeepSpeed checkpoint", "ranks");
  }
  // Stages 1 and 2 keep a copy of the module here, and some publishers ship just that file.
  if (select === undefined && hasOptimizerFiles(dirname(path))) {
    const fault = partOfCheckpoint(
      "one file of a DeepSpeed ZeRO checkpoint, whose master weights are in the others",
      "ZeRO",
    );
    fault.message +=
      ' To take the copy of the weights that it holds, which may be rounded or incomplete, select "module".';
    throw fault;
  }
}

function hasOptimizerFiles(folder: string): boolean {
  try {
    return visibleNames(folder).some((name) => name.endsWith("_optim_states.pt"));
  } catch (error) {
    if (error instanceof TensorfileError) return false;
    throw error;
  }
}
