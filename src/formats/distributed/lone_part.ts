// Refuses a single file of a distributed checkpoint. It looks like a checkpoint, but holds only a part of the model.
import type { Steps } from "../../engine/steps.ts";
import { lastStepOf } from "../../format/file_kinds.ts";
import { partOfCheckpoint, unsupported } from "../faults.ts";
import type { JoinedCheckpoint } from "../join.ts";
import type { NamingOptions } from "../naming.ts";

const ZERO_PARTITION =
  /(?:^|\.)(?:single_partition_of_fp32_groups|fp32_flat_groups|local_sub_partitions_of_fp32_groups)\b/;
const DEEPSPEED_FILE = /^(?:layer_\d+-model|(?:layer_\d+_)?expert_\d+_mp_rank)_\d+[-_]model_states\.pt$/;
const CANNOT_JOIN = "and not a whole model. Joining such parts takes the trainer that wrote them";

/** Throws a `Fault` for a name that only a part of a distributed checkpoint has. */
export function checkNameIsWhole(path: string): void {
  const name = lastStepOf(path);
  if (name.endsWith(".distcp")) throw partOfCheckpoint("one rank's file of a PyTorch distributed checkpoint");
  if (/^(?:__\d+)?\.metadata$/.test(name)) {
    throw partOfCheckpoint("the table of contents of a PyTorch distributed checkpoint");
  }
  if (/^model_world_size_(?!1_)\d+_rank_\d+\.pt$/.test(name)) {
    throw partOfCheckpoint("one rank's file of a training run");
  }
  if (DEEPSPEED_FILE.test(name)) throw unsupported(`it is one layer of a DeepSpeed checkpoint, ${CANNOT_JOIN}`);
}

/** Throws a `Fault` if the content of a checkpoint shows that it is a part of a distributed one. */
export function* checkIsWhole(
  { tensors, summary }: JoinedCheckpoint,
  { select }: NamingOptions,
  namesBeside: () => Steps<readonly string[]>,
): Steps<void> {
  const { prefix = "", skipped, others } = summary;
  const isPartition = (path: string): boolean => ZERO_PARTITION.test(path);
  if (others.some(({ what }) => what === "torch.distributed.checkpoint.metadata.Metadata")) {
    throw partOfCheckpoint("the table of contents of a PyTorch distributed checkpoint");
  }
  if (skipped.some(({ what }) => /torch\.distributed\..*(?:ShardedTensor|DTensor)/.test(what))) {
    throw unsupported(`it is one rank's file of a training run, ${CANNOT_JOIN}`);
  }
  if (isPartition(prefix) || tensors.keys().some(isPartition) || skipped.some(({ path }) => isPartition(path))) {
    throw partOfCheckpoint("one rank's optimizer state of a DeepSpeed ZeRO checkpoint");
  }
  const settings = new Map(others.map(({ path, what }) => [path, what]));
  if (!settings.has("dp_world_size") && !settings.has("ds_version")) return;
  if (tensors.values().some(({ byteLength }) => byteLength === 0)) {
    throw partOfCheckpoint("a file of a DeepSpeed ZeRO checkpoint with empty tensors in place of the weights");
  }
  if (Number(settings.get("mp_world_size")) > 1) {
    throw unsupported(`it is one model-parallel rank of a DeepSpeed checkpoint, ${CANNOT_JOIN}`);
  }
  // ZeRO stages 1 and 2 keep a copy of the weights in this file. Some publishers ship only that, so it is refused only
  // if the optimizer states, which have the master weights, lie beside it.
  if (select === undefined && (yield* namesBeside()).some((name) => name.endsWith("_optim_states.pt"))) {
    const fault = partOfCheckpoint("one file of a DeepSpeed ZeRO checkpoint, whose master weights are in the others");
    fault.message +=
      ' To take the copy of the weights that it holds, which may be rounded or incomplete, use { select: "module" }.';
    throw fault;
  }
}
