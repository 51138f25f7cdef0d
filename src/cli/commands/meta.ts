import { TensorfileError, UsageError } from "../../format/errors.ts";
import type { Metadata } from "../../format/header_scanner.ts";
import { escapeText, quote, quoteSome } from "../../format/text.ts";
import { SAFETENSORS_FORMATS } from "../../formats/safetensors/format.ts";
import { contentsOf } from "../../model/model_source.ts";
import { componentsOf } from "../../model/pipeline.ts";
import { neededMetadata } from "../../model/saved_weights.ts";
import { editMetadata, keysMatching, readMetadata } from "../../ops/metadata.ts";
import { writeModel, type WriteModelOptions } from "../../write/folder/save_model.ts";
import { save } from "../../write/save.ts";
import type { Command, Report } from "../command.ts";
import { notesOf, openOperand, VARIANT_OPTION } from "../input.ts";
import { IN_PLACE_OPTION, MODEL_OUTPUT_OPTIONS, outputOf, reportSaved } from "../output.ts";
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
    delete: { value: "PATTERN", help: "remove these keys; * is any text; may repeat" },
    "from-json": { value: "FILE", help: "set the keys of a JSON object, such as --json prints" },
    clear: { help: "first remove every key but format" },
    ...VARIANT_OPTION,
    ...MODEL_OUTPUT_OPTIONS,
    ...IN_PLACE_OPTION,
  },
  details: [
    "--delete spares the key format, and a file's first key brings format=pt with it, because loaders refuse",
    "metadata without that. --json prints what --from-json reads. A JSON file must be UTF-8, with or without a",
    "byte-order mark.",
  ],
  examples: [
    "lora.safetensors --json > metadata.json",
    "lora.safetensors --set license=mit --delete 'ss_*' --in-place",
  ],
  async run(args, job) {
    const edits = ["set", "delete", "from-json", "clear"].some((name) => args.has(name));
    if (edits ? args.has("get") : args.has("output") || args.has("in-place")) {
      throw new UsageError("Either print (--get, --json), or edit (--set, --delete, --from-json, --clear) and write.");
    }
    using model = await openOperand(args, { formats: SAFETENSORS_FORMATS });
    if (!edits) return print(model.metadata, args.one("get"));
    const { target, options } = outputOf(args, job)(model);
    const set = new Map([
      ...args.all("from-json").flatMap((path) => Object.entries(readMetadata(path))),
      ...args.all("set").map(pairOf),
    ]);
    const keys = [...componentsOf(model).values()].flatMap(({ metadata }) => Object.keys(metadata));
    const notes: string[] = [];
    const edit = { clear: args.has("clear"), delete: keysMatching(args.all("delete"), keys), set };
    const write: WriteModelOptions["write"] = (to, component, options) => {
      const metadata = editMetadata(component.metadata, edit);
      const { parts, catalog } = contentsOf(component);
      if ("format" in metadata && !("format" in component.metadata) && !set.has("format")) {
        notes.push("Added format=pt, because loaders refuse metadata without it.");
      }
      const kept = Object.keys(neededMetadata(parts, catalog, component.metadata)).filter((key) =>
        key in component.metadata && !(key in metadata)
      );
      if (kept.some((key) => args.all("delete").includes(key))) {
        throw new TensorfileError(
          "scaled-weight",
          `Cannot delete ${quoteSome(kept)}: the quantized weights would be misread without it.`,
        );
      }
      if (kept.length > 0) notes.push(`Kept ${quoteSome(kept)}, which the quantized weights need.`);
      return save(to, component, { ...options, metadata });
    };
    return reportSaved(await writeModel(target, model, { ...options, write, keepsTensors: true }), [
      ...notesOf(model),
      ...notes,
    ]);
  },
};
