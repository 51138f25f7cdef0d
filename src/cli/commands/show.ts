import { escapeText, formatShape } from "../../format/text.ts";
import { tensorsOf } from "../../model/model_source.ts";
import { openInput } from "../../ops/input.ts";
import { formatValues } from "../../ops/numpy_text.ts";
import { preview } from "../../ops/preview.ts";
import { parseSlice } from "../arguments.ts";
import type { Command } from "../command.ts";

export const show: Command = {
  summary: "Print a tensor, or a slice of it, as NumPy would",
  operands: ["INPUT", "NAME"],
  options: {
    slice: { short: "s", value: "SLICE", help: "as in NumPy, such as 0,:4; NAME[0,:4] does the same" },
    all: { short: "a", help: "print every value of a large tensor, not just the ends" },
    dequantize: { help: "apply the scale of a quantized weight" },
  },
  examples: ["gpt2 wte.weight", "gpt2 'wte.weight[-1,:8]'"],
  async run(args) {
    const [path, given] = args.operands;
    using model = await openInput(path);
    const [, name = given, slice = args.one("slice")] = model.has(given) ? [] : /^(.*)\[([^[]*)\]$/s.exec(given) ?? [];
    const slices = slice === undefined ? undefined : new Map([[name, parseSlice(slice)]]);
    const chosen = tensorsOf(model.select({ names: [name], dequantize: args.has("dequantize") }), { slices });
    const shown = await preview(chosen, name, { all: args.has("all") });
    return {
      json: { name, ...shown },
      lines: () => [`${escapeText(name)}  ${shown.dtype} ${formatShape(shown.shape)}`, formatValues(shown)],
    };
  },
};
