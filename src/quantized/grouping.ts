// Finds the tensors that make up each quantized weight. Any tensor in the weight's layer counts as a part of it, unless
// it is known to be ordinary, as a bias is. So a format that we do not know is refused, and not decoded wrongly.
import { type Dtype, FACTS, isWideFloat } from "../format/dtype.ts";
import type { ByName } from "../format/entries.ts";
import { type Description, elementCount } from "../format/shape.ts";
import {
  isActivationParameter,
  isWeightParameter,
  leafOf,
  MODEL_MARKER,
  moduleOf,
  ORDINARY_LEAF,
  PACKED_LEAF,
  PACKING_RECORD,
  parentsOf,
  QUANTIZER_WORD,
  type Role,
  roleOf,
  TABLE_WORD,
  WEIGHT_LEAF,
} from "./names.ts";

/** A tensor as a header lists it. */
export interface NamedDescription extends Description {
  readonly name: string;
}

/** A tensor that a quantized weight needs beside its codes. */
export interface Companion<T> {
  readonly tensor: T;
  readonly role: Role;
}

/** A quantized weight. */
export interface Weight<T> {
  /** The tensor that holds the quantized values. */
  readonly codes: T;
  /** Whether it holds packed codes under a float dtype, so that reading it as floats gives nonsense. */
  readonly isMislabelled: boolean;
  readonly companions: Companion<T>[];
  /** The bias of its layer, which is no companion, but shows how many outputs a padded weight has. */
  readonly bias?: T;
}

/** The quantized weights of a model. */
export interface Grouping<T> {
  /** By their codes. */
  readonly weights: ReadonlyMap<T, Weight<T>>;
  /** Every companion, and every tensor that has the name of one although its weight is not there. */
  readonly parameters: ReadonlySet<T>;
  /** The `parameters` that belong to no weight. */
  readonly strays: ReadonlySet<T>;
}

interface LayerTensor<T> {
  readonly tensor: T;
  readonly leaf: string;
}

/** A tensor that may turn out to be a quantized weight. */
interface WeightCandidate<T> extends Weight<T> {
  /** Whether it counts as quantized even if no companion is found. */
  readonly isCertain: boolean;
  /** The prefix of the names in the modules that are nested under it. */
  readonly prefix: string;
  /** The prefix of its companions' leaves, such as `weight` for `weight_scale`. */
  readonly stem: string;
}

/** A quick filter. A layer is examined only if one of its names matches this, or one of its dtypes can hold codes. */
const HINT = /_scale|scale[_d]|zero_point|absmax|quant|SCB$|q_?weight$|_packed$|W_q$|data$|_proj\.[kv]_bias$/;

/** The suffix that ONNX Runtime's quantizers give the codes of a weight. The name of its scale lacks this suffix. */
const CODES_ENDING = /(?<=.)_(?:quantized|Q[248])$/;

/** These limits keep the time linear in the size of a hostile header. Real layers stay far below them. */
const MAX_SHARED = 64;
const MAX_STEM_LENGTH = 256;

/** Whether `dtype` is one that quantized values are stored in. */
function isCodeDtype(dtype: Dtype): boolean {
  const { kind, bits, minifloat } = FACTS[dtype];
  return minifloat !== undefined || ((kind === "signed" || kind === "unsigned") && bits <= 32);
}

/** Finds the quantized weights among `tensors`, from their names, dtypes and shapes. */
export function groupWeights<T extends NamedDescription>(tensors: Pick<ByName<T>, "values">): Grouping<T> {
  const hinted: T[] = [];
  for (const tensor of tensors.values()) if (isCodeDtype(tensor.dtype) || HINT.test(tensor.name)) hinted.push(tensor);
  return hinted.length > 0
    ? groupHinted(tensors, hinted)
    : { weights: new Map(), parameters: new Set(), strays: new Set() };
}

