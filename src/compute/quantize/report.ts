// What a user is told of a quantization.

import { VLLM_GROUP_SIZES } from "../../architectures/vllm.ts";
import { Fault } from "../../format/errors.ts";
import { elementCount, sumOf } from "../../format/shape.ts";
import { counted, quoteSome, size } from "../../format/text.ts";
import { fitsWidth, type LayerCandidate, MISFIT } from "./layers.ts";
import type { QuantizePlan, QuantizeRequest } from "./plan.ts";
import { SCHEME_NAMES, type SchemePreset, SCHEMES } from "./schemes.ts";

/** The sizes of a whole model. */
export interface ModelSizes {
  readonly values: number;
  readonly inputBytes: number;
  readonly outputBytes: number;
}

/** A sentence that names what fits the widths of `misfits`, with a space before it. Empty if nothing does. */
export function fitAdvice(
  misfits: readonly LayerCandidate[],
  { scheme }: QuantizeRequest,
  allows: QuantizePlan["allows"],
): string {
  const takesAll = (preset: SchemePreset): boolean =>
    misfits.length > 0 && misfits.every((candidate) => fitsWidth(candidate, preset));
  const groupSize = scheme.hasGroupOption
    ? VLLM_GROUP_SIZES.find((group) => takesAll({ ...scheme, group }))
    : undefined;
  if (groupSize) return ` { groupSize: ${groupSize} } fits those widths.`;
  const fitting = SCHEME_NAMES.filter((name) => allows(name) && takesAll(SCHEMES[name]));
  return fitting.length > 0 ? ` These schemes fit those widths: ${fitting.join(", ")}.` : "";
}

function adviceOn({ left, allows }: QuantizePlan, request: QuantizeRequest): string {
  return fitAdvice(left.keys().filter((candidate) => left.get(candidate) === MISFIT).toArray(), request, allows);
}

/** Throws a `Fault` if a plan would quantize nothing. */
export function checkNotEmpty(plan: QuantizePlan, request: QuantizeRequest): void {
  if (plan.chosen.length > 0) return;
  const reasons = [...new Set(plan.left.values())].join("; ") || "it has no matrix";
  throw new Fault("unsupported-job", `no layer is left to quantize (${reasons}).${adviceOn(plan, request)}`);
}

/** Sentences on what was quantized, what was left, and what that does to the size. */
export function reportOf(plan: QuantizePlan, request: QuantizeRequest, totals: ModelSizes): string[] {
  const { chosen, left, unstacked } = plan;
  const share = sumOf(chosen.map(({ expression }) => elementCount(expression.shape))) / totals.values;
  const [before, after] = [totals.inputBytes, totals.outputBytes].map(size);
  const leftNotes = Array.from(Map.groupBy(left.keys(), (candidate) => left.get(candidate)!), ([reason, some]) => {
    const names = [...new Set(some.map(({ stored }) => stored))];
    return `Left ${quoteSome(names, 3)}: ${reason}.${reason === MISFIT ? adviceOn(plan, request) : ""}`;
  });
  return [
    `Quantized ${counted(chosen.length, "layer")} to ${request.name}, which is ${
      Number((100 * share).toPrecision(2))
    }% of the model's values.`,
    totals.outputBytes > totals.inputBytes
      ? `The result is larger than its input: it grows from ${before} to ${after}.`
      : `Its tensors go from ${before} to ${after}.`,
    ...unstacked.size > 0
      ? [`Wrote ${quoteSome([...unstacked.keys()], 1)} expert by expert, as the loader reads them.`]
      : [],
    ...leftNotes,
    ...plan.notes,
  ];
}
