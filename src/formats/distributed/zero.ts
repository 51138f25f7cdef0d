// DeepSpeed ZeRO. The master weights lie flattened in each rank's optimizer state, and the model state lists their
// shapes.
import type { Source } from "../../engine/source.ts";
import { alignmentOf, isWideFloat } from "../../format/dtype.ts";
import { elementCount } from "../../format/shape.ts";
import { quote } from "../../format/text.ts";
import { type Bytes, isPlain } from "../../tensor/expression.ts";
import { type CheckpointTensor, expressionOf, toSize, toSizes } from "../array.ts";
import { emptyContainer } from "../container.ts";
import { corrupt, LIMITS, overLimit, unsupported } from "../faults.ts";
import { type FileSet, inRankOrder, missingFiles } from "../file_set.ts";
import { readTorch, type TorchFile } from "../pytorch/archive.ts";
import { findTensor } from "../pytorch/torch_tensor.ts";
import { lookUp, pairsIn, type PickleValue, textOf } from "../pytorch/values.ts";
import { fromRuns, partsMismatch } from "./assemble.ts";

const OPTIMIZER_NAME = /^(?:bf16_)?zero_pp_rank_(\d+)_?mp_rank_\d+_?optim_states\.pt$/;
const MODEL_NAME = /_model_states\.pt$/;
const STAGE_3_MODEL_NAME = /^zero_pp_rank_(\d+)_mp_rank_00_model_states\.pt$/;
const SHARED_MODEL_NAME = "mp_rank_00_model_states.pt";

/** A value in one rank's pickle, with the file that it comes from and that file's name. */
interface RankState {
  readonly name: string;
  readonly file: TorchFile;
  readonly value: PickleValue | undefined;
}

type Shapes = readonly (readonly [name: string, shape: readonly number[]])[];

/** Stages 1 to 3, with the values that DeepSpeed's `zero_to_fp32.py` gives. */
export const ZERO: FileSet<TorchFile> = {
  kind: "set",
  pointerName: "latest",
  filesAmong(names) {
    const isZero = names.some((name) => OPTIMIZER_NAME.test(name) || STAGE_3_MODEL_NAME.test(name));
    return isZero ? names.filter((name) => OPTIMIZER_NAME.test(name) || MODEL_NAME.test(name)) : [];
  },
  read(file, name) {
    if (/mp_rank_0*[1-9]|^(?:layer|expert)_/.test(name)) {
      throw unsupported(
        "it comes from tensor, pipeline or expert parallelism, and joining that takes the model's code",
      );
    }
    return readTorch(file);
  },
  join(files) {
    const { optimizers, models, isStage3 } = ranksOf(files);
    const [model] = models;
    const groups = itemsOf(within(model, "param_shapes")).map(({ value }) => shapesOf(value));
    if (groups.length === 0) throw corrupt(`${quote(model.name)} does not list the shapes of the parameters`);
    if (groups.flat().length * optimizers.length > LIMITS.fragments) {
      throw overLimit("parts of tensors", LIMITS.fragments);
    }
    const tensors = new Map([
      ...buffersOf(model),
      ...frozenOf(models, isStage3),
      ...isStage3 ? partitionedOf(groups.flat(), optimizers) : flattenedOf(groups, optimizers),
    ]);
    for (const [alias, name] of pairsIn(within(model, "shared_params").value)) {
      if (tensors.has(textOf(name)!)) tensors.set(nameIn(alias), tensors.get(textOf(name)!)!);
    }

    const container = emptyContainer("zero");
    for (const [key, value] of pairsIn(within(model, "module").value)) {
      const path = nameIn(key);
      if (tensors.has(path)) continue;
      // Stage 1 saves frozen parameters only here, where `zero_to_fp32.py` overlooks them.
      const found = isStage3 ? undefined : findTensor(value, model.file.context);
      if (found) tensors.set(path, found);
      else container.nonStateTensors.push({ path, what: "in the module, but saved as no parameter or buffer" });
    }
    for (const [path, found] of tensors) container.tensors.push({ path, group: undefined, found });
    for (const [file, { members }] of files) {
      for (const [name, member] of members) container.members.set(`${file}:${name}`, member);
    }
    return container;
  },
};

