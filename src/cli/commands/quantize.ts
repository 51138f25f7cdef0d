import { UsageError } from "../../format/errors.ts";
import type { Command } from "../command.ts";
import { SCHEME_OPTIONS, writeComputed } from "../computed.ts";
import { INPUT_OPTIONS, openOperand } from "../input.ts";
import { MODEL_OUTPUT_OPTIONS, outputOf } from "../output.ts";

export const quantize: Command = {
  summary: "Quantize the linear layers and the experts of a model, with no calibration",
  operands: ["INPUT"],
  options: { ...SCHEME_OPTIONS, ...INPUT_OPTIONS, ...MODEL_OUTPUT_OPTIONS },
  examples: [
    "llama/ --scheme FP8_DYNAMIC -o llama-fp8/",
    "llama/ --scheme W4A16 --group-size 64 --keep '*.layers.0.*' -o llama-w4/",
    "mixtral/ --scheme NVFP4A16 --for vllm -o mixtral-fp4/",
    "flux1-dev.safetensors --scheme COMFY_INT8 -o flux1-dev-int8.safetensors",
  ],
  async run(args, job) {
    if (!args.has("scheme")) throw new UsageError("Give --scheme.");
    const output = outputOf(args, job);
    using model = await openOperand(args, { job, dequantize: true });
    return await writeComputed(args, model, { inputs: [model], output: output(model) });
  },
};
