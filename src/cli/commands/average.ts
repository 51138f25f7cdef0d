import { average as averageModels } from "../../compute/average.ts";
import type { Command } from "../command.ts";
import { RESULT_DTYPE_OPTION, SCHEME_OPTIONS, writeComputed } from "../computed.ts";
import { INPUT_OPTIONS, openInputs } from "../input.ts";
import { MODEL_OUTPUT_OPTIONS, outputOf } from "../output.ts";

export const average: Command = {
  summary: "Average models with equal names and shapes, or take any weighted sum of them",
  operands: ["INPUT..."],
  options: {
    weights: { value: "W,W,...", help: "one for each input, used as they are; they may be negative" },
    ...RESULT_DTYPE_OPTION,
    ...SCHEME_OPTIONS,
    ...INPUT_OPTIONS,
    ...MODEL_OUTPUT_OPTIONS,
  },
  examples: ["step-1000/ step-2000/ -o mean/", "base/ tuned/ --weights 0.25,0.75 -o mixed/"],
  async run(args, job) {
    const output = outputOf(args, job);
    const weights = args.one("weights")?.split(",").map((text) => text.trim() === "" ? NaN : Number(text));
    using inputs = await openInputs(args, args.operands, { job, dequantize: true });
    return await writeComputed(args, averageModels(inputs, { weights, dtype: args.dtype("dtype") }), {
      inputs,
      output: output(inputs[0]),
    });
  },
};
