import { bookkeepingAmong, hasWeightsBesideEma, isEma } from "../../architectures/bookkeeping.ts";
import { type Dtype, FACTS, isWideFloat } from "../../format/dtype.ts";
import { TensorfileError, UsageError } from "../../format/errors.ts";
import { counted, quoteSome } from "../../format/text.ts";
import { originOf } from "../../listing/part.ts";
import { contentsOf, type ModelSource } from "../../model/model_source.ts";
import { contextOf } from "../../model/weights.ts";
import { matching } from "../../ops/patterns.ts";
import { companionsOf } from "../../ops/scales.ts";
import { writeModel } from "../../write/folder/save_model.ts";
import type { Command } from "../command.ts";
import { INPUT_OPTIONS, notesOf, openOperand } from "../input.ts";
import { MODEL_OUTPUT_OPTIONS, outputOf, reportSaved } from "../output.ts";

/** `model` without a trainer's moving average of its weights, and a sentence on that. */
function pruned(model: ModelSource): { chosen: ModelSource; notes: string[] } {
  const chosen = model.select({ names: (name) => !isEma(name) });
  const count = model.size - chosen.size;
  if (count === 0) return { chosen: model, notes: ["It had no EMA to leave out."] };
  if (!hasWeightsBesideEma([...model.keys()])) {
    throw new TensorfileError("unsupported-job", "Cannot prune it: its EMA is the only copy of its weights.");
  }
  return { chosen, notes: [`Left out the EMA: ${counted(count, "tensor")}.`] };
}

/** The tensors that must not be rounded to `dtype`, such as the noise schedule, whose first steps BF16 would make equal. */
function constantsOf(model: ModelSource, dtype: Dtype): Set<string> {
  const names = FACTS[dtype].bits < 32 ? [...model.keys()] : [];
  const kindOf = bookkeepingAmong(names);
  return new Set(names.filter((name) => {
    if (kindOf(name) === undefined || isEma(name)) return false;
    const info = model.info(name);
    return isWideFloat(info.dtype) && info.dtype !== dtype && info.byteLength > 0;
  }));
}

export const cast: Command = {
  summary: "Cast F64, F32, F16 and BF16 tensors to one dtype, leaving quantized weights alone",
  operands: ["INPUT"],
  options: {
    dtype: {
      short: "t",
      value: "DTYPE",
      help: "such as BF16, F16, F32 or F8_E4M3; fp16 and bfloat16 are understood too",
    },
    keep: { value: "PATTERN", help: "leave these tensors as they are; * is any text; may repeat" },
    prune: { help: "leave out the EMA of the weights (model_ema.*), if there is one" },
    saturate: { help: "give a value that is too large the nearest one that fits, instead of failing" },
    dequantize: { help: "decode every quantized weight and cast it too, or fail" },
    "block-shape": { value: "ROWS,COLUMNS", help: "the block of one scale, where the shapes leave it open" },
    ...INPUT_OPTIONS,
    ...MODEL_OUTPUT_OPTIONS,
  },
  details: ["A checkpoint's noise schedule and position_ids are not rounded to fewer than 32 bits."],
  examples: [
    "model.safetensors --dtype BF16 --keep '*norm*' -o half.safetensors",
    "fp8/ --dequantize --dtype BF16 -o bf16/",
    "full.ckpt --prune --dtype F16 -o pruned.safetensors",
  ],
  async run(args, job) {
    const dtype = args.dtype("dtype");
    const blockShape = args.one("block-shape")?.split(/[,x]/).map(Number);
    if (!dtype) throw new UsageError("Give --dtype.");
    const output = outputOf(args, job);
    using model = await openOperand(args, { job });
    const { target, options } = output(model);
    const { chosen, notes: pruneNotes } = args.has("prune") ? pruned(model) : { chosen: model, notes: [] };
    const constants = constantsOf(chosen, dtype);
    const isKept = matching(args.all("keep"), chosen);
    const result = chosen.select({
      dtype,
      keep: args.has("keep") || constants.size > 0 ? (name) => isKept(name) || constants.has(name) : undefined,
      saturate: args.has("saturate"),
      dequantize: args.has("dequantize") && { blockShape },
    });
    const changed = contentsOf(result).parts.values().reduce(
      (sum, part) => sum + Number(part.dtype !== originOf(part).dtype),
      0,
    );
    const saved = await writeModel(target, result, { ...options, isCast: true });
    const count = changed - saved.keptInF32.length;
    const notes = [...notesOf(model), ...pruneNotes, `Cast ${count} of ${counted(result.size, "tensor")} to ${dtype}.`];
    if (constants.size > 0) notes.push(`Did not round ${quoteSome([...constants], 3)}: those are no weights.`);
    const { size: kept } = companionsOf(result);
    const dropped = chosen.size - result.size;
    if (dropped > 0) notes.push(`Left out ${counted(dropped, "tensor")} that only the quantization needed.`);
    if (args.has("dequantize") && companionsOf(model).size === 0 && model.summary.format !== "gguf") {
      notes.push("It had no quantized weight.");
    }
    if (kept > 0) {
      const advice = args.has("dequantize") ? "" : " To cast those too, add --dequantize.";
      notes.push(`Kept ${counted(kept, "quantized weight")} as stored, with any companions.${advice}`);
    }
    if (FACTS[dtype].minifloat) {
      notes.push(
        `${dtype} has no scales here, so small weights lose most of their precision. For scaled FP8, use quantize.`,
      );
    }
    if (dropped > 0 && kept === 0 && saved.edited.length === 0 && contextOf(contentsOf(model).catalog).settings) {
      notes.push("Remove quantization_config from the config.json that you use with it.");
    }
    return reportSaved(saved, notes);
  },
};
