// One `torch.save` file for each rank, as verl and other trainers write them. Each holds that rank's part of every DTensor.
import { quote } from "../../format/text.ts";
import { type CheckpointTensor, expressionOf, toSize, type UnsupportedTensor } from "../array.ts";
import { type Container, emptyContainer } from "../container.ts";
import { corrupt, unsupported } from "../faults.ts";
import { type FileSet, inRankOrder } from "../file_set.ts";
import { listTorch } from "../pytorch/archive.ts";
import { attribute, PickleCall, type PickleValue } from "../pytorch/values.ts";
import { assemble, type Fragment, partsMismatch } from "./assemble.ts";
import { differenceAmong, type Replica } from "./replicas.ts";

const RANK_NAME = /rank[_-]?(\d+)\.(?:pt|pth|bin)$/;
const NOT_THE_MODEL = /optim|extra_state|rng|sched|^data/;

/** One rank's entry for a tensor. */
interface RankEntry {
  readonly file: string;
  readonly found: CheckpointTensor;
}

/** A rank's local tensor, with its place in the device mesh. */
interface LocalShard extends Replica {
  readonly coordinate: readonly number[];
  /** Which group of experts it is a part of, if each group is a DTensor of its own. */
  readonly expertGroup: number;
}

/** The files of all ranks. */
export const DTENSOR: FileSet<Container> = {
  kind: "set",
  // Where verl puts it.
  usualFolders: ["actor"],
  filesAmong(names) {
    const ranks = names.filter((name) => RANK_NAME.test(name) && !NOT_THE_MODEL.test(name));
    const sets = Map.groupBy(ranks, (name) => name.replace(RANK_NAME, ""));
    return sets.size === 1 && (ranks.length > 1 || ranks[0].includes("world_size")) ? ranks : [];
  },
  read: listTorch,
  join(files) {
    const names = [...files.keys()];
    const worldSize = /world_size_(\d+)/.exec(names[0])?.[1];
    const ranks = inRankOrder(names, RANK_NAME, { count: worldSize === undefined ? undefined : Number(worldSize) })
      .flat();
    const all = ranks.flatMap((file) => files.get(file)!.tensors.map((tensor) => ({ ...tensor, file })));
    if (ranks.length > 1 && !all.some(({ found }) => "distributed" in found)) {
      throw unsupported("the files of its ranks hold no DTensor, so nothing says how their tensors join");
    }
    const { others, nonStateTensors } = files.get(ranks[0])!;
    const container = { ...emptyContainer("dtensor"), others, nonStateTensors };
    for (const [file, { members }] of files) {
      for (const [name, member] of members) container.members.set(`${file}:${name}`, member);
    }
    for (const [path, shares] of Map.groupBy(all, ({ path }) => path)) {
      container.tensors.push({ path, group: shares[0].group, found: joinRanks(path, shares) });
    }
    return container;
  },
};

function joinRanks(name: string, shares: readonly RankEntry[]): CheckpointTensor {
  const [{ found: first }] = shares;
  const shapeOf = (found: CheckpointTensor): string =>
    "code" in found ? `${found.distributed?.shape}` : `plain ${found.shape}`;
  const odd = shares.find(({ found }) => shapeOf(found) !== shapeOf(first));
  if (odd) throw partsMismatch({ name }, `has one shape in ${quote(shares[0].file)} and another in ${quote(odd.file)}`);
  // Every rank has its own copy of a plain tensor, such as a buffer.
  if ("extent" in first) {
    const replicas = shares.flatMap(({ file, found }) => "extent" in found ? [{ file, array: found }] : []);
    return differenceAmong(replicas) ?? first;
  }
  if (!("code" in first) || !first.distributed) return first;

  const { shape, spec } = first.distributed;
  const placements = attribute(spec, "placements");
  const copies: LocalShard[] = [];
  if (!Array.isArray(placements)) throw corrupt(`the DTensor ${quote(name)} has no placements`);
  const odder = placements.find((placement) =>
    !/\.(?:Replicate|Shard|_StridedShard)$/.test((placement as PickleCall)?.name)
  );
  if (odder !== undefined) return refusal(`the placement ${quote(String((odder as PickleCall)?.name))}`);
  for (const { file, found } of shares) {
    const { local: array, spec } = (found as UnsupportedTensor).distributed!;
    const place = attribute(attribute(spec, "mesh"), "_coordinate_on_dim");
    if (!("extent" in array)) return array;
    // A rank outside the mesh holds nothing of it.
    if (!Array.isArray(place)) continue;
    if (place.length !== placements.length) throw corrupt(`the mesh of the DTensor ${quote(name)} does not fit it`);
    // Along a replicated axis of the mesh, all ranks get the same coordinate.
    const coordinate = place.map((index, axis) => dimOf(placements[axis]) === undefined ? 0 : toSize(index));
    copies.push({ file, array, coordinate, expertGroup: expertGroupOf(name, attribute(spec, "mesh")) });
  }
  const replicas = [...Map.groupBy(copies, ({ coordinate, expertGroup }) => `${expertGroup} ${coordinate}`).values()];
  const difference = replicas.values().map(differenceAmong).find(Boolean);
  if (difference) return difference;
  const locals = replicas.map(([local]) => local);
  const [some] = locals;
  if (!some) throw partsMismatch({ name }, "is in the mesh of no rank");
  const counts = placements.map((_, axis) =>
    locals.reduce((most, { coordinate }) => Math.max(most, coordinate[axis] + 1), 0)
  );
  const orders = shape.map((_, dim) => cuttingOrder(spec, { dim, rank: shape.length, counts }));
  if (orders.includes(undefined) || some.array.dtype === "F4") return refusal("strided or packed shards");

  const fragmentOf = ({ file, array, coordinate, expertGroup }: LocalShard): Fragment => {
    const offsets = shape.map((length, dim) => {
      let start = dim === 0 ? expertGroup * length : 0;
      for (const axis of orders[dim]!) {
        // As `torch.chunk` cuts: the last ranks get less, or nothing.
        const step = Math.ceil(length / counts[axis]);
        const skipped = Math.min(length, step * coordinate[axis]);
        [start, length] = [start + skipped, Math.min(step, length - skipped)];
      }
      if (length === array.shape[dim] || array.shape.includes(0)) return start;
      throw partsMismatch(
        { name },
        `should have ${length} items along axis ${dim} in ${quote(file)}, which has ${array.shape[dim]}`,
      );
    });
    return { offsets, expression: expressionOf(array), file };
  };
  const { dtype } = some.array;
  const groups = locals.reduce((most, { expertGroup }) => Math.max(most, expertGroup + 1), 0);
  const whole = { name, dtype, shape: shape.map((length, dim) => dim === 0 ? groups * length : length) };
  return { dtype, shape: whole.shape, join: () => assemble(whole, locals.map(fragmentOf)) };
}

