import { explain, UsageError } from "../../format/errors.ts";
import { compareUtf8, counted, quote, quoteSome } from "../../format/text.ts";
import { checkCrcs } from "../../model/checks.ts";
import type { ModelSource } from "../../model/model_source.ts";
import { labelOf } from "../../open/input.ts";
import { checkNoAdapterAndBase, merge as mergeModels, type Merged } from "../../ops/merge.ts";
import { compareNames } from "../../ops/name_order.ts";
import { checkNoPipeline } from "../../ops/vae_swap.ts";
import { writeModel } from "../../write/folder/save_model.ts";
import type { Command } from "../command.ts";
import { RESULT_DTYPE_OPTION, SCHEME_OPTIONS } from "../computed.ts";
import { INPUT_OPTIONS, notesOf, openInputs } from "../input.ts";
import { mergeLoras } from "../merge_lora.ts";
import { MODEL_OUTPUT_OPTIONS, OUTPUT_OPTIONS, outputOf, reportSaved } from "../output.ts";
import { axisRuleOf, SPLIT_OPTIONS } from "../split.ts";

/** A shell lists `rank10` before `rank2`, and ranks in that order would be joined into a wrong model. */
function checkRankOrder(inputs: readonly string[]): void {
  const isSorted = (compare: (a: string, b: string) => number): boolean =>
    inputs.every((input, i) => i === 0 || compare(inputs[i - 1], input) < 0);
  if (isSorted(compareUtf8) && !isSorted(compareNames)) {
    throw new UsageError("The inputs are in the order of the alphabet, and not of their numbers. List them by rank.");
  }
  const ranks = inputs.map((input) => Number(/rank[-_]?(\d+)\D*$/i.exec(input)?.[1]));
  const gap = ranks.findIndex((rank, i) => rank > ranks[i - 1] + 1 && !ranks.includes(rank - 1));
  if (gap > 0) throw new UsageError(`The inputs lack rank ${ranks[gap] - 1}, before ${quote(labelOf(inputs[gap]))}.`);
}

/** The library checks for an adapter too, but its advice names a function. */
function checkJoinable(models: readonly ModelSource[]): void {
  try {
    checkNoPipeline(models);
    checkNoAdapterAndBase(models, "Give it with --lora.");
  } catch (error) {
    throw explain("merge the models", error);
  }
}

export const merge: Command = {
  summary: "Merge LoRA adapters into a model, or join shards, ranks or several models into one",
  operands: ["INPUT..."],
  options: {
    lora: { value: "ADAPTER", help: "apply this adapter of PEFT, mlx-lm, kohya, diffusers or LyCORIS; may repeat" },
    strength: { value: "[COMPONENT=]NUMBER", help: "how much of the adapter before it to apply (1); may repeat" },
    "skip-unmatched": { help: "leave out the tensors of an adapter that have no place in the base" },
    ...RESULT_DTYPE_OPTION,
    ...SCHEME_OPTIONS,
    axis: {
      ...SPLIT_OPTIONS.axis,
      help: "the inputs are ranks, in order: join along this axis, as extract has cut them; may repeat",
    },
    replace: { help: "let a later input replace the tensors of the same names" },
    ...INPUT_OPTIONS,
    ...MODEL_OUTPUT_OPTIONS,
    output: { ...OUTPUT_OPTIONS.output, help: "a file, or a folder" },
  },
  details: [
    "The components of an image model are diffusion_model (or unet, or transformer), text_encoder,",
    "text_encoder_2 and text_encoder_3, as a diffusers pipeline numbers them. text_encoders is all three.",
    "What an adapter has for a component that the base lacks is left out.",
    "",
    "A name that two inputs have is an error, unless --axis or --replace says what to do. With either, the",
    "other files of the first input's folder go along, unless a replacement has another shape.",
    "",
    "With --axis, a tensor that has no axis must be equal in all ranks. Quantized weights with scales are",
    "refused, and so is an order such as a shell's rank1 rank10 rank2.",
    "",
    "With --replace, an input that replaces nothing is an error. A quantized weight is replaced with all its",
    "companions or not at all. A VAE, under its native names or diffusers', replaces that of the first input.",
  ],
  examples: [
    "llama/ --lora adapter/ --strength 0.8 -o merged/",
    "sdxl.safetensors --lora style.safetensors --strength 0.8 --strength text_encoders=0.5 -o styled.safetensors",
    "sharded/ -o model.safetensors",
    "rank0.safetensors rank1.safetensors --axis '*c_proj.weight=0' --axis '*.c_*=-1' -o whole.safetensors",
    "base/ new_head.safetensors --replace -o tuned/",
    "checkpoint.safetensors vae.safetensors --replace -o baked.safetensors",
  ],
  async run(args, job) {
    if (args.has("lora")) return await mergeLoras(args, job);
    const idle = ["strength", "skip-unmatched", "dtype", ...Object.keys(SCHEME_OPTIONS)].find((name) => args.has(name));
    if (idle) throw new UsageError(`--${idle} needs --lora. For a model alone, use cast or quantize.`);
    const output = outputOf(args, job);
    const replace = args.has("replace");
    if (args.has("axis")) checkRankOrder(args.operands);
    using models = await openInputs(args, args.operands, { job });
    const [first, ...rest] = models;
    const { target, options } = output(first);
    const notes = models.flatMap(notesOf);
    if (rest.length === 0) {
      return reportSaved(await writeModel(target, first, { ...options, keepShards: false }), notes);
    }
    checkJoinable(models);
    const axis = args.has("axis") ? axisRuleOf(args, first) : undefined;
    const keepsShapes = (model: ModelSource): boolean =>
      model.keys().every((name) =>
        !first.has(name) || String(first.info(name).shape) === String(model.info(name).shape)
      );
    // Only then is the result the model that the first input's configuration describes.
    const isSameModel = axis !== undefined || (replace && rest.every(keepsShapes));
    if (replace && !isSameModel) {
      notes.push("Some tensors now have other shapes, which an old configuration does not describe.");
    }
    for (const model of rest) await checkCrcs(model, options.signal);
    let merged: Merged | undefined;
    const saved = await writeModel(target, first, {
      ...options,
      keepShards: false,
      keepsTensors: true,
      onlyWeights: options.onlyWeights || !isSameModel,
      async write(to, _, options) {
        merged = await mergeModels(to, models, { ...options, replace, axis });
        return merged;
      },
    });
    const { replaced, conflictingKeys } = merged!;
    const added = replace ? merged!.added : [];
    return reportSaved(saved, [
      ...notes,
      ...merged!.notes,
      ...replaced.length > 0 ? [`Replaced ${counted(replaced.length, "tensor")}: ${quoteSome(replaced, 3)}.`] : [],
      ...added.length > 0 ? [`Added ${quoteSome(added, 3)}, which the first input lacks.`] : [],
      ...conflictingKeys.map((key) => `The inputs disagree on the metadata ${quote(key)}: kept the first value.`),
    ]);
  },
};
