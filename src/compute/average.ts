import { isAdapter } from "../architectures/adapters.ts";
import { type Dtype, FACTS } from "../format/dtype.ts";
import { explain, Fault, UsageRangeError } from "../format/errors.ts";
import { checkOptions, listOf } from "../format/options.ts";
import type { Description } from "../format/shape.ts";
import { formatShape, quote, quoteSome } from "../format/text.ts";
import { contentsOf, type ModelSource } from "../model/model_source.ts";
import { weightedSum } from "../tensor/sums.ts";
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
  /** One for each model. They are used as they are, and may be negative. By default they are equal, and add up to 1. */
  readonly weights?: readonly number[];
  /** The dtype of the result's floats. By default each has that of the first model. */
  readonly dtype?: Dtype;
}

/**
 * The weighted sum of models with equal names and shapes, rounded once. Tensors that hold no floats are taken
 * from the first model.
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
  const { weights = all.map(() => 1 / all.length), dtype } = options;
  checkResultDtype(dtype);
  if (all.length === 0 || weights.length !== all.length || !weights.every(Number.isFinite)) {
    throw new UsageRangeError(
      `Give at least one model, and a finite weight for each: there are ${all.length} and ${weights.length}.`,
    );
  }
  checkSameNames(all);
  const values = new Map<string, ComputedTensor>();
  for (const name of base.values.keys()) values.set(name, averagedTensor(name, all, { weights, dtype }));

  const copied = [...values.keys()].filter((name) => FACTS[base.values.get(name)!.expression.dtype].kind !== "float");
  const total = weights.reduce((sum, weight) => sum + weight, 0);
  const addsUpToOne = Math.abs(total - 1) <= 1e-6;
  const notes = all.slice(1).flatMap(({ notes }) => notes);
  if (copied.length > 0) notes.push(`Took ${quoteSome(copied, 3)} from the first model: integers have no average.`);
  if (!addsUpToOne) notes.push(`The weights add up to ${Number(total.toPrecision(6))}, and were used as they are.`);
  if (isAdapter([...values.keys()])) {
    notes.push(
      "These are adapters, and the average of their factors is not that of their effects. For that, merge each with its strength.",
    );
  }
  const others = all.slice(1).map(({ source }) => source);
  const amendment = averagingFiles({
    others: others.map((other) => contentsOf(other).catalog),
    addsUpToOne,
    combine: (models) => average(models, { weights }),
  });
  return derive(values, { base, others, notes, dtype, amendments: [amendment] });
}

function cannotAverage(name: string, detail: string): Error {
  return explain("average the models", new Fault("unsupported-job", `the tensor ${quote(name)} ${detail}.`, name));
}

function labelOfInput({ source }: DecodedInput): string {
  return contentsOf(source).catalog.label;
}

function checkSameNames([first, ...others]: readonly DecodedInput[]): void {
  for (const other of others) {
    const names = [...first.values.keys(), ...other.values.keys()];
    const odd = names.find((name) => !first.values.has(name) || !other.values.has(name));
    if (odd !== undefined) {
      throw cannotAverage(odd, `is in only one of ${labelOfInput(first)} and ${labelOfInput(other)}`);
    }
  }
}

function averagedTensor(
  name: string,
  inputs: readonly DecodedInput[],
  { weights, dtype }: { weights: readonly number[]; dtype: Dtype | undefined },
): ComputedTensor {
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