/**
 * VeOmni gives each rank one group of the experts, as a DTensor on a part of the mesh. The rank's place on the axis `ep`
 * of the whole mesh says which.
 */
function expertGroupOf(name: string, mesh: PickleValue | undefined): number {
  const listOf = (value: PickleValue | undefined): PickleValue[] => Array.isArray(value) ? value : [];
  const axesOf = (mesh: PickleValue | undefined): PickleValue[] =>
    listOf(attribute(mesh, "_mesh_dim_names") ?? attribute(mesh, "mesh_dim_names"));
  const root = attribute(mesh, "_root_mesh");
  const axis = axesOf(root).indexOf("ep");
  const isGroup = !axesOf(mesh).includes("ep") && (axesOf(mesh).includes("ep_fsdp") || name.includes(".experts."));
  return isGroup && axis >= 0 ? toSize(listOf(attribute(root, "_coordinate_on_dim"))[axis]) : 0;
}

function refusal(what: string): UnsupportedTensor {
  return { code: "unsupported-checkpoint", reason: `a DTensor with ${what}, which we do not join` };
}

function dimOf(placement: PickleValue): number | undefined {
  const dim = attribute(placement, "dim");
  return typeof dim === "number" ? dim : undefined;
}

/**
 * The axes of the mesh that cut `dim` of a tensor, in the order in which they do. That is left to right, unless the
 * tensor says otherwise. FSDP over tensor parallelism says so with a strided shard, which cuts after the axes to its right.
 */
function cuttingOrder(
  spec: PickleValue,
  { dim, rank, counts }: { dim: number; rank: number; counts: readonly number[] },
): number[] | undefined {
  const placements = attribute(spec, "placements") as PickleValue[];
  const declared = attribute(spec, "shard_order");
  const axes = [...placements.keys()].filter((axis) => [dim, dim - rank].includes(dimOf(placements[axis])!));
  const isStrided = (axis: number): boolean => (placements[axis] as PickleCall).name.endsWith("._StridedShard");
  if (!axes.some(isStrided)) {
    const entry = Array.isArray(declared) && declared.find((row) => row instanceof PickleCall && row.args[0] === dim);
    const order = entry ? (entry as PickleCall).args[1] : axes;
    return Array.isArray(order) && `${order.toSorted()}` === `${axes.toSorted()}` ? order as number[] : undefined;
  }
  if (attribute(spec, "use_strided_shard_as_shard_order") === false) return undefined;
  const order: number[] = [];
  for (const axis of axes.toReversed()) {
    const factor = isStrided(axis)
      ? attribute(placements[axis], "split_factor") ?? attribute(placements[axis], "_split_factor")
      : 1;
    // Its split factor is the number of parts that the earlier cuts have made.
    let place = 0;
    for (let parts = 1; parts !== factor; parts *= counts[order[place++]]) if (place === order.length) return undefined;
    order.splice(place, 0, axis);
  }
  return order;
}