function groupHinted<T extends NamedDescription>(
  tensors: Pick<ByName<T>, "values">,
  hinted: readonly T[],
): Grouping<T> {
  const candidates = candidatesOf(tensors, new Set(hinted.map(({ name }) => moduleOf(name))));
  const weights = new Map<T, Weight<T>>();
  for (const weight of candidates) {
    if (weight.isCertain || weight.companions.length > 0) weights.set(weight.codes, weight);
  }

  const markers = hinted.filter(({ name }) => leafOf(name) === MODEL_MARKER);
  const markerOf = new Map(markers.map((tensor) => [tensor.name.slice(0, -MODEL_MARKER.length), tensor]));
  const parameters = new Set<T>();
  for (const { codes, companions } of weights.values()) {
    if (markerOf.size > 0 && companions.some(({ role }) => role === "scale")) {
      const tensor = markerOf.entries().find(([prefix]) => codes.name.startsWith(prefix))?.[1];
      if (tensor) companions.push({ tensor, role: "marker" });
    }
    for (const { tensor } of companions) parameters.add(tensor);
  }
  const named = hinted.filter(({ name }) => isWeightParameter(name) || isActivationParameter(name));
  const strays = new Set([...named, ...markers].filter((tensor) => !parameters.has(tensor)));
  for (const tensor of parameters) weights.delete(tensor);
  return { weights, parameters: parameters.union(strays), strays };
}

function candidatesOf<T extends NamedDescription>(
  tensors: Pick<ByName<T>, "values">,
  wanted: ReadonlySet<string>,
): WeightCandidate<T>[] {
  const modules = Map.groupBy(tensors.values(), ({ name }) => moduleOf(name));
  const candidates = [...wanted].flatMap((module) => {
    const members = modules.get(module)!.map((tensor) => ({ tensor, leaf: tensor.name.slice(module.length) }))
      .filter(({ leaf }) => !ORDINARY_LEAF.test(leaf) && leaf !== MODEL_MARKER);
    const bias = modules.get(module)!.find(({ name }) => name === `${module}bias`);
    return layerWeight(module, members)?.map((weight) => ({ ...weight, bias })) ?? otherWeights(module, members);
  });
  addNestedCompanions(candidates, modules);
  return candidates;
}

/** Gives each weight the tensors of the modules below its own, such as `q_proj.input_quantizer.amax`. */
function addNestedCompanions<T extends NamedDescription>(
  candidates: readonly WeightCandidate<T>[],
  modules: ReadonlyMap<string, readonly T[]>,
): void {
  // Skip a layer with no companion: in a model that was merely cast to FP8, the modules below it are layers of their
  // own.
  const owners = candidates.filter(({ prefix, codes, companions }) =>
    prefix === `${codes.name}.` || (prefix !== "" && companions.length > 0)
  );
  if (owners.length === 0) return;
  const byPrefix = new Map(owners.map((owner) => [owner.prefix, owner]));
  for (const [module, inside] of modules) {
    for (const prefix of [module, ...parentsOf(module)]) {
      const owner = byPrefix.get(prefix);
      if (!owner || module === moduleOf(owner.codes.name)) continue;
      const start = moduleOf(owner.codes.name).length;
      for (const tensor of inside) {
        if (ORDINARY_LEAF.test(tensor.name)) continue;
        const { role } = companionOf({ tensor, leaf: tensor.name.slice(start) }, owner.stem);
        owner.companions.push({ tensor, role: prefix === module ? role : "unknown" });
      }
    }
  }
}

function companionOf<T extends NamedDescription>({ tensor, leaf }: LayerTensor<T>, stem: string): Companion<T> {
  return { tensor, role: roleOf(leaf, stem, elementCount(tensor.shape) === 1) };
}