/** The optimizer state and the model state of each rank, in order. Before stage 3, all ranks share one model state. */
function ranksOf(
  files: ReadonlyMap<string, TorchFile>,
): { optimizers: RankState[]; models: RankState[]; isStage3: boolean } {
  function stateOf(name: string): RankState {
    const file = files.get(name)!;
    return { name, file, value: file.context.document.root };
  }
  function statesOf(pattern: RegExp, count: number): RankState[] {
    const names = [...files.keys()].filter((name) => pattern.test(name));
    return inRankOrder(names, pattern, { count }).map(([name, twin]) => {
      if (twin !== undefined) throw corrupt(`both ${quote(name)} and ${quote(twin)} are one rank's state`);
      return stateOf(name);
    });
  }

  const anyOptimizer = files.keys().find((name) => OPTIMIZER_NAME.test(name));
  if (anyOptimizer === undefined) throw missingFiles(["zero_pp_rank_0_mp_rank_00_optim_states.pt"]);
  const settings = within(stateOf(anyOptimizer), "optimizer_state_dict").value;
  const isStage3 = Boolean(lookUp(settings, "fp32_flat_groups"));
  const [count, ...otherCounts] = new Set([lookUp(settings, "partition_count") ?? null].flat().map(toSize));
  if (!count || otherCounts.length > 0) {
    throw unsupported("its parameter groups are spread over different numbers of ranks");
  }
  const optimizers = statesOf(OPTIMIZER_NAME, count).map((state) => within(state, "optimizer_state_dict"));
  if (!isStage3 && !files.has(SHARED_MODEL_NAME)) throw missingFiles([SHARED_MODEL_NAME]);
  const models = isStage3 ? statesOf(STAGE_3_MODEL_NAME, count) : [stateOf(SHARED_MODEL_NAME)];
  if (isStage3 && ["ds_autoep_layers", "autoep_layers"].some((key) => itemsOf(within(models[0], key)).length > 0)) {
    throw unsupported("it comes from expert parallelism, and joining that takes the model's code");
  }
  return { optimizers, models, isStage3 };
}

function within(state: RankState, key: string): RankState {
  return { ...state, value: lookUp(state.value, key) };
}

function itemsOf(state: RankState): RankState[] {
  return Array.isArray(state.value) ? state.value.map((value) => ({ ...state, value })) : [];
}

function nameIn(key: PickleValue): string {
  const name = textOf(key);
  if (name === undefined) throw corrupt("the name of a parameter is not a text");
  return name;
}

function shapesOf(dict: PickleValue | undefined): Shapes {
  return pairsIn(dict).map(([name, shape]) => [nameIn(name), toSizes(shape)]);
}

function tensorOf({ name, file, value }: RankState): CheckpointTensor {
  const found = findTensor(value, file.context);
  if (!found) throw corrupt(`${quote(name)} lacks a tensor that the checkpoint needs`);
  return found;
}

/** Reads flat tensors as one sequence of elements. */
class FlatBuffer {
  readonly #leaves: Bytes<Source>[];
  readonly length: number;

  constructor(states: readonly RankState[]) {
    this.#leaves = states.map((state) => {
      const found = tensorOf(state);
      const leaf = "extent" in found && expressionOf(found);
      if (leaf && isPlain(leaf) && leaf.dtype !== "F4") return leaf;
      throw unsupported(`the weights in ${quote(state.name)} are not stored as plain flat tensors`);
    });
    this.length = this.#leaves.reduce((sum, { shape }) => sum + elementCount(shape), 0);
  }

  /** The byte ranges of up to `count` elements, starting at the element `first`. */
  runs(first: number, count: number): Bytes<Source>[] {
    return this.#leaves.flatMap((leaf) => {
      const length = elementCount(leaf.shape);
      const size = alignmentOf(leaf.dtype);
      const start = Math.max(0, first);
      const end = Math.min(length, first + count);
      first -= length;
      return end > start
        ? { ...leaf, byteOffset: leaf.byteOffset + start * size, byteLength: (end - start) * size }
        : [];
    });
  }
}

function parameterOf(
  name: string,
  shape: readonly number[],
  runs: readonly Bytes<Source>[],
): [string, CheckpointTensor] {
  const dtype = runs.at(0)?.dtype ?? "F32";
  const count = runs.reduce((sum, run) => sum + run.byteLength, 0) / alignmentOf(dtype);
  if (count !== elementCount(shape) || runs.some((run) => run.dtype !== dtype)) {
    throw partsMismatch({ name }, `has ${elementCount(shape)} values, but the ranks hold ${count} of one dtype`);
  }
  const expression = fromRuns({ dtype, shape }, runs);
  return [name, { dtype, shape, join: () => expression }];
}

