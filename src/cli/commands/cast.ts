import { save } from "../../../mod.ts";
import { UsageError } from "../../format/errors.ts";
import { matching, openInput, scalesOf } from "../../ops/mod.ts";
import type { Command } from "../command.ts";
import { OUTPUT_OPTIONS, outputOf, reportSaved } from "../output.ts";
import { counted } from "../text.ts";

export const cast: Command = {
  summary: "Cast F64, F32, F16 and BF16 tensors to one dtype, leaving quantization scales alone",
  operands: ["INPUT"],
  options: {
    dtype: { short: "t", value: "DTYPE", help: "such as BF16, F16, F32 or F8_E4M3" },
    keep: { value: "PATTERN", help: "leave these tensors as they are; * is any text; may repeat" },
    saturate: { help: "give a value that is too large the nearest one that fits, instead of failing" },
    dequantize: { help: "multiply quantized weights by their scales, and cast them too" },
    "block-shape": { value: "ROWS,COLUMNS", help: "the block of one scale, where the shapes leave it open" },
    ...OUTPUT_OPTIONS,
  },
  examples: [
    "model.safetensors --dtype BF16 --keep '*norm*' -o half.safetensors",
    "fp8/ --dequantize --dtype BF16 -o bf16/",
  ],
  async run(args, job) {
    const dtype = args.dtype("dtype"), blockShape = args.one("block-shape")?.split(/[,x]/).map(Number);
    if (!dtype) throw new UsageError("Give --dtype.");
    const output = outputOf(args, job);
    using model = await openInput(args.operands[0]);
    const { target, options } = output(model);
    const result = model.select({
      dtype,
      keep: args.has("keep") ? matching(args.all("keep"), model) : undefined,
      saturate: args.has("saturate"),
      dequantize: args.has("dequantize") && { blockShape },
    });
    const changed = [...result.keys()].filter((name) => result.info(name).dtype !== model.info(name).dtype).length;
    const notes = [`Cast ${changed} of ${counted(result.size, "tensor")} to ${dtype}.`],
      quantized = scalesOf(result).size;
    if (quantized > 0 && !args.has("dequantize")) {
      notes.push(`Kept ${counted(quantized, "quantized weight")} and the scales. To cast them too, add --dequantize.`);
    }
    return reportSaved(await save(target, result, options), notes);
  },
};
