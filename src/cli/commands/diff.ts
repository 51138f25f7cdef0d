import { collectAfter } from "../../../ffi/garbage.ts";
import type { Description } from "../../format/shape.ts";
import { counted, formatShape, grouped, quote } from "../../format/text.ts";
import { checkCrcs } from "../../model/checks.ts";
import { diff as diffModels, type TensorDifference } from "../../ops/diff.ts";
import type { Command } from "../command.ts";
import { INPUT_OPTIONS, notesOf, openInputs } from "../input.ts";
import { figure, shortened, tableOf } from "../text.ts";

/** The last description and its text. Consecutive tensors usually share one object, so this saves formatting it. */
let last: readonly [Description, string] | undefined;

function describe(tensor: Description): string {
  if (last?.[0] !== tensor) last = [tensor, `${tensor.dtype} ${formatShape(tensor.shape)}`];
  return last[1];
}

function rowOf({ name, left, right, tolerated }: TensorDifference): string[] {
  if (!left || !right) return [left ? "-" : "+", name, describe((left ?? right)!)];
  const before = describe(left);
  const after = describe(right);
  return [tolerated ? "=" : "~", name, before === after ? before : `${before} -> ${after}`];
}

function noteOf({ values }: TensorDifference): string {
  if (!values) return "";
  const { count, differing, max, mean, notFinite, relativeError, cosine } = values;
  if (differing === 0) return "equal values, other bits";
  return `${grouped(differing)} of ${grouped(count)} differ, largest ${figure(max)}, mean ${figure(mean)}, ` +
    `relative error ${figure(relativeError)}, cosine ${Number.isNaN(cosine) ? "-" : cosine.toFixed(6)}` +
    (notFinite > 0 ? `, and ${grouped(notFinite)} by NaN or infinity` : "");
}

/** Tensors that could not be compared come first, then those with a NaN or an infinity, and tolerated ones last. */
function rankOf({ values, tolerated }: TensorDifference): number {
  if (tolerated) return 3;
  if (!values) return 0;
  return values.notFinite > 0 ? 1 : 2;
}

/** Within a rank, the largest relative error comes first. The keys are computed once, since there may be a million. */
function worstFirst(tensors: readonly TensorDifference[]): TensorDifference[] {
  const ranks = Uint8Array.from(tensors, rankOf);
  const errors = Float64Array.from(tensors, ({ values }) => values?.relativeError ?? 0);
  return [...tensors.keys()].sort((a, b) => ranks[a] - ranks[b] || errors[b] - errors[a] || 0).map((i) => tensors[i]);
}

function kindOf({ left, right, values }: TensorDifference): string {
  if (!right) return "only on the left";
  if (!left) return "only on the right";
  return values ? "with other values or bits" : "with another dtype or shape";
}

/** What kinds of difference there are, and the largest. */
function* summaryOf(tensors: readonly TensorDifference[]): Generator<string> {
  const kinds = Map.groupBy(tensors, kindOf);
  if (kinds.size > 0) yield `${Array.from(kinds, ([kind, { length }]) => `${grouped(length)} ${kind}`).join(", ")}.`;
  const worst = tensors.reduce(
    (worst, row) => (row.values?.relativeError ?? 0) > (worst.values?.relativeError ?? 0) ? row : worst,
    tensors[0],
  );
  if (worst?.values?.relativeError) {
    yield `The largest relative error is ${figure(worst.values.relativeError)}, in ${quote(worst.name)}.`;
  }
}

export const diff: Command = {
  summary: "Compare two models: exit 0 if they are equal, 1 if they differ, 2 on trouble",
  operands: ["LEFT", "RIGHT"],
  options: {
    atol: { value: "NUMBER", help: "tolerate differences up to atol + rtol * |right|" },
    rtol: { value: "NUMBER", help: "see --atol" },
    headers: { help: "compare names, dtypes, shapes and metadata, and read no data" },
    "ignore-dtype": { help: "let tensors of different dtypes be equal" },
    "ignore-metadata": { help: "leave the metadata out" },
    dequantize: { help: "compare the values of quantized weights, which gives the error of a quantization" },
    ...INPUT_OPTIONS,
  },
  details: [
    "After a summary come the tensors that could not be compared, those that differ by a NaN or an infinity,",
    "and the rest by falling relative error: the L2 norm of the differences over that of the left tensor.",
    "Without --atol or --rtol, every bit counts. With one, values are compared as by NumPy's isclose, and NaN",
    "equals NaN.",
    "",
    "A line starts with - for a tensor on the left only, + on the right only, ~ for one that differs, and = for",
    "one within the tolerance.",
  ],
  examples: ["before.safetensors after.safetensors", "full/ half/ --ignore-dtype --rtol 0.004"],
  troubleStatus: 2,
  async run(args, job) {
    using models = await openInputs(args, args.operands, { job, isListingOnly: args.has("headers") });
    const dequantize = args.has("dequantize");
    const [left, right] = models.map((model) => model.select({ dequantize }));
    if (!args.has("headers")) {
      for (const model of models) await checkCrcs(model, job().signal);
    }
    const result = await diffModels(left, right, {
      atol: args.number("atol"),
      rtol: args.number("rtol"),
      headersOnly: args.has("headers"),
      ignoreDtype: args.has("ignore-dtype") || dequantize,
      ignoreMetadata: args.has("ignore-metadata"),
      ...job(),
    });
    collectAfter(result.tensors.length);
    const { equal, metadata } = result;
    const tensors = worstFirst(result.tensors);
    const tolerated = tensors.filter((row) => row.tolerated).length;
    const text = (value: string | undefined): string => value === undefined ? "absent" : quote(shortened(value));
    const verdict = equal
      ? `The ${args.has("headers") ? "headers" : "models"} are equal`
      : `The models differ in ${counted(tensors.length - tolerated, "tensor")} and ${
        counted(metadata.length, "metadata key")
      }`;
    return {
      json: { ...result, tensors },
      notes: [...new Set(models.flatMap(notesOf))],
      failed: !equal,
      *lines() {
        yield `${verdict}${tolerated > 0 ? `, with ${counted(tolerated, "tensor")} within tolerance` : ""}.`;
        yield* summaryOf(tensors);
        yield* tableOf(tensors, rowOf, { noteOf });
        for (const row of metadata) yield `metadata ${quote(row.key)}: ${text(row.left)} -> ${text(row.right)}`;
      },
    };
  },
};
