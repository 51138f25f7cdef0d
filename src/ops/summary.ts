import { elementCount } from "../format/shape.ts";
import type { WeightDescription } from "./scales.ts";

/** How much some tensors hold. */
export interface Totals {
  /** The number of tensors. */
  tensors: number;
  /** The number of values. A packed weight counts those that it stands for, and its companions count none. */
  parameters: number;
  /** The size of their data. */
  byteLength: number;
}

/** A tensor as a listing shows it. Its dtype may be another format's, such as `Q4_K`. */
export interface ListedTensor {
  readonly name: string;
  readonly dtype: string;
  readonly shape: readonly number[];
  readonly byteLength: number;
}

/** What the headers say of a model. */
export interface Summary {
  /** Of all tensors. */
  readonly totals: Totals;
  /** By dtype, largest first. */
  readonly dtypes: ReadonlyMap<string, Totals>;
  /** In natural order. */
  readonly tensors: readonly ListedTensor[];
}

/** Tensors that differ only by a layer's number. */
export interface FoldedTensors extends ListedTensor {
  /** Their names, with the numbers in braces: `h.{0..11}.attn.weight`. */
  readonly name: string;
  /** How many they are. */
  readonly count: number;
  /** Of all of them together. */
  readonly byteLength: number;
}

/** A number that is a whole step of a name. Leading zeros would be lost in a range, so they do not count. */
const LAYER_NUMBER = /(^|[._/])(0|[1-9]\d{0,14})(?=$|[._/])/;

/** Longer names are not folded: the time grows with the square of how many numbers a name has. */
const MAX_FOLDED_LENGTH = 1024;

function isDigit(code: number): boolean {
  return code >= 0x30 && code <= 0x39;
}

/** Orders names as a person would, with `h.2` before `h.10`. `Intl.Collator` takes longer to load than a header. */
export function compareNames(left: string, right: string): number {
  let at = 0;
  while (at < left.length && left.charCodeAt(at) === right.charCodeAt(at)) at++;
  let leftEnd = at;
  let rightEnd = at;
  while (isDigit(left.charCodeAt(leftEnd))) leftEnd++;
  while (isDigit(right.charCodeAt(rightEnd))) rightEnd++;
  const inNumbers = isDigit(left.charCodeAt(at - 1)) || (leftEnd > at && rightEnd > at);
  // Of two numbers, the one with more digits is the greater.
  if (inNumbers && leftEnd !== rightEnd) return leftEnd - rightEnd;
  if (left === right) return 0;
  return left < right ? -1 : 1;
}

/** Counts and orders tensors. */
export function summarize(
  listed: readonly ListedTensor[],
  quantized?: ReadonlyMap<string, WeightDescription>,
): Summary {
  const tensors = listed.toSorted((a, b) => compareNames(a.name, b.name));
  const totalOf = (some: readonly ListedTensor[]): Totals => ({
    tensors: some.length,
    parameters: some.reduce(
      (sum, { name, shape }) => sum + (quantized?.get(name)?.parameters ?? elementCount(shape)),
      0,
    ),
    byteLength: some.reduce((sum, { byteLength }) => sum + byteLength, 0),
  });
  const dtypes = Array.from(
    Map.groupBy(tensors, ({ dtype }) => dtype),
    ([dtype, some]) => [dtype, totalOf(some)] as const,
  );
  return {
    totals: totalOf(tensors),
    dtypes: new Map(dtypes.sort((a, b) => b[1].byteLength - a[1].byteLength)),
    tensors,
  };
}

/** Folds tensors, given in natural order, that have the same dtype and shape and differ only by numbers in the name. */
export function foldLayers(tensors: readonly ListedTensor[]): FoldedTensors[] {
  const families = new Map<string, { first: ListedTensor; texts: string[]; members: FoldedNumbers[] }>();
  for (const tensor of tensors) {
    const pieces = tensor.name.length > MAX_FOLDED_LENGTH ? [tensor.name] : tensor.name.split(LAYER_NUMBER);
    const texts: string[] = [];
    const numbers: string[] = [];
    for (let i = 0; i < pieces.length; i += 3) {
      texts.push(pieces[i] + (pieces[i + 1] ?? ""));
      if (i + 2 < pieces.length) numbers.push(pieces[i + 2]);
    }
    const key = JSON.stringify([tensor.dtype, tensor.shape, texts]);
    if (!families.has(key)) families.set(key, { first: tensor, texts, members: [] });
    families.get(key)!.members.push({ numbers, count: 1 });
  }
  return [...families.values()].flatMap(({ first: { dtype, shape, byteLength }, texts, members }) => {
    let rows = members;
    // From the innermost number out, so that the braces always stand for exactly the tensors that exist.
    for (let place = texts.length - 2; place >= 0 && rows.length > 1; place--) rows = foldPlace(rows, place);
    return rows.map(({ numbers, count }) => ({
      name: texts.map((text, place) => text + (numbers[place] ?? "")).join(""),
      dtype,
      shape,
      count,
      byteLength: count * byteLength,
    }));
  });
}

interface FoldedNumbers {
  readonly numbers: readonly string[];
  readonly count: number;
}

function foldPlace(rows: readonly FoldedNumbers[], place: number): FoldedNumbers[] {
  return Array.from(Map.groupBy(rows, ({ numbers }) => numbers.with(place, "").join(" ")).values(), (same) => ({
    numbers: same[0].numbers.with(place, ranges(same.map(({ numbers }) => Number(numbers[place])))),
    count: same.length * same[0].count,
  }));
}

function ranges(ascending: readonly number[]): string {
  if (ascending.length === 1) return String(ascending[0]);
  const runs: string[] = [];
  let first = 0;
  while (first < ascending.length) {
    let last = first;
    while (ascending[last + 1] === ascending[last] + 1) last++;
    runs.push(first === last ? `${ascending[first]}` : `${ascending[first]}..${ascending[last]}`);
    first = last + 1;
  }
  return `{${runs}}`;
}
