import { checkDtype, type Dtype } from "../format/dtype.ts";
import type { ByName } from "../format/entries.ts";
import { Fault, UsageError, UsageRangeError } from "../format/errors.ts";
import { byteLengthOf } from "../format/shape.ts";
import { nearNames, quote, quoteSome } from "../format/text.ts";
import type { Cast } from "../tensor/cast.ts";
import { gridOf, narrowRegion, resolveIndex, shapeOf, type SliceSpec, wholeRegion } from "../tensor/region.ts";
import { checkCast } from "../tensor/routes.ts";
import type { CastOptions } from "../tensor/tensor.ts";
import { infoOf, type Part, storedOf, type TensorInfo, toDerived } from "./part.ts";
import { findScale, isScale, linkScale } from "./quantization.ts";
import type { Stored } from "./source.ts";

/** A choice for each tensor: by name, or from a function. `undefined` or `null` leaves a tensor as it is. */
export type PerTensor<T> =
  | Readonly<Record<string, T | null | undefined>>
  | ReadonlyMap<string, T | null | undefined>
  | ((name: string, info: TensorInfo) => T | null | undefined);

/** One process's share of a model under tensor parallelism. */
export interface Split {
  /** Which share, from 0. */
  readonly rank: number;
  /** How many shares. As in `torch.tensor_split`, the first ones are one longer if an axis does not divide. */
  readonly worldSize: number;
  /** The axis to cut. A tensor without one goes whole to every rank; a number applies to all tensors that have it. */
  readonly axis: number | PerTensor<number>;
}

/** What to take from a model. The options apply in this order, and all use the names from before `rename`. */
export interface SelectOptions extends CastOptions {
  /** The tensors to keep: a list, whose order the result takes, or a test. */
  readonly names?: Iterable<string> | ((name: string, info: TensorInfo) => boolean);
  /** The arguments of `Tensor.slice`. */
  readonly slices?: PerTensor<readonly SliceSpec[]>;
  /** Keeps one rank's share. */
  readonly split?: Split;
  /** Multiplies quantized weights by their scales, and leaves those scales out. They become `dtype`, or F32. */
  readonly dequantize?: boolean | { readonly blockShape?: readonly number[] };
  /** A single dtype applies to F64, F32, F16 and BF16 tensors, except quantization scales. */
  readonly dtype?: Dtype | PerTensor<Dtype>;
  /** Tensors that `dtype` and `dequantize` leave alone. */
  readonly keep?: (name: string, info: TensorInfo) => boolean;
  /** New names. */
  readonly rename?: PerTensor<string>;
}

type Parts = ByName<Part>;
type Chooser<T> = (name: string, part: Part) => T | null | undefined;

const WIDE_FLOATS: readonly Dtype[] = ["F64", "F32", "F16", "BF16"];

/** The fault for a name that `parts` lacks. */
export function notFound(name: string, parts: Parts): Error {
  if (typeof name !== "string") return new UsageError(`A tensor's name must be a string, not ${typeof name}.`);
  const near = nearNames(name, parts.keys());
  const hint = near.length > 0
    ? `Did you mean ${quoteSome(near)}?`
    : `It has ${quoteSome([...parts.keys()], 3) || "none"}.`;
  return new Fault("tensor-not-found", `it has no tensor ${quote(name)}. ${hint}`);
}

/** Applies `options` to `parts`, which come from the stored `tensors`. Nothing is read. Throws a `Fault`. */
export function selectParts(parts: Parts, options: SelectOptions, tensors: ByName<Stored>): Parts {
  const named = keepNames(parts, options.names);
  const { slices, split, dtype, dequantize, rename } = options;
  if (!slices && !split && dtype === undefined && !dequantize && !rename) return named;

  const specsOf = chooser(slices, parts), shareOf = splitter(split, parts), nameOf = chooser(rename, parts);
  const cast = caster(options, parts, tensors);
  const changed = new Map<string, Part>(), usedScales = new Set<Stored>();
  for (const [name, original] of named) {
    const sliced = slice(name, original, specsOf(name, original));
    const part = cast(name, slice(name, sliced, shareOf(name, sliced)));
    if ("stored" in part && part.scale) usedScales.add(part.scale.stored);
    changed.set(name, part);
  }
  if (usedScales.size > 0) changed.forEach((part, name) => usedScales.has(storedOf(part)) && changed.delete(name));
  return rename ? renamed(changed, nameOf) : changed;
}

function renamed(parts: Parts, nameOf: Chooser<string>): Parts {
  const result = new Map<string, Part>();
  for (const [name, part] of parts) {
    const newName = nameOf(name, part) ?? name;
    if (typeof newName !== "string") throw new UsageError(`The new name of ${quote(name)} must be a string.`);
    if (result.has(newName)) throw new Fault("duplicate-name", `two tensors would be named ${quote(newName)}.`);
    result.set(newName, part);
  }
  return result;
}

