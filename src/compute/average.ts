import { isAdapter } from "../architectures/adapters.ts";
import { type Dtype, FACTS } from "../format/dtype.ts";
import { explain, Fault, UsageRangeError } from "../format/errors.ts";
import { checkOptions, listOf } from "../format/options.ts";
import { type Description, sumOf } from "../format/shape.ts";
import { formatShape, quote, quoteSome } from "../format/text.ts";
import { contentsOf, type ModelSource } from "../model/model_source.ts";
import { weightedSum } from "../tensor/sums.ts";
import { findBookkeeping } from "./average_bookkeeping.ts";
import { averagingFiles } from "./average_files.ts";
import {
  checkResultDtype,
  type ComputedTensor,
  type DecodedInput,
  decodedInputOf,
  derive,
  type DerivedModel,
  rounded,
} from "./derive.ts";

/** Options of {@linkcode average}. */
export interface AverageOptions {
  /**
   * One for each model. They are used as they are, and may be negative. By default they are equal, and add up to 1. A
   * function gives those of each tensor, or `undefined` for the default. It is also asked about further weight files
   * of the folder, as `2_Dense/linear.weight`.
   */
  readonly weights?: readonly number[] | ((name: string) => readonly number[] | undefined);
  /** The dtype of the result's floats. By default each has that of the first model. */
  readonly dtype?: Dtype;
}

/**
 * The weighted sum of models with equal names and shapes, rounded once. A later model may lack a tensor for which its
 * weight is 0. Tensors that hold no floats are taken from the first model, and so is a checkpoint's bookkeeping, such
 * as its noise schedule. `notes` says which.
 *
 * ```ts
 * import { open, save } from "@tensorfile/tensorfile";
 *
 * await save("mean.safetensors", average([open("step-1000"), open("step-2000")], { weights: [0.25, 0.75] }));
 * ```
 */
export function average(models: Iterable<ModelSource>, options: AverageOptions = {}): DerivedModel {
  const given = listOf(models, "The models", "average([a, b])");
  checkOptions("average()", options, { weights: true, dtype: true });
  const all = given.map(decodedInputOf);
  const [base] = all;
  const { dtype } = options;
  checkResultDtype(dtype);
  const weightsOf = weightChooser(options.weights, all.length);
  const bookkeeping = findBookkeeping(all);
  const values = new Map<string, ComputedTensor>();
  const totals = new Set<number>();
  const integers: string[] = [];
  const unweighted: string[] = [];
  for (const name of new Set(all.flatMap(({ values }) => [...values.keys()]))) {
    const own = base.values.get(name);
    if (bookkeeping.names.has(name)) {
      if (own) values.set(name, { ...own, expression: bookkeeping.valueOf(name, dtype) });
      continue;
    }
    const weights = weightsOf(name);
    checkPresence(name, all, weights);
    if (!own) {
      unweighted.push(name);
      continue;
    }
    values.set(name, averagedTensor(name, all, { weights, dtype }));
    if (FACTS[own.expression.dtype].kind !== "float") integers.push(name);
    else if (!addsUpToOne(weights)) totals.add(Number(sumOf(weights).toPrecision(6)));
  }

  const notes = [...all.slice(1).flatMap(({ notes }) => notes), ...bookkeeping.notes];
  if (integers.length > 0) notes.push(`Took ${quoteSome(integers, 3)} from the first model: integers have no average.`);
  if (unweighted.length > 0) notes.push(`Left out ${quoteSome(unweighted, 3)}, which only models of weight 0 have.`);
  if (totals.size > 0) notes.push(`The weights add up to ${[...totals].join(" or ")}, and were used as they are.`);
  if (isAdapter([...values.keys()])) {
    notes.push(
      "These are adapters, and the average of their factors is not that of their effects. For that, merge each with its strength.",
    );
  }
  const others = all.slice(1).map(({ source }) => source);
  const amendment = averagingFiles({
    others: others.map((other) => contentsOf(other).catalog),
    addsUpToOne: (file) => addsUpToOne(weightsOf(file)),
    combine: (models, folder) => average(models, { weights: (name) => weightsOf(folder + name) }),
  });
  return derive(values, { base, others, notes, dtype, amendments: [amendment] });
}

