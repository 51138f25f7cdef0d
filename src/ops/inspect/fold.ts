// Shortens a list of tensors by writing the numbered layers as ranges.
import type { ListedTensor } from "./summary.ts";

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