/** The weight of a layer such as `Linear`, if it is quantized. All else in the layer belongs to it. */
function layerWeight<T extends NamedDescription>(
  module: string,
  members: readonly LayerTensor<T>[],
): WeightCandidate<T>[] | undefined {
  const packed = members.find(({ leaf }) => PACKED_LEAF.test(leaf));
  const main = packed ?? members.find(({ leaf }) => WEIGHT_LEAF.test(leaf));
  if (!main) return undefined;
  const { tensor: codes, leaf } = main;
  const isPacked = packed || members.some(({ leaf }) => PACKING_RECORD.test(leaf));
  if (!isPacked && !isCodeDtype(codes.dtype) && !members.some(({ leaf }) => isWeightParameter(leaf))) return undefined;
  const stem = packed ? "weight" : leaf;
  return [{
    codes,
    isMislabelled: Boolean(isPacked) && isWideFloat(codes.dtype),
    companions: members.filter((member) => member !== main).map((member) => companionOf(member, stem)),
    isCertain: true,
    prefix: module,
    stem,
  }];
}

/**
 * The prefix that a tensor's leaf shares with its companions: `down_proj` for `down_proj_blocks` and
 * `down_proj_scales`.
 */
function stemOf(leaf: string): string {
  return leaf.replace(/[._]?blocks$/, "").replace(CODES_ENDING, "") || "blocks";
}

/** Quantized tensors under other names, such as the stacked experts `down_proj` or `down_proj_blocks`. */
function otherWeights<T extends NamedDescription>(
  module: string,
  members: readonly LayerTensor<T>[],
): WeightCandidate<T>[] {
  const mains = members.filter(({ tensor, leaf }) =>
    isCodeDtype(tensor.dtype) && (CODES_ENDING.test(leaf) || !QUANTIZER_WORD.test(leaf))
  );
  const stems = new Map(mains.map((main) => [stemOf(main.leaf), main]));
  const own = new Map<LayerTensor<T>, LayerTensor<T>[]>(mains.map((main) => [main, []]));
  const loose: LayerTensor<T>[] = [];
  for (const member of members) {
    if (own.has(member)) continue;
    const owner = ownerOf(member.leaf, stems);
    if (owner && (module !== "" || QUANTIZER_WORD.test(member.leaf))) own.get(owner)!.push(member);
    else loose.push(member);
  }
  // In a layer, an unmatched tensor may belong to any of its quantized weights. At the top level, or beside an ordinary
  // `weight`, that is assumed only if its name sounds like a quantizer's.
  const isLayer = module !== "" && !members.some(({ leaf }) => WEIGHT_LEAF.test(leaf));
  const suspects = loose.filter(({ leaf }) => isLayer || QUANTIZER_WORD.test(leaf)).slice(0, MAX_SHARED);
  return mains.flatMap((main) => {
    const { tensor: codes, leaf } = main;
    const isFloat = FACTS[codes.dtype].kind === "float";
    if (!isFloat && TABLE_WORD.test(leaf) && !own.get(main)!.some(({ leaf }) => QUANTIZER_WORD.test(leaf))) return [];
    const stem = stemOf(leaf);
    // A neighbour of the same FP8 dtype is another parameter of a model that was cast as a whole.
    const shared = codes.shape.length < 2
      ? []
      : suspects.filter(({ tensor }) => !isFloat || tensor.dtype !== codes.dtype);
    const companions = [
      ...own.get(main)!.map((member) => companionOf(member, stem)),
      ...shared.map((member): Companion<T> =>
        stem === "blocks" ? companionOf(member, stem) : { tensor: member.tensor, role: "unknown" }
      ),
    ];
    return { codes, isMislabelled: false, companions, isCertain: isFloat, prefix: `${codes.name}.`, stem };
  });
}

/** The member whose stem is the longest start of `leaf` that ends before a dot or an underscore. */
function ownerOf<T>(leaf: string, stems: ReadonlyMap<string, LayerTensor<T>>): LayerTensor<T> | undefined {
  for (let end = Math.min(leaf.length, MAX_STEM_LENGTH); stems.size > 0 && end > 0; end--) {
    const owner = leaf[end] === "_" || leaf[end] === "." ? stems.get(leaf.slice(0, end)) : undefined;
    if (owner) return owner;
  }
}
