// Turns the options of a selection into functions that give a value for each tensor.
import type { ByName } from "../format/entries.ts";
import { Fault, UsageError, UsageRangeError } from "../format/errors.ts";
import { checkOptions, isRecord, mustBe } from "../format/options.ts";
import { nearNames, quote, quoteSome } from "../format/text.ts";
import { infoOf, type Part } from "../listing/part.ts";
import { type Region, regionOfSpecs, resolveIndex } from "../tensor/region.ts";
import type { PerTensor, SelectOptions, Split } from "./select_options.ts";

/** The tensors of a model or a selection. */
export type Parts = ByName<Part>;
/** Gives an option's value for one tensor. `null` and `undefined` mean that the option does not apply to it. */
export type Chooser<T> = (name: string, part: Part) => T | null | undefined;

/** The fault for a name that `parts` lacks. */
export function notFound(name: string, parts: Parts): Fault | UsageError {
  if (typeof name !== "string") {
    return mustBe("A tensor's name", "a string", name, "keys() lists the names, and select({ names }) takes several.");
  }
  const near = nearNames(name, parts.keys());
  const hint = near.length > 0
    ? `Did you mean ${quoteSome(near)}?`
    : `It has ${quoteSome([...parts.keys()], 3) || "none"}.`;
  return new Fault("tensor-not-found", `it has no tensor ${quote(name)}. ${hint}`, name);
}

/** The tensors that `names` asks for. */
export function keepNames(parts: Parts, names: SelectOptions["names"]): Parts {
  if (names === undefined) return parts;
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

/** The value of an option as a function. Every name in a record must be in `parts`. */
export function chooser<T>(option: string, choice: PerTensor<T> | undefined, parts: Parts): Chooser<T> {
  if (choice === undefined) return () => undefined;
  if (typeof choice === "function") return (name, part) => choice(name, infoOf(name, part));
  if (!isRecord(choice) && !(choice instanceof Map)) {
    const advice = `Write ${option}: { [name]: value }, or ${option}: (name) => value.`;
    throw mustBe(`The option ${option}`, "a record or a Map by name, or a function", choice, advice);
  }
  const byName: ReadonlyMap<string, T | null | undefined> = choice instanceof Map
    ? choice
    : new Map(Object.entries(choice));
  for (const name of byName.keys()) if (!parts.has(name)) throw notFound(name, parts);
  return (name) => byName.get(name);
}

/** Gives the region that is a rank's share of each tensor. */
export function splitter(split: Split | undefined, parts: Parts): Chooser<Region> {
  if (!split) return () => undefined;
  checkOptions("split", split, { rank: true, worldSize: true, axis: true });
  const { rank, worldSize, axis } = split;
  if (!Number.isInteger(rank) || !Number.isInteger(worldSize) || rank < 0 || rank >= worldSize) {
    throw new UsageRangeError(`The rank ${rank} must be a whole number from 0 to below the world size ${worldSize}.`);
  }
  if (axis === undefined) throw new UsageError("split needs an axis: a number, or one for each tensor.");
  const axisOf = axisChooser(axis, parts);
  const shareOf = (shape: readonly number[], chosen: number): Region => {
    const length = shape[chosen];
    const bound = (share: number): number =>
      share * Math.floor(length / worldSize) + Math.min(share, length % worldSize);
    return regionOfSpecs(shape, [...Array(chosen).fill(null), [bound(rank), bound(rank + 1)]]);
  };
  // Cache the regions by shape. Tensors with equal shapes usually share one array, so few are computed.
  const known = new Map<readonly number[], Region[]>();
  return (name, part) => {
    const chosen = axisOf(name, part);
    const { shape } = part;
    if (chosen === undefined) return undefined;
    if (!known.has(shape)) known.set(shape, []);
    const byAxis = known.get(shape)!;
    byAxis[chosen] ??= shareOf(shape, chosen);
    return byAxis[chosen];
  };
}

/** Gives the non-negative axis along which a tensor is split, or `undefined` if every rank gets all of it. */
export function axisChooser(axis: Split["axis"], parts: Parts): (name: string, part: Part) => number | undefined {
  const axisOf: Chooser<number> = typeof axis === "number"
    ? (_, { shape }) => axis >= shape.length || axis < -shape.length ? undefined : axis
    : chooser("axis", axis, parts);
  return (name, part) => {
    const chosen = axisOf(name, part) ?? undefined;
    if (chosen === undefined) return undefined;
    if (part.shape.at(chosen) === undefined) {
      throw new UsageRangeError(`The tensor ${quote(name)} has no axis ${chosen}.`);
    }
    return resolveIndex(chosen, part.shape.length, 0);
  };
}
