import { convert as convertCheckpoint, type Converted, type LeftOut } from "../../convert/mod.ts";
import { escapeText, quote } from "../../format/text.ts";
import type { Command, Report } from "../command.ts";
import { withLocalCopy } from "../local_copy.ts";
import { OUTPUT_OPTIONS, outputOf, reportSaved } from "../output.ts";
import { counted, table } from "../text.ts";

const MOST_LISTED = 20;

function listed(title: string, rows: readonly LeftOut[]): string[] {
  if (rows.length === 0) return [];
  return [
    title,
    ...table(rows.slice(0, MOST_LISTED).map(({ path, what }) => [`  ${path || "(the top)"}`, what])),
    ...rows.length > MOST_LISTED ? [`  and ${rows.length - MOST_LISTED} more, which --json lists`] : [],
  ];
}

function reportOf(result: Converted): Report {
  const { prefix, wrapperPrefix, choices, others, skipped } = result;
  return reportSaved(result, [
    ...prefix === undefined ? [] : [`Cut ${quote(`${prefix}.`)} off the names.`],
    ...wrapperPrefix === undefined
      ? []
      : [`Dropped ${quote(wrapperPrefix)}, which a training wrapper had put before every name.`],
    ...listed(`Left out ${counted(others.length, "value")} with no tensor:`, others),
    ...listed(`Left out ${counted(skipped.length, "tensor")}:`, skipped),
    ...choices.length > 0
      ? [`Kept every part. To take one, use --select with: ${escapeText(choices.slice(0, MOST_LISTED).join(", "))}`]
      : [],
  ]);
}

export const convert: Command = {
  summary: "Turn a PyTorch, pickle or NumPy checkpoint into safetensors, without running it",
  operands: ["INPUT"],
  options: {
    select: { value: "PATH", help: "take only what lies under this dotted path, and cut it off the names" },
    "skip-unsupported": { help: "leave out tensors that safetensors cannot represent, instead of failing" },
    dtype: { short: "t", value: "DTYPE", help: "cast F64, F32, F16 and BF16 tensors to this" },
    saturate: { help: "give a value that is too large the nearest one that fits, instead of failing" },
    ...OUTPUT_OPTIONS,
    output: { ...OUTPUT_OPTIONS.output, help: "a file, or a folder" },
  },
  examples: [
    "pytorch_model.bin -o model.safetensors",
    "last.ckpt --select state_dict --dtype BF16 -o model.safetensors",
  ],
  run(args, job) {
    const { target, options } = outputOf(args, job)();
    const choices = {
      select: args.one("select"),
      skipUnsupported: args.has("skip-unsupported"),
      dtype: args.dtype("dtype"),
      saturate: args.has("saturate"),
    };
    return withLocalCopy(
      { input: args.operands[0], wanted: /^[^/]*\.(bin|pt|pth|ckpt|pkl|npy|npz)(\.index\.json)?$/, job },
      async (input) => reportOf(await convertCheckpoint(input, target, { ...choices, ...options })),
    );
  },
};