function checkUsed(used: number, held: number, where: string): void {
  if (used !== held) throw corrupt(`its parameters take ${used} values, but ${where} holds ${held}`);
}

/** Stages 1 and 2: concatenating the ranks' partitions of a group gives that group's parameters, one after another. */
function flattenedOf(groups: readonly Shapes[], optimizers: readonly RankState[]): [string, CheckpointTensor][] {
  const partitions = optimizers.map((state) => itemsOf(within(state, "single_partition_of_fp32_groups")));
  const odd = partitions.findIndex(({ length }) => length !== groups.length);
  if (odd >= 0) {
    throw corrupt(`${quote(optimizers[odd].name)} does not have the model's ${groups.length} parameter groups`);
  }
  const paddings = itemsOf(within(optimizers[0], "param_alignment_paddings"));
  return groups.flatMap((shapes, group) => {
    const flat = new FlatBuffer(partitions.map((ofRank) => ofRank[group]));
    const gaps = paddings[group] && itemsOf(paddings[group]);
    let offset = 0;
    const parameters = shapes.map(([name, shape], i) => {
      const runs = flat.runs(offset, elementCount(shape));
      offset += elementCount(shape) + (gaps ? toSize(gaps[i]?.value) : 0);
      return parameterOf(name, shape, runs);
    });
    // A group is padded to a multiple of twice the number of ranks, and some of that padding may be saved.
    const unit = 2 * optimizers.length;
    const isPadding = Math.ceil(offset / unit) === Math.ceil(flat.length / unit);
    checkUsed(offset, isPadding ? offset : flat.length, `group ${group}`);
    return parameters;
  });
}

/**
 * A parameter that is split equally over the ranks. Each share starts at `offset` in that rank's buffer, and the last
 * ones may end in padding.
 */
function partitionedParameter(
  name: string,
  shape: readonly number[],
  flats: readonly FlatBuffer[],
  offset = 0,
): [string, CheckpointTensor] {
  const count = elementCount(shape);
  const share = Math.ceil(count / flats.length);
  return parameterOf(
    name,
    shape,
    flats.flatMap((flat, rank) => flat.runs(offset, Math.min(share, count - rank * share))),
  );
}

/** Stage 3: each rank's buffer holds its share of every parameter, one after another. */
function partitionedOf(shapes: Shapes, optimizers: readonly RankState[]): [string, CheckpointTensor][] {
  const flats = optimizers.map((state) => new FlatBuffer(itemsOf(within(state, "fp32_flat_groups"))));
  const shares = shapes.map(([, shape]) => Math.ceil(elementCount(shape) / flats.length));
  const total = shares.reduce((sum, share) => sum + share, 0);
  flats.forEach(({ length }, rank) => checkUsed(total, length, quote(optimizers[rank].name)));
  let offset = 0;
  return shapes.map(([name, shape], i) => {
    const parameter = partitionedParameter(name, shape, flats, offset);
    offset += shares[i];
    return parameter;
  });
}

/** Parameters that were not trained have no optimizer state, and lie in the model states. */
function frozenOf(models: readonly RankState[], isStage3: boolean): [string, CheckpointTensor][] {
  const shapes = shapesOf(within(models[0], "frozen_param_shapes").value);
  if (shapes.length * models.length > LIMITS.fragments) throw overLimit("parts of tensors", LIMITS.fragments);
  return shapes.map(([name, shape]) => {
    const fragments = models.map((model) => within(within(model, "frozen_param_fragments"), name));
    return isStage3
      ? partitionedParameter(name, shape, fragments.map((state) => new FlatBuffer([state])))
      : [name, tensorOf(fragments[0])];
  });
}

/** Floating buffers are widened to F32, like the master weights. */
function buffersOf(model: RankState): [string, CheckpointTensor][] {
  const names = new Set(itemsOf(within(model, "buffer_names")).map(({ value }) => textOf(value)));
  return pairsIn(within(model, "module").value).filter(([key]) => names.has(nameIn(key))).map(([key, value]) => {
    const found = tensorOf({ ...model, value });
    const isWidened = "extent" in found && isWideFloat(found.dtype) && found.dtype !== "F32";
    return [nameIn(key), isWidened ? { ...found, finalDtype: "F32" } : found];
  });
}
