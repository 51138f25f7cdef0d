import { counted } from "../../format/text.ts";
import type { LeftOut } from "../../formats/container.ts";
import { nameUnder } from "../../formats/naming.ts";
import type { ModelSource } from "../../model/model_source.ts";
import { CONVERTING, convertOpened } from "../../ops/convert.ts";
import type { Command } from "../command.ts";
import { INCLUDE_OPTIONS, included, isIncluded } from "../include.ts";
import { INPUT_OPTIONS, notesOf, openOperand } from "../input.ts";
import { MODEL_OUTPUT_OPTIONS, OUTPUT_OPTIONS, outputOf, reportSaved } from "../output.ts";
import { table } from "../text.ts";

const MOST_LISTED = 20;

function listed(title: string, rows: readonly LeftOut[]): string[] {
  if (rows.length === 0) return [];
  return [
    title,
    ...table(rows.slice(0, MOST_LISTED).map(({ path, what }) => [`  ${path || "(the top)"}`, what])),
    ...rows.length > MOST_LISTED ? [`  and ${rows.length - MOST_LISTED} more, which --json lists`] : [],
  ];
}

export const convert: Command = {
  summary: "Turn a PyTorch, distributed, pickle, NumPy, GGUF or ONNX model into safetensors, without running it",
  operands: ["INPUT"],
  options: {
    dequantize: { help: "decode quantized weights, such as the blocks of GGUF" },
    ...INPUT_OPTIONS,
    ...INCLUDE_OPTIONS,
    dtype: { short: "t", value: "DTYPE", help: "cast F64, F32, F16 and BF16 tensors to this" },
    saturate: { help: "give a value that is too large the nearest one that fits, instead of failing" },
    ...MODEL_OUTPUT_OPTIONS,
    output: { ...OUTPUT_OPTIONS.output, help: "a file, or a folder" },
  },
  examples: [
    "pytorch_model.bin -o model.safetensors",
    "checkpoint-500/ -o model/",
    "model.onnx --exclude 'onnx::*' -o model.safetensors",
    "last.ckpt --select state_dict --dtype BF16 -o model.safetensors",
  ],
  async run(args, job) {
    const { target, options } = outputOf(args, job)();
    const dtype = args.dtype("dtype");
    using model = await openOperand(args, {
      ...CONVERTING,
      job,
      isWanted: (name) => isIncluded(args, name),
      keepsTrainingState: args.has("include"),
    });
    const { others, skipped, prefix } = model.summary;
    const notes: string[] = [];
    const choose = (whole: ModelSource): ModelSource => {
      const taken = included(args, whole, skipped.map(({ path }) => nameUnder(prefix, path) ?? path));
      notes.push(...taken.notes);
      return taken.chosen;
    };
    const converted = await convertOpened(model, target, {
      choose,
      dtype,
      dequantize: args.has("dequantize"),
      saturate: args.has("saturate"),
      ...options,
    });
    return reportSaved(converted, [
      ...listed(`Left out ${counted(others.length, "value")} with no tensor:`, others),
      ...listed(`Left out ${counted(skipped.length, "tensor")}:`, skipped),
      ...notesOf({ summary: { ...converted, skipped: [], notes: model.summary.notes } }),
      ...notes,
    ]);
  },
};
