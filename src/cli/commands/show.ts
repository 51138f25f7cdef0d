import { TensorfileError } from "../../format/errors.ts";
import { escapeText, formatShape, quote } from "../../format/text.ts";
import { NOT_SELECTED } from "../../formats/advice.ts";
import { checkCrcs } from "../../model/checks.ts";
import { tensorsOf } from "../../model/model_source.ts";
import { formatValues } from "../../ops/numpy_text.ts";
import { preview } from "../../ops/preview.ts";
import { codesNotes } from "../codes_note.ts";
import type { Command } from "../command.ts";
import { INPUT_OPTIONS, openOperand, VARIANT_OPTION } from "../input.ts";
import { parseSlice } from "../slice.ts";

export const show: Command = {
  summary: "Print a tensor, or a slice of it, as NumPy would",
  operands: ["INPUT", "NAME"],
  options: {
    slice: { short: "s", value: "SLICE", help: "as in NumPy, such as 0,:4; NAME[0,:4] does the same" },
    all: { short: "a", help: "print every value of a large tensor, not just the ends" },
    dequantize: { help: "give the values of a quantized weight" },
    select: INPUT_OPTIONS.select,
    ranks: INPUT_OPTIONS.ranks,
    ...VARIANT_OPTION,
  },
  examples: ["gpt2 wte.weight", "gpt2 'wte.weight[-1,:8]'"],
  async run(args, job) {
    const [, given] = args.operands;
    using model = await openOperand(args, { job, skipUnsupported: true });
    const [, name = given, slice = args.one("slice")] = model.has(given) ? [] : /^(.*)\[([^[]*)\]$/s.exec(given) ?? [];
    const unread = model.summary.skipped.find(({ path, what }) =>
      what !== NOT_SELECTED && !model.has(name) && `.${path}`.endsWith(`.${name}`)
    );
    if (unread) {
      const advice = unread.what.includes("dequantizing") ? " For its values, add --dequantize." : "";
      const message = `Cannot show ${quote(name)}: it is ${unread.what}.${advice}`;
      throw new TensorfileError("unsupported-dtype", message, { tensor: name });
    }
    const slices = slice === undefined ? undefined : new Map([[name, parseSlice(slice)]]);
    const chosen = tensorsOf(model.select({ names: [name], dequantize: args.has("dequantize") }), { slices });
    await checkCrcs(chosen);
    const shown = await preview(chosen, name, { all: args.has("all") });
    return {
      json: { name, ...shown },
      notes: [...model.summary.notes, ...codesNotes(tensorsOf(chosen, { names: [name] }))],
      lines: () => [`${escapeText(name)}  ${shown.dtype} ${formatShape(shown.shape)}`, formatValues(shown)],
    };
  },
};
