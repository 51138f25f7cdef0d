import { GGUF_SCHEMES, type GgufScheme } from "../../architectures/gguf/recipes.ts";
import type { JobOptions } from "../../engine/job_options.ts";
import { UsageError } from "../../format/errors.ts";
import { counted } from "../../format/text.ts";
import type { LeftOut } from "../../formats/container.ts";
import { nameUnder } from "../../formats/naming.ts";
import type { ModelSource } from "../../model/model_source.ts";
import { CONVERTING, convertOpened, unwrapped } from "../../ops/convert.ts";
import type { Arguments } from "../arguments.ts";
import type { Command, Report } from "../command.ts";
import { ggufSchemeOf, writeGguf } from "../gguf.ts";
import { INCLUDE_OPTIONS, included, isIncluded } from "../include.ts";
import { INPUT_OPTIONS, notesOf, openOperand } from "../input.ts";
import { MODEL_OUTPUT_OPTIONS, OUTPUT_OPTIONS, outputOf, reportSaved, type SaveDestination } from "../output.ts";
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

async function convertToGguf(
  args: Arguments,
  { scheme, output, job }: { scheme: GgufScheme; output: SaveDestination; job: () => JobOptions },
): Promise<Report> {
  using input = await openOperand(args, { job, dequantize: true, mmap: false });
  const { model, summary } = input.summary.gguf ? { model: input, summary: input.summary } : unwrapped(input);
  return await writeGguf(model, output, { scheme, notes: notesOf({ summary }) });
}

export const convert: Command = {
  summary:
    "Turn a PyTorch, distributed, pickle, NumPy, GGUF or ONNX model into safetensors, or a language model into GGUF",
  operands: ["INPUT"],
  options: {
    dequantize: { help: "decode quantized weights, such as the blocks of GGUF" },
    scheme: { value: "NAME", help: `for OUTPUT.gguf: one of ${Object.keys(GGUF_SCHEMES).join(", ")}` },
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
    "llama/ --scheme Q4_K_M -o llama.gguf",
    "model.onnx --exclude 'onnx::*' -o model.safetensors",
    "last.ckpt --select state_dict --dtype BF16 -o model.safetensors",
  ],
  async run(args, job) {
    const output = outputOf(args, job)();
    const scheme = ggufSchemeOf(args);
    if (scheme) return await convertToGguf(args, { scheme, output, job });
    if (args.has("scheme")) {
      throw new UsageError("--scheme needs an output that ends in .gguf. For safetensors, use quantize.");
    }
    const { target, options } = output;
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
