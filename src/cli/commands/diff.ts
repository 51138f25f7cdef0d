import type { Description } from "../../format/shape.ts";
import { formatShape, quote } from "../../format/text.ts";
import { diff as diffModels, type TensorDifference } from "../../ops/diff.ts";
import { openInput } from "../../ops/input.ts";
import type { Command } from "../command.ts";
import { counted, figure, grouped, shortened, tableOf } from "../text.ts";

function describe({ dtype, shape }: Description): string {
  return `${dtype} ${formatShape(shape)}`;
}

function rowOf({ name, left, right, values, tolerated }: TensorDifference): string[] {
  if (!left || !right) return [left ? "-" : "+", name, describe((left ?? right)!)];
  const kinds = [...new Set([describe(left), describe(right)])].join(" -> ");
  if (!values) return [tolerated ? "=" : "~", name, kinds];
  const { count, differing, max, mean, notFinite } = values;
  const detail = differing === 0
    ? "equal values, other bits"
    : `${grouped(differing)} of ${grouped(count)} differ, largest ${figure(max)}, mean ${figure(mean)}`;
  return [
    tolerated ? "=" : "~",
    name,
    kinds,
    detail + (notFinite > 0 ? `, and ${grouped(notFinite)} by NaN or infinity` : ""),
  ];
}

export const diff: Command = {
  summary: "Compare two models: exit 0 if they are equal, 1 if they differ, 2 on trouble",
  operands: ["LEFT", "RIGHT"],
  options: {
    atol: { value: "NUMBER", help: "tolerate differences up to atol + rtol * |right|" },
    rtol: { value: "NUMBER", help: "see --atol" },
    headers: { help: "compare names, dtypes, shapes and metadata, and read no data" },
    "ignore-dtype": { help: "let tensors of different dtypes be equal" },
    "ignore-metadata": { help: "leave the metadata out" },
  },
  examples: ["before.safetensors after.safetensors", "full/ half/ --ignore-dtype --rtol 0.004"],
  troubleStatus: 2,
  async run(args, job) {
    using left = await openInput(args.operands[0]), right = await openInput(args.operands[1]);
    const result = await diffModels(left, right, {
      atol: args.number("atol"),
      rtol: args.number("rtol"),
      headersOnly: args.has("headers"),
      ignoreDtype: args.has("ignore-dtype"),
      ignoreMetadata: args.has("ignore-metadata"),
      ...job(),
    });
    const { equal, tensors, metadata } = result, tolerated = tensors.filter((row) => row.tolerated).length;
    const text = (value: string | undefined): string => value === undefined ? "absent" : quote(shortened(value));
    const verdict = equal
      ? `The ${args.has("headers") ? "headers" : "models"} are equal`
      : `The models differ in ${counted(tensors.length - tolerated, "tensor")} and ${
        counted(metadata.length, "metadata key")
      }`;
    return {
      json: result,
      failed: !equal,
      *lines() {
        for (const row of metadata) yield `metadata ${quote(row.key)}: ${text(row.left)} -> ${text(row.right)}`;
        yield* tableOf(tensors, rowOf);
        yield `${verdict}${tolerated > 0 ? `, with ${counted(tolerated, "tensor")} within tolerance` : ""}.`;
      },
    };
  },
};
