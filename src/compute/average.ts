import { isAdapter } from "../architectures/adapters.ts";
import { type Dtype, FACTS } from "../format/dtype.ts";
import { explain, Fault, UsageRangeError } from "../format/errors.ts";
import { checkOptions, listOf } from "../format/options.ts";
import type { Description } from "../format/shape.ts";
import { formatShape, quote, quoteSome } from "../format/text.ts";
import { contentsOf, type ModelSource } from "../model/model_source.ts";
import { weightedSum } from "../tensor/sums.ts";
import { averagingFiles } from "./average_files.ts";
import { checkResultDtype, type ComputedTensor, decodedInputOf, derive, type DerivedModel, rounded } from "./derive.ts";

/** Options of {@linkcode average}. */
export interface AverageOptions {
  /** One for each model. They are used as they are, and may be negative. By default they are equal, and add up to 1. */
  readonly weights?: readonly number[];
  /** The dtype of the result's floats. By default each has that of the first model. */
  readonly dtype?: Dtype;
}

/**
 * The weighted sum of models with equal names and shapes, rounded once. Tensors that hold no floats are the first model's.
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
  const labels = all.map(({ source }) => contentsOf(source).catalog.label);
  const values = new Map<string, ComputedTensor>();
  const copied: string[] = [];
  const refuse = (name: string, detail: string): Error =>
    explain("average the models", new Fault("unsupported-job", `the tensor ${quote(name)} ${detail}.`, name));
  for (const [i, other] of all.entries()) {
    const odd = [base, other].flatMap(({ values }) => [...values.keys()]).find((name) =>
      !base.values.has(name) || !other.values.has(name)
    );
    if (odd !== undefined) throw refuse(odd, `is in only one of ${labels[0]} and ${labels[i]}`);
  }
  for (const [name, first] of base.values) {
    const terms = all.map(({ values }, i) => [values.get(name)!.expression, weights[i]] as const);
    const { expression } = first;
    const kindOf = ({ dtype, shape }: Description): string => `${FACTS[dtype].kind === "float"} ${shape}`;
    const odd = terms.findIndex(([term]) => kindOf(term) !== kindOf(expression));
    if (odd >= 0) {
      throw refuse(
        name,
        `is ${
          [0, odd].map((i) => `${terms[i][0].dtype} ${formatShape(terms[i][0].shape)} in ${labels[i]}`).join(" and ")
        }`,
      );
    }
    if (expression.dtype === "C64") throw refuse(name, "is complex");
    const isFloat = FACTS[expression.dtype].kind === "float";
    const own = base.dtypeOf(name);
    if (!isFloat) copied.push(name);
    // A model with no weight must not bring its infinities in.
    const counted = terms.filter(([, weight], i) => weight !== 0 || (i === 0 && !weights.some(Boolean)));
    const sum = isFloat && expression.byteLength > 0 ? weightedSum(counted, own === "F64" ? "F64" : "F32") : expression;
    const codeBits = all.flatMap((model) => model.codeBitsOf(name) ?? []);
    const changedCodeBits = codeBits.length > 0 ? Math.min(...codeBits) : undefined;
    values.set(name, { ...first, expression: rounded(sum, dtype ?? own, name), changedCodeBits });
  }
  const total = weights.reduce((sum, weight) => sum + weight, 0);
  const addsUpToOne = Math.abs(total - 1) <= 1e-6;
  const notes = [
    ...all.slice(1).flatMap(({ notes }) => notes),
    ...copied.length > 0 ? [`Took ${quoteSome(copied, 3)} from the first model: integers have no average.`] : [],
    ...addsUpToOne ? [] : [`The weights add up to ${Number(total.toPrecision(6))}, and were used as they are.`],
    ...isAdapter([...values.keys()])
      ? [
        "These are adapters, and the average of their factors is not that of their effects. For that, merge each with its strength.",
      ]
      : [],
  ];
  const others = all.slice(1).map(({ source }) => source);
  const amendment = averagingFiles({
    others: others.map((other) => contentsOf(other).catalog),
    addsUpToOne,
    combine: (models) => average(models, { weights }),
  });
  return derive(values, { base, others, notes, dtype, amendments: [amendment] });
}
