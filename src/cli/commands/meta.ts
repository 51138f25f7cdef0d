import { TensorfileError, UsageError } from "../../format/errors.ts";
import type { Metadata } from "../../format/header_scanner.ts";
import { escapeText, quote, quoteSome } from "../../format/text.ts";
import { save } from "../../io/files/save.ts";
import { contentsOf } from "../../model/model_source.ts";
import { neededMetadata } from "../../model/weights/saving.ts";
import { openInput } from "../../ops/input.ts";
import { editMetadata, readMetadata } from "../../ops/metadata.ts";
import type { Command, Report } from "../command.ts";
import { IN_PLACE_OPTION, OUTPUT_OPTIONS, outputOf, reportSaved } from "../output.ts";
import { table } from "../text.ts";

function pairOf(text: string): [string, string] {
  const at = text.indexOf("=");
  if (at < 0) throw new UsageError(`--set needs KEY=VALUE, not ${quote(text)}.`);
  return [text.slice(0, at), text.slice(at + 1)];
}

function print(metadata: Metadata, key: string | undefined): Report {
  if (key === undefined) return { json: metadata, lines: () => table(Object.entries(metadata)) };
  if (!(key in metadata)) {
    throw new TensorfileError("metadata-not-found", `Cannot get ${quote(key)}: there is no such key.`);
  }
  return { json: metadata[key], lines: () => metadata[key].split("\n").map(escapeText) };
}

export const meta: Command = {
  summary: "Print or edit a model's metadata",
  operands: ["INPUT"],
  options: {
    get: { value: "KEY", help: "print one value" },
    set: { value: "KEY=VALUE", help: "add or replace a key; may repeat" },
    delete: { value: "KEY", help: "remove a key; may repeat" },
    "from-json": { value: "FILE", help: "set the keys of a JSON object, such as --json prints" },
    clear: { help: "first remove every key but format" },
    ...OUTPUT_OPTIONS,
    ...IN_PLACE_OPTION,
  },
  examples: [
    "lora.safetensors --json > metadata.json",
    "lora.safetensors --set license=mit --delete ss_tag_frequency --in-place",
  ],
  async run(args, job) {
    const edits = ["set", "delete", "from-json", "clear"].some((name) => args.has(name));
    if (edits ? args.has("get") : args.has("output") || args.has("in-place")) {
      throw new UsageError("Either print (--get, --json), or edit (--set, --delete, --from-json, --clear) and write.");
    }
    using model = await openInput(args.operands[0]);
    if (!edits) return print(model.metadata, args.one("get"));
    const { target, options } = outputOf(args, job)(model);
    const set = new Map([
      ...args.all("from-json").flatMap((path) => Object.entries(readMetadata(path))),
      ...args.all("set").map(pairOf),
    ]);
    const metadata = editMetadata(model.metadata, { clear: args.has("clear"), delete: args.all("delete"), set });
    const added = "format" in metadata && !("format" in model.metadata) && !set.has("format");
    const notes = added ? ["Added format=pt, because loaders refuse metadata without it."] : [];
    const { parts, catalog } = contentsOf(model);
    const kept = Object.keys(neededMetadata(parts, catalog, model.metadata)).filter((key) =>
      key in model.metadata && !(key in metadata)
    );
    if (kept.some((key) => args.all("delete").includes(key))) {
      throw new TensorfileError(
        "scaled-weight",
        `Cannot delete ${quoteSome(kept)}: the quantized weights would be misread without it.`,
      );
    }
    if (kept.length > 0) notes.push(`Kept ${quoteSome(kept)}, which the quantized weights need.`);
    return reportSaved(await save(target, model, { ...options, metadata }), notes);
  },
};