function addsUpToOne(weights: readonly number[]): boolean {
  return Math.abs(sumOf(weights) - 1) <= 1e-6;
}

/** The checked weights of each tensor, for `count` models. */
function weightChooser(option: AverageOptions["weights"], count: number): (name: string) => readonly number[] {
  function checked(weights: readonly number[] = Array(count).fill(1 / count), name?: string): readonly number[] {
    if (count > 0 && weights.length === count && weights.every(Number.isFinite)) return weights;
    const scope = name === undefined ? "" : ` for ${quote(name)}`;
    throw new UsageRangeError(
      `Give at least one model, and a finite weight for each: there are ${count} and ${weights.length}${scope}.`,
    );
  }
  const usual = checked(typeof option === "function" ? undefined : option);
  return typeof option === "function" ? (name) => checked(option(name) ?? usual, name) : () => usual;
}

function cannotAverage(name: string, detail: string): Error {
  return explain("average the models", new Fault("unsupported-job", `the tensor ${quote(name)} ${detail}.`, name));
}

function labelOfInput({ source }: DecodedInput): string {
  return contentsOf(source).catalog.label;
}

/** A tensor must be in the first model and in each that counts for it, or else only in models that do not count. */
function checkPresence(name: string, inputs: readonly DecodedInput[], weights: readonly number[]): void {
  const [having, lacking] = [true, false].map((has) =>
    inputs.find(({ values }, i) => values.has(name) === has && (i === 0 || weights[i] !== 0))
  );
  if (!having || !lacking) return;
  const [first, other] = inputs.filter((input) => input === having || input === lacking).map(labelOfInput);
  throw cannotAverage(name, `is in only one of ${first} and ${other}`);
}

function averagedTensor(
  name: string,
  all: readonly DecodedInput[],
  { weights: allWeights, dtype }: { weights: readonly number[]; dtype: Dtype | undefined },
): ComputedTensor {
  const counts = (_: unknown, i: number): boolean => i === 0 || allWeights[i] !== 0;
  const inputs = all.filter(counts);
  const weights = allWeights.filter(counts);
  const expressions = inputs.map(({ values }) => values.get(name)!.expression);
  const [first] = expressions;
  const kindOf = ({ dtype, shape }: Description): string => `${FACTS[dtype].kind === "float"} ${shape}`;
  const odd = expressions.findIndex((expression) => kindOf(expression) !== kindOf(first));
  if (odd >= 0) {
    const describe = (i: number): string =>
      `${expressions[i].dtype} ${formatShape(expressions[i].shape)} in ${labelOfInput(inputs[i])}`;
    throw cannotAverage(name, `is ${describe(0)} and ${describe(odd)}`);
  }
  if (first.dtype === "C64") throw cannotAverage(name, "is complex");

  // Skip models whose coefficient is 0, since 0 times infinity is NaN. A sum needs at least one term.
  const terms = expressions.map((expression, i) => [expression, weights[i]] as const)
    .filter(([, weight], i) => weight !== 0 || (i === 0 && !weights.some(Boolean)));
  const ownDtype = inputs[0].dtypeOf(name);
  const isSummed = FACTS[first.dtype].kind === "float" && first.byteLength > 0;
  const sum = isSummed ? weightedSum(terms, ownDtype === "F64" ? "F64" : "F32") : first;
  const codeBits = inputs.flatMap((input) => input.codeBitsOf(name) ?? []);
  return {
    expression: rounded(sum, dtype ?? ownDtype, name),
    listing: inputs[0].values.get(name)!.listing,
    changedCodeBits: codeBits.length > 0 ? Math.min(...codeBits) : undefined,
  };
}