function keepNames(parts: Parts, names: SelectOptions["names"]): Parts {
  if (names === undefined) return parts;
  if (typeof names === "string") throw new UsageError(`names must be a list: write [${quote(names)}].`);
  const kept = new Map<string, Part>();
  if (typeof names === "function") {
    for (const [name, part] of parts) if (names(name, infoOf(name, part))) kept.set(name, part);
    return kept;
  }
  for (const name of names) {
    const part = parts.get(name);
    if (!part) throw notFound(name, parts);
    kept.set(name, part);
  }
  return kept;
}

function chooser<T>(choice: PerTensor<T> | undefined, parts: Parts): Chooser<T> {
  if (choice === undefined) return () => undefined;
  if (typeof choice === "function") return (name, part) => choice(name, infoOf(name, part));
  const byName: ReadonlyMap<string, T | null | undefined> = choice instanceof Map
    ? choice
    : new Map(Object.entries(choice));
  for (const name of byName.keys()) if (!parts.has(name)) throw notFound(name, parts);
  return (name) => byName.get(name);
}

function splitter(split: Split | undefined, parts: Parts): Chooser<SliceSpec[]> {
  if (!split) return () => undefined;
  const { rank, worldSize, axis } = split;
  if (!Number.isInteger(rank) || !Number.isInteger(worldSize) || rank < 0 || rank >= worldSize) {
    throw new UsageRangeError(`The rank ${rank} must be a whole number from 0 to below the world size ${worldSize}.`);
  }
  if (axis === undefined) throw new UsageError("split needs an axis: a number, or one for each tensor.");
  const axisOf: Chooser<number> = typeof axis === "number"
    ? (_, { shape }) => axis >= shape.length || axis < -shape.length ? undefined : axis
    : chooser(axis, parts);
  return (name, part) => {
    const chosen = axisOf(name, part) ?? undefined;
    if (chosen === undefined) return undefined;
    const length = part.shape.at(chosen);
    if (length === undefined) throw new UsageRangeError(`Cannot split ${quote(name)}: it has no axis ${chosen}.`);
    const bound = (share: number): number =>
      share * Math.floor(length / worldSize) + Math.min(share, length % worldSize);
    return [...Array(resolveIndex(chosen, part.shape.length, 0)).fill(null), [bound(rank), bound(rank + 1)]];
  };
}

function slice(name: string, part: Part, specs: readonly SliceSpec[] | null | undefined): Part {
  if (!specs) return part;
  const derived = toDerived(part), { stored } = derived;
  try {
    const region = narrowRegion(derived.region ?? wholeRegion(stored.shape), specs), shape = shapeOf(region);
    // Refuses a cut inside a byte now, not when it is read.
    gridOf(stored.dtype, stored.shape, region);
    return { ...derived, region, shape, byteLength: byteLengthOf(part.dtype, shape) };
  } catch (error) {
    if (error instanceof Error) error.message = `Tensor ${quote(name)}: ${error.message}`;
    throw error;
  }
}

function caster(
  options: SelectOptions,
  parts: Parts,
  tensors: ByName<Stored>,
): (name: string, part: Part) => Part {
  const { dtype, dequantize, keep, saturate = false } = options;
  if (dtype === undefined && !dequantize) return (_, part) => part;
  if (typeof dtype === "string") checkDtype(dtype);
  const blockShape = typeof dequantize === "object" ? dequantize.blockShape : undefined;
  const castTo: Partial<Record<Dtype, Cast[]>> = {};
  const dtypeOf: Chooser<Dtype> = typeof dtype === "string"
    ? (_, part) => WIDE_FLOATS.includes(part.dtype) && !isScale(storedOf(part).name, tensors) ? dtype : undefined
    : chooser(dtype, parts);

  return (name, part) => {
    if (keep?.(name, infoOf(name, part))) return part;
    const derived = toDerived(part), { stored } = derived;
    const pending = derived.scale ? undefined : findScale(stored, tensors);
    const scale = pending && dequantize ? linkScale(stored, pending, { tensors, blockShape }) : undefined;
    const to = scale
      ? (typeof dtype === "string" ? dtype : dtypeOf(name, part) ?? "F32")
      : dtypeOf(name, part) ?? part.dtype;
    if (to === part.dtype && !scale) return part;
    checkDtype(to);
    checkCast(scale ? "F32" : part.dtype, to);
    if (pending && !scale) {
      throw new Fault(
        "scaled-weight",
        `${quote(name)} has the scale ${quote(pending.name)} beside it, so a plain cast would give wrong numbers. ` +
          "Ask to dequantize it.",
      );
    }
    const cast = castTo[to] ??= [{ to, saturate }],
      casts = derived.casts.length > 0 ? [...derived.casts, ...cast] : cast;
    const { shape, region } = derived;
    return {
      dtype: to,
      shape,
      byteLength: byteLengthOf(to, shape),
      stored,
      region,
      scale: scale ?? derived.scale,
      casts,
    };
  };
}
