import { escapeText, formatShape } from "../../format/text.ts";
import { tensorsOf } from "../../model/model_source.ts";
import { describeMetadata } from "../../ops/describe.ts";
import { labelOf, openInput } from "../../ops/input.ts";
import { foldLayers, summarize, type Totals } from "../../ops/summary.ts";
import type { Command } from "../command.ts";
import { FILTER_OPTION, filterOf } from "../filter.ts";
import { counted, shortened, size, table } from "../text.ts";

function amounts({ tensors, parameters, byteLength }: Totals): string[] {
  return [counted(tensors, "tensor"), counted(parameters, "parameter"), size(byteLength)];
}

export const inspect: Command = {
  summary: "List a model's metadata and tensors, from its headers alone",
  operands: ["INPUT"],
  options: {
    all: { short: "a", help: "list every tensor and all of the metadata, with nothing folded" },
    ...FILTER_OPTION,
  },
  examples: ["model.safetensors", "gpt2 --filter attn --all"],
  async run(args) {
    const [input] = args.operands, path = labelOf(input), all = args.has("all");
    using model = await openInput(input);
    const { metadata } = model;
    const { totals, dtypes, tensors } = summarize(tensorsOf(model, { names: filterOf(args, model) }));
    const described = describeMetadata(model), explained = new Set(all ? [] : described.flatMap(({ keys }) => keys));
    const pairs = Object.entries(metadata).filter(([key]) => !explained.has(key))
      .map(([key, value]) => [`  ${key}`, all ? value : shortened(value)]);
    const section = (title: string, lines: string[]): string[] => lines.length > 0 ? ["", title, ...lines] : [];
    return {
      json: { path, metadata, described, totals, dtypes: Object.fromEntries(dtypes), tensors },
      lines: () => [
        `${escapeText(path)}: ${amounts(totals).join(", ")}`,
        ...section("Metadata", table(pairs)),
        ...described.flatMap(({ title, rows }) =>
          section(title, table(rows.map(([label, value]) => [`  ${shortened(label)}`, shortened(value, 400)])))
        ),
        ...section("Dtypes", table(Array.from(dtypes, ([dtype, some]) => [`  ${dtype}`, ...amounts(some)]), 1)),
        ...section(
          "Tensors",
          table(
            (all ? tensors : foldLayers(tensors)).map((row) => [
              `  ${all ? row.name : shortened(row.name, 400)}`,
              row.dtype,
              formatShape(row.shape) + ("count" in row && row.count > 1 ? ` x ${row.count}` : ""),
              size(row.byteLength),
            ]),
            3,
          ),
        ),
      ],
    };
  },
};
