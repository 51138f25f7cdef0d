import { counted, escapeText, formatShape, grouped, size } from "../../format/text.ts";
import { NOT_SELECTED } from "../../formats/advice.ts";
import type { GgufValue } from "../../formats/gguf/values.ts";
import { labelOf } from "../../open/input.ts";
import type { AnyModel } from "../../open/summary.ts";
import { foldLayers } from "../../ops/inspect/fold.ts";
import { inspectModel } from "../../ops/inspect/inspect.ts";
import type { Totals } from "../../ops/inspect/summary.ts";
import type { Arguments } from "../arguments.ts";
import type { Command } from "../command.ts";
import { FILTER_OPTION, filterOf } from "../filter.ts";
import { INPUT_OPTIONS, notesOf, openOperand, VARIANT_OPTION } from "../input.ts";
import { toJson } from "../json.ts";
import { shortened, table } from "../text.ts";

function amounts({ tensors, parameters, isLowerBound, byteLength }: Totals): string[] {
  const count = counted(parameters, "parameter");
  return [counted(tensors, "tensor"), isLowerBound ? `at least ${count}` : count, size(byteLength)];
}

/** A value of GGUF's metadata. A list is cut short unless `all` is set, since a vocabulary has 100,000 items. */
function ggufText({ type, value }: GgufValue, all: boolean): string {
  if (type === "f32" && typeof value === "number") return String(Number(value.toPrecision(7)));
  if (!Array.isArray(value)) return all ? String(value) : shortened(String(value));
  return all || value.length <= 8
    ? toJson(value)
    : `${shortened(toJson(value.slice(0, 4)))} and ${grouped(value.length - 4)} more`;
}

/** What `--filter` selects. It may also match tensors that the model lists but cannot read. */
function namesOf(args: Arguments, model: AnyModel): ((name: string) => boolean) | undefined {
  const unread = model.summary.skipped.filter(({ what }) => what !== NOT_SELECTED).map(({ path }) => path);
  return filterOf(args, { keys: () => [...model.keys(), ...unread] });
}

export const inspect: Command = {
  summary: "List a model's metadata and tensors, from its headers alone",
  operands: ["INPUT"],
  options: {
    all: { short: "a", help: "list every tensor and all of the metadata, with nothing folded" },
    ...FILTER_OPTION,
    select: INPUT_OPTIONS.select,
    ranks: INPUT_OPTIONS.ranks,
    ...VARIANT_OPTION,
  },
  examples: ["model.safetensors", "gpt2 --filter attn --all"],
  async run(args) {
    const [input] = args.operands;
    const path = labelOf(input);
    const all = args.has("all");
    using model = await openOperand(args, { isListingOnly: true, skipUnsupported: true });
    const { metadata, summary } = model;
    const { format, gguf } = summary;
    const { totals, dtypes, tensors, described, unread } = inspectModel(model, { names: namesOf(args, model) });
    const explained = new Set(all ? [] : described.flatMap(({ keys }) => keys));
    const pairs = gguf
      ? Object.entries(gguf).map(([key, value]) => [`  ${key}`, value.type, ggufText(value, all)])
      : Object.entries(metadata).filter(([key]) => !explained.has(key)).map((
        [key, value],
      ) => [`  ${key}`, all ? value : shortened(value)]);
    const section = (title: string, lines: string[]): string[] => lines.length > 0 ? ["", title, ...lines] : [];
    return {
      json: {
        path,
        format,
        metadata,
        gguf,
        described,
        totals,
        dtypes: Object.fromEntries(dtypes),
        tensors,
        unread,
      },
      notes: notesOf({ summary: { ...summary, skipped: [] } }),
      lines: () => [
        `${escapeText(path)}: ${amounts(totals).join(", ")}${format === "safetensors" ? "" : ` (${format})`}`,
        ...section("Metadata", table(pairs)),
        ...described.flatMap(({ title, rows }) =>
          section(title, table(rows.map(([label, value]) => [`  ${shortened(label)}`, shortened(value, 400)])))
        ),
        ...section("Dtypes", table(Array.from(dtypes, ([dtype, some]) => [`  ${dtype}`, ...amounts(some)]), 1)),
        ...section(
          "Tensors",
          table(
            (all ? tensors.map((tensor) => ({ ...tensor, count: 1 })) : foldLayers(tensors)).map((row) => [
              `  ${all ? row.name : shortened(row.name, 400)}`,
              row.dtype,
              formatShape(row.shape) + (row.count > 1 ? ` x ${row.count}` : ""),
              size(row.byteLength),
            ]),
            3,
          ),
        ),
        ...section(
          "Tensors that cannot be read",
          table(unread.map(({ path, what }) => [`  ${shortened(path, 400)}`, what])),
        ),
      ],
    };
  },
};
