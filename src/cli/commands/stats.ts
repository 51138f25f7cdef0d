import type { Description } from "../../format/shape.ts";
import { formatShape, grouped } from "../../format/text.ts";
import { checkCrcs } from "../../model/checks.ts";
import { contentsOf, tensorsOf } from "../../model/model_source.ts";
import { compareNames } from "../../ops/name_order.ts";
import { statistics } from "../../ops/statistics.ts";
import { decodedNameOf } from "../../quantized/names.ts";
import type { Statistics } from "../../tensor/statistics.ts";
import { codesNotes } from "../codes_note.ts";
import type { Command } from "../command.ts";
import { FILTER_OPTION, filterOf } from "../filter.ts";
import { INPUT_OPTIONS, notesOf, openOperand } from "../input.ts";
import { figure, tableOf } from "../text.ts";

export const stats: Command = {
  summary: "Give each tensor's range, mean, deviation, and counts of NaN, infinities and zeros",
  operands: ["INPUT"],
  options: {
    ...FILTER_OPTION,
    dequantize: { help: "measure the values of quantized weights, and not their codes" },
    ...INPUT_OPTIONS,
  },
  examples: ["model.safetensors --filter mlp"],
  async run(args, job) {
    using model = await openOperand(args, { job });
    const chosen = args.has("dequantize")
      ? model.select({ names: filterOf(args, { keys: () => model.keys().map(decodedNameOf) }), dequantize: true })
      : tensorsOf(model, { names: filterOf(args, model) });
    await checkCrcs(chosen, job().signal);
    const results = await statistics(chosen, job());
    const names = [...results.keys()].sort(compareNames);
    const { parts } = contentsOf(chosen);
    const recordOf = (name: string): Statistics & Description & { name: string } => {
      const { dtype, shape } = parts.get(name)!;
      const { count, min, max, mean, std, nans, infinities, zeros } = results.get(name)!;
      return { name, dtype, shape, count, min, max, mean, std, nans, infinities, zeros };
    };
    const rowOf = (name: string | undefined): string[] => {
      if (name === undefined) return ["tensor", "dtype", "shape", "min", "max", "mean", "std", "NaN", "inf", "zeros"];
      const { dtype, shape, min, max, mean, std, nans, infinities, zeros } = recordOf(name);
      return [
        name,
        dtype,
        formatShape(shape),
        figure(min),
        figure(max),
        figure(mean),
        figure(std),
        grouped(nans),
        grouped(infinities),
        grouped(zeros),
      ];
    };
    return {
      json: { tensors: names.values().map(recordOf) },
      notes: [...notesOf(model), ...codesNotes(chosen)],
      lines: () => tableOf([undefined, ...names], rowOf, { firstNumber: 3 }),
    };
  },
};
