import { formatShape } from "../../../mod.ts";
import { tensorsOf } from "../../model/model_source.ts";
import { compareNames, openInput, statistics } from "../../ops/mod.ts";
import type { Command } from "../command.ts";
import { FILTER_OPTION, filterOf } from "../filter.ts";
import { figure, grouped, table } from "../text.ts";

export const stats: Command = {
  summary: "Give each tensor's range, mean, deviation, and counts of NaN, infinities and zeros",
  operands: ["INPUT"],
  options: {
    ...FILTER_OPTION,
    dequantize: { help: "measure quantized weights with their scales applied" },
  },
  examples: ["model.safetensors --filter mlp"],
  async run(args, job) {
    using model = await openInput(args.operands[0]);
    const chosen = tensorsOf(model, { names: filterOf(args, model) }).select({ dequantize: args.has("dequantize") });
    const results = await statistics(chosen, job());
    const tensors = [...results.keys()].sort(compareNames).map((name) => {
      const { dtype, shape } = chosen.info(name);
      return { name, dtype, shape, ...results.get(name)! };
    });
    return {
      json: { tensors },
      lines: () =>
        table([
          ["tensor", "dtype", "shape", "min", "max", "mean", "std", "NaN", "inf", "zeros"],
          ...tensors.map((
            { name, dtype, shape, min, max, mean, std, nans, infinities, zeros },
          ) => [
            name,
            dtype,
            formatShape(shape),
            ...[min, max, mean, std].map(figure),
            ...[nans, infinities, zeros].map(grouped),
          ]),
        ], 3),
    };
  },
};
