// The licences and base models that the audited files declare. None of this is verified.
import { basename, dirname } from "node:path";
import { isAdapter, PEFT_CONFIG } from "../../architectures/adapters.ts";
import { membersOf } from "../../format/json.ts";
import { quote } from "../../format/text.ts";
import { within } from "../../io/files/paths.ts";
import { exists } from "../../io/files/system_error.ts";
import type { FileReport } from "./examine.ts";

/** Something that a file declares. */
export interface Declaration {
  /** The file. */
  readonly path: string;
  /** The metadata key or the kind of file that declares it. */
  readonly source: string;
  /** What it says. */
  readonly value: string;
}

/** Where kohya and ModelSpec name the base of an adapter. */
const BASE_KEYS = ["ss_sd_model_name", "ss_base_model_version", "modelspec.architecture"];

function fromMetadata(path: string, { model }: FileReport, wanted: (key: string) => boolean): Declaration[] {
  return Object.entries(model?.metadata ?? {}).filter(([key]) => wanted(key)).map(([source, value]) => ({
    path,
    source,
    value,
  }));
}

/** The licences in a licence file, a model card, or a model's metadata. */
export function licencesOf(path: string, report: FileReport): Declaration[] {
  const name = basename(path);
  const { text = "" } = report;
  if (/^(licen[cs]e|copying)/i.test(name)) {
    return [{ path, source: "file", value: text.trimStart().split(/\r?\n/, 1)[0] }];
  }
  if (!/^readme\.md$/i.test(name)) {
    return fromMetadata(path, report, (key) => /^(modelspec\.)?licen[cs]e$/i.test(key));
  }
  // A model card opens with YAML, where the value is a scalar or a list.
  const front = /^\s*---\r?\n([^]*?)\n---/.exec(text)?.[1] ?? "";
  return Array.from(front.matchAll(/^(license(?:_name|_link)?):(.*(?:\r?\n *- .*)*)/gm), ([, key, value]) => ({
    path,
    source: `model card ${key}`,
    value: value.split(/\r?\n *- /).map((item) => item.replace(/\s#.*|["'[\]]/g, "").trim()).filter(Boolean).join(", "),
  })).filter(({ value }) => value !== "");
}

/** A note if the file is an adapter or an adapter's configuration, with the base model that it names. */
export function adapterNotesOf(path: string, { model, text }: FileReport): string[] {
  const isPeft = basename(path) === PEFT_CONFIG;
  if (!isPeft && !(model && isAdapter([...model.keys()], path) && !exists(within(dirname(path), PEFT_CONFIG)))) {
    return [];
  }
  const base = isPeft
    ? membersOf(text).get("base_model_name_or_path")
    : BASE_KEYS.map((key) => model!.metadata[key]).find(Boolean);
  const named = base && typeof base === "string"
    ? `It names ${quote(base)} as its base, which this audit does not cover`
    : "It names no base";
  return [`${quote(path)} ${isPeft ? "describes" : "is"} an adapter, not a whole model. ${named}.`];
}
