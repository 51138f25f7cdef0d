// One `torch.save` file for each rank, as verl and other trainers write them. Each holds that rank's part of every
// DTensor.
import type { Resolved } from "../../engine/source.ts";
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
const KNOWN_PLACEMENT = /\.(?:Replicate|Shard|_StridedShard)$/;

/** One rank's entry for a tensor. */
interface RankEntry {
  readonly file: string;
  readonly found: CheckpointTensor;
}

/** A rank's local tensor, with its place in the device mesh. */
interface LocalShard extends Replica {
  readonly coordinate: readonly number[];
  /** The index of its group of experts, where each group is saved as a DTensor of its own. Otherwise 0. */
  readonly expertGroup: number;
}

/** How a DTensor is spread over its device mesh. */
interface MeshSharding {
  readonly name: string;
  readonly shape: readonly number[];
  /** The number of shards along each axis of the mesh. */
  readonly counts: readonly number[];
  /** For each dimension of the tensor, the axes of the mesh that cut it, in order. */
  readonly orders: readonly (readonly number[])[];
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
    for (const [path, entries] of Map.groupBy(all, ({ path }) => path)) {
      container.tensors.push({ path, group: entries[0].group, found: joinRanks(path, entries) });
    }
    return container;
  },
};

function joinRanks(name: string, entries: readonly RankEntry[]): CheckpointTensor {
  const [{ found: first }] = entries;
  const shapeOf = (found: CheckpointTensor): string =>
    "code" in found ? `${found.distributed?.shape}` : `plain ${found.shape}`;
  const odd = entries.find(({ found }) => shapeOf(found) !== shapeOf(first));
  if (odd) {
    throw partsMismatch({ name }, `has one shape in ${quote(entries[0].file)} and another in ${quote(odd.file)}`);
  }
  // Every rank has its own copy of a plain tensor, such as a buffer.
  if ("extent" in first) {
    const replicas = entries.flatMap(({ file, found }) => "extent" in found ? [{ file, array: found }] : []);
    return differenceAmong(replicas) ?? first;
  }
  if (!("code" in first) || !first.distributed) return first;
  return joinDTensor(name, entries, first.distributed);
}

function joinDTensor(
  name: string,
  entries: readonly RankEntry[],
  { shape, spec }: { shape: readonly number[]; spec: PickleValue },
): CheckpointTensor {
  const placements = attribute(spec, "placements");
  if (!Array.isArray(placements)) throw corrupt(`the DTensor ${quote(name)} has no placements`);
  const unknown = placements.find((placement) => !KNOWN_PLACEMENT.test((placement as PickleCall)?.name));
  if (unknown !== undefined) return refusal(`the placement ${quote(String((unknown as PickleCall)?.name))}`);
  const shards = distinctShardsOf(name, entries, placements);
  if (!Array.isArray(shards)) return shards;
  if (shards.length === 0) throw partsMismatch({ name }, "is in the mesh of no rank");

  const { dtype } = shards[0].array;
  const counts = placements.map((_, axis) =>
    shards.reduce((most, { coordinate }) => Math.max(most, coordinate[axis] + 1), 0)
  );
  const orders = shape.map((_, dim) => cuttingOrder(spec, { dim, rank: shape.length, counts }));
  if (!orders.every((order) => order !== undefined) || dtype === "F4") return refusal("strided or packed shards");
  const groups = shards.reduce((most, { expertGroup }) => Math.max(most, expertGroup + 1), 0);
  const whole = { name, dtype, shape: shape.map((length, dim) => dim === 0 ? groups * length : length) };
  const sharding = { name, shape, counts, orders };
  const join = (): Resolved => assemble(whole, shards.map((shard) => fragmentOf(shard, sharding)));
  return { dtype, shape: whole.shape, join };
}

/**
 * The local tensors of a DTensor, with one for each set of replicas. If they cannot be joined, a tensor that says why.
 */
function distinctShardsOf(
  name: string,
  entries: readonly RankEntry[],
  placements: readonly PickleValue[],
): LocalShard[] | CheckpointTensor {
  const shards: LocalShard[] = [];
  for (const { file, found } of entries) {
    const { local: array, spec } = (found as UnsupportedTensor).distributed!;
    const mesh = attribute(spec, "mesh");
    const position = attribute(mesh, "_coordinate_on_dim");
    if (!("extent" in array)) return array;
    // A rank outside the mesh holds nothing of the tensor.
    if (!Array.isArray(position)) continue;
    if (position.length !== placements.length) throw corrupt(`the mesh of the DTensor ${quote(name)} does not fit it`);
    // Use 0 along a replicated axis of the mesh, so that replicas get equal coordinates.
    const coordinate = position.map((index, axis) => dimOf(placements[axis]) === undefined ? 0 : toSize(index));
    shards.push({ file, array, coordinate, expertGroup: expertGroupOf(name, mesh) });
  }
  const replicas = [...Map.groupBy(shards, ({ coordinate, expertGroup }) => `${expertGroup} ${coordinate}`).values()];
  return replicas.values().map(differenceAmong).find(Boolean) ?? replicas.map(([first]) => first);
}

/** Works out where a rank's local tensor lies in the whole. */
function fragmentOf(
  { file, array, coordinate, expertGroup }: LocalShard,
  { name, shape, counts, orders }: MeshSharding,
): Fragment {
  const offsets = shape.map((wholeLength, dim) => {
    let start = dim === 0 ? expertGroup * wholeLength : 0;
    let length = wholeLength;
    for (const axis of orders[dim]) {
      // Cut as `torch.chunk` does: the last ranks get less, or nothing.
      const step = Math.ceil(length / counts[axis]);
      const skipped = Math.min(length, step * coordinate[axis]);
      start += skipped;
      length = Math.min(step, length - skipped);
    }
    if (length === array.shape[dim] || array.shape.includes(0)) return start;
    throw partsMismatch(
      { name },
      `should have ${length} items along axis ${dim} in ${quote(file)}, which has ${array.shape[dim]}`,
    );
  });
  return { offsets, expression: expressionOf(array), file };
}

/**
 * The index of the group of experts that a rank holds. VeOmni saves each group as a DTensor on a submesh, and the index
 * is the rank's coordinate on the axis `ep` of the root mesh.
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
 * The mesh axes that shard `dim` of a tensor, in the order in which they apply, or `undefined` if that cannot be
 * determined. The default is left to right. `shard_order` overrides it, and so does `_StridedShard`, which FSDP uses on
 * top of tensor parallelism and which applies after the axes to its right.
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
    // The split factor is the number of parts that the earlier axes make, which gives this axis's position in the
    // order.
    let place = 0;
    let parts = 1;
    while (parts !== factor) {
      if (place === order.length) return undefined;
      parts *= counts[order[place]];
      place++;
    }
    order.splice(place, 0, axis);
  }
  return order;
}
