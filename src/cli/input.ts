// What the commands that read a model have in common.

import { wrappersOf } from "../architectures/wrappers.ts";
import type { JobOptions } from "../engine/job_options.ts";
import { quote, quoteSome } from "../format/text.ts";
import { adviceOf, NOT_SELECTED } from "../formats/advice.ts";
import { isUrl, openInput } from "../open/input.ts";
import type { InputRequest } from "../open/open_model.ts";
import { AnyModel, checkSelectApplies } from "../open/summary.ts";
import type { Arguments, CommandUsage } from "./arguments.ts";

const SAMPLED_NAMES = 1000;

/** The option that chooses among the models of a folder. */
export const VARIANT_OPTION: CommandUsage["options"] = {
  variant: { value: "NAME", help: "in a folder, take the weights of this variant, such as fp16" },
};

/** The options of a command that reads every format. */
export const INPUT_OPTIONS: CommandUsage["options"] = {
  select: {
    value: "PATH",
    help: "of a checkpoint, take only what lies under this dotted path, and cut it off the names",
  },
  "skip-unsupported": { help: "leave out tensors that safetensors cannot represent, instead of failing" },
  ranks: { value: "N", help: "how many ranks wrote a DCP checkpoint in safetensors, if nothing in it shows that" },
  ...VARIANT_OPTION,
};

/** Open models, which disposing of the list closes. */
export type Models = readonly AnyModel[] & Disposable;

/** Opens `inputs` as the options say. `job` follows a download. */
export async function openInputs(
  args: Arguments,
  inputs: readonly string[],
  { job, ...more }: InputRequest & { job?: () => JobOptions } = {},
): Promise<Models> {
  using stack = new DisposableStack();
  const options = {
    select: args.one("select"),
    skipUnsupported: args.has("skip-unsupported"),
    variant: args.one("variant"),
    ranks: args.number("ranks"),
    dequantize: args.has("dequantize"),
    ...more,
  };
  const models: AnyModel[] = [];
  for (const input of inputs) {
    models.push(stack.use(await openInput(input, { ...options, ...isUrl(input) && job?.() })));
  }
  checkSelectApplies(options.select, models);
  const kept = stack.move();
  return Object.assign(models, { [Symbol.dispose]: () => kept.dispose() });
}

/** Opens the first operand. */
export async function openOperand(args: Arguments, options?: Parameters<typeof openInputs>[2]): Promise<AnyModel> {
  return (await openInputs(args, args.operands.slice(0, 1), options))[0];
}

/** Sentences on how the names came about, and on what the model lacks of its input. */
export function notesOf(model: Pick<AnyModel, "summary">): string[] {
  const { prefix, wrapperPrefix, wrapperSteps, trainingState, choices, suggestions, skipped } = model.summary;
  const unread = skipped.filter(({ what }) => what !== NOT_SELECTED).map(({ path }) => path);
  const notes = [...model.summary.notes];
  if (prefix !== undefined) notes.push(`Cut ${quote(`${prefix}.`)} off the names.`);
  if (wrapperPrefix) notes.push(`Dropped ${quote(wrapperPrefix)}, which a training wrapper had put before every name.`);
  if (wrapperSteps) notes.push(`Dropped ${quoteSome(wrapperSteps)}, which training wrappers had put inside the names.`);
  if (model instanceof AnyModel) notes.push(...keptWrapperNotesOf(model));
  if (trainingState) {
    notes.push(
      `Took the weights, and left the state of the training run: ${quoteSome(trainingState)}. ` +
        'For the optimizer, use { select: "optimizer" }.',
    );
  }
  if (unread.length > 0) notes.push(`Did not read ${quoteSome(unread, 3)}.`);
  if (choices.length > 0) {
    notes.push(`Kept every part. To take one, use --select with one of ${quoteSome(choices, 20)}.`);
  }
  if (suggestions.length > 0) notes.push(adviceOf(suggestions).trim());
  return notes;
}

/** Opening drops what training wrappers have added to a checkpoint's names, but never renames those of safetensors. */
function keptWrapperNotesOf(model: AnyModel): string[] {
  if (model.summary.format !== "safetensors") return [];
  // A wrapper shows in the first names, and looking through all of a large model's would take a tenth of the job.
  const sample = wrappersOf([...model.keys().take(SAMPLED_NAMES)]);
  if (!sample.prefix && sample.steps.length === 0) return [];
  const { prefix, steps } = wrappersOf([...model.keys()]);
  const added = prefix ? [prefix, ...steps] : steps;
  if (added.length === 0) return [];
  return [
    `The names have ${quoteSome(added)}, as from a training wrapper, which no loader expects. convert drops that.`,
  ];
}
