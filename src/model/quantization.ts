// How checkpoints keep the scales of quantized weights: in sibling tensors, known by their names.
import { FACTS } from "../format/dtype.ts";
import type { ByName } from "../format/entries.ts";
import { Fault } from "../format/errors.ts";
import { elementCount } from "../format/shape.ts";
import { formatShape, quote } from "../format/text.ts";
import type { ScaleLink } from "./part.ts";
import type { Stored } from "./source.ts";

type Tensors = ByName<Stored>;

const SCALE_NAME =
  /(?:^|[._])(?:(?:weight|input|output|act|activation)(?:_global)?_scales?(?:_inv|_2|_ub)?|scale_(?:weight|input))$|(?:^|\.)(?:[qkv]_scale|kv_scale|absmax|nested_absmax|quant_map|nested_quant_map|SCB)$/;
const SIBLING_SUFFIX = /(?:_scale_inv|_scale|[._]scales|\.scale|\.biases)$/;
/** Siblings that show that a product of weight and scale is not the whole story. */
const FURTHER_SUFFIXES = ["_zero_point", "_scale_2", "_global_scale"];

function isQuantized(stored: Stored | undefined): boolean {
  return stored !== undefined && (FACTS[stored.dtype].kind !== "float" || FACTS[stored.dtype].bits <= 8);
}

/** Whether `name` is a quantization scale. A learned parameter such as `logit_scale` or `norm.scale` is not. */
export function isScale(name: string, tensors: Tensors): boolean {
  if (SCALE_NAME.test(name)) return true;
  return weightNamesOf(name).some((weight) => isQuantized(tensors.get(weight)));
}

/** The scale beside a quantized weight, if it has one. */
export function findScale(weight: Stored, tensors: Tensors): Stored | undefined {
  if (!isQuantized(weight)) return undefined;
  return scaleNamesOf(weight.name).map((name) => tensors.get(name)).find((found) => found !== undefined);
}

/** The names of all tensors whose presence can change how the tensor `name` is cast. */
export function relatedNames(name: string): string[] {
  return [...scaleNamesOf(name), ...weightNamesOf(name), ...FURTHER_SUFFIXES.map((suffix) => name + suffix)];
}

function weightNamesOf(scale: string): string[] {
  const suffix = SIBLING_SUFFIX.exec(scale);
  return suffix ? ["", ".weight", ".qweight"].map((ending) => scale.slice(0, suffix.index) + ending) : [];
}

function scaleNamesOf(weight: string): string[] {
  const module = /^(.*\.|)q?weight$/s.exec(weight)?.[1];
  const siblings = module === undefined ? [] : ["scale_weight", "scale", "scales", "SCB"].map((name) => module + name);
  return [`${weight}_scale`, `${weight}_scale_inv`, ...siblings];
}

/** Works out which elements of `weight` each element of `scale` covers. Throws a `Fault` rather than guess. */
export function linkScale(
  weight: Stored,
  scale: Stored,
  options: { tensors: Tensors; blockShape?: readonly number[] },
): ScaleLink {
  const refuse = (reason: string): Fault =>
    new Fault(
      "scaled-weight",
      `the scale ${quote(scale.name)} ${formatShape(scale.shape)} cannot be applied to ${quote(weight.name)} ` +
        `${weight.dtype} ${formatShape(weight.shape)}: ${reason}.`,
    );
  const further = FURTHER_SUFFIXES.some((suffix) => options.tensors.has(weight.name + suffix));
  const plain = FACTS[weight.dtype].minifloat || weight.dtype === "I8";
  if (further || !plain || FACTS[scale.dtype].kind !== "float" || scale.name.endsWith("SCB")) {
    throw refuse("only FP8, F6, F4 and I8 weights that are multiplied by one float scale are understood");
  }

  const rank = weight.shape.length;
  if (elementCount(scale.shape) === 1) {
    return {
      stored: scale,
      shape: weight.shape.map(() => 1),
      blockShape: weight.shape,
    };
  }
  // A scale with fewer axes has one factor per output channel, or per expert.
  const shape = weight.shape.map((_, axis) => scale.shape[axis] ?? 1);
  if (
    scale.shape.length > rank || (scale.shape.length < rank && scale.shape.some((n, axis) => n !== weight.shape[axis]))
  ) {
    throw refuse("their axes do not match");
  }

  const choices = shape.map((blocks, axis) =>
    blockLengths(weight.shape[axis], blocks, options.blockShape?.at(axis - rank))
  );
  // Blocks are square unless the shapes say otherwise.
  const settled = choices.filter((lengths, axis) => lengths.length === 1 && shape[axis] > 1).flat();
  const blockShape = choices.map((lengths) => {
    const length = lengths.length === 1 ? lengths[0] : lengths.find((candidate) => settled.includes(candidate));
    if (length !== undefined) return length;
    const problem = lengths.length === 0 ? "no block size fits" : `blocks of ${lengths.join(" or ")} would both fit`;
    throw refuse(`${problem}. Give the block shape, which config.json has as weight_block_size`);
  });
  return { stored: scale, shape, blockShape };
}

/** The likely block lengths that cut `length` into `blocks`: an exact share, or a power of two with a short last block. */
function blockLengths(length: number, blocks: number, given: number | undefined): number[] {
  if (blocks === 1) return [length];
  if (blocks === length) return [1];
  const candidates = given === undefined ? [length / blocks, 2 ** Math.ceil(Math.log2(length / blocks))] : [given];
  return [...new Set(candidates)].filter((block) => Number.isInteger(block) && Math.ceil(length / block) === blocks);
}
