// Explains the metadata keys that well-known tools write. None of it is checked: it is what the file says.
import type { Metadata } from "../../format/header_scanner.ts";
import { membersOf } from "../../format/json.ts";
import type { ModelSource } from "../../model/model_source.ts";
import { isQuantizationKey } from "../../quantized/settings.ts";
import { isSealKey, SEAL_PREFIX } from "../../write/stale.ts";
import { scalesOf } from "../scales.ts";
import type { QuantizedWeights } from "./weights.ts";

/** What one convention says of a model. */
export interface MetadataSection {
  /** The convention. */
  readonly title: string;
  /** A label and a value for each fact. */
  readonly rows: readonly (readonly [label: string, value: string])[];
  /** The keys that the rows stand for. */
  readonly keys: readonly string[];
}

type LabelledValue = readonly [label: string, value: string | undefined];

const MOST_LISTED = 12;
const KOHYA_SETTINGS: Readonly<Record<string, string>> = {
  ss_output_name: "Name",
  ss_base_model_version: "Base model",
  ss_sd_model_name: "Trained on",
  ss_network_module: "Network",
  ss_network_dim: "Rank",
  ss_network_alpha: "Alpha",
  ss_network_args: "Network options",
  ss_resolution: "Resolution",
  ss_num_train_images: "Images",
  ss_epoch: "Epoch",
  ss_steps: "Steps",
  ss_optimizer: "Optimizer",
  ss_learning_rate: "Learning rate",
  ss_unet_lr: "Learning rate, U-Net",
  ss_text_encoder_lr: "Learning rate, text",
  ss_lr_scheduler: "Schedule",
  ss_clip_skip: "CLIP skip",
  ss_mixed_precision: "Precision",
  ss_training_comment: "Comment",
};

/** Reads ModelSpec, kohya's training records, quantization and a seal. A convention that a model lacks is left out. */
export function describeMetadata(model: ModelSource, quantized: QuantizedWeights): MetadataSection[] {
  const { metadata } = model;
  const all = Object.keys(metadata);
  const section = (
    title: string,
    isOwn: (key: string) => boolean,
    rowsOf: (keys: string[]) => LabelledValue[],
  ): MetadataSection[] => {
    const keys = all.filter(isOwn);
    const rows = rowsOf(keys).filter((row): row is [string, string] => !!row[1] && row[1] !== "None");
    return rows.length > 0 ? [{ title, rows, keys }] : [];
  };
  return [
    ...section(
      "ModelSpec",
      (key) => key.startsWith("modelspec."),
      (keys) => keys.map((key) => modelSpecRow(key, metadata[key])),
    ),
    ...section(
      "Training (kohya)",
      (key) => key.startsWith("ss_"),
      (keys) => keys.length > 0 ? kohyaRows(metadata, keys) : [],
    ),
    ...section("Quantization", isQuantizationKey, (keys) => quantizationRows(model, keys, quantized)),
    ...section("Seal (not verified)", isSealKey, (keys) => keys.length > 0 ? sealRows(metadata) : []),
  ];
}

function labelOf(key: string): string {
  return key.replaceAll("_", " ").trim().replace(/^./, (first) => first.toUpperCase());
}

/** The most frequent names, with their totals. */
function tally(counts: Iterable<readonly [string, unknown]>): string {
  const totals = new Map<string, number>();
  for (const [name, count] of counts) {
    totals.set(name.trim(), (totals.get(name.trim()) ?? 0) + (typeof count === "number" ? count : 0));
  }
  const listed = [...totals].sort((a, b) => b[1] - a[1]).slice(0, MOST_LISTED).map(([name, total]) =>
    `${name} (${total})`
  );
  return listed.join(", ") + (totals.size > MOST_LISTED ? `, and ${totals.size - MOST_LISTED} more` : "");
}

function modelSpecRow(key: string, value: string): LabelledValue {
  const [start, type] = /^data:([\w/+.-]{1,40});base64,/.exec(value) ?? [];
  const bytes = start && Math.floor((value.length - start.length) * 3 / 4);
  return [labelOf(key.slice("modelspec.".length)), start ? `${type}, about ${bytes} bytes` : value];
}

function kohyaRows(metadata: Metadata, keys: readonly string[]): LabelledValue[] {
  const finished = new Date(1000 * Number(metadata.ss_training_finished_at));
  const folders = Array.from(
    membersOf(metadata.ss_dataset_dirs),
    ([name, facts]) => [name, membersOf(facts).get("img_count")] as const,
  );
  const rows: LabelledValue[] = [
    ...Object.entries(KOHYA_SETTINGS).map(([key, label]): LabelledValue => [label, metadata[key]]),
    ["Finished", finished.toJSON()?.slice(0, 10)],
    ["Folders (images)", tally(folders)],
    ["Top tags", tally(membersOf(metadata.ss_tag_frequency).values().flatMap(membersOf))],
  ];
  return [...rows, ["Recorded", `${keys.length} settings in all`]];
}

function quantizationRows(model: ModelSource, keys: readonly string[], { weights }: QuantizedWeights): LabelledValue[] {
  const text = (value: unknown): string =>
    typeof value === "object" && value !== null ? `${Object.keys(value).length} entries` : String(value);
  const declared = keys.flatMap((key): LabelledValue[] => {
    const value = model.metadata[key];
    const members = [...membersOf(value)];
    if (members.length === 0) return [[labelOf(key), value]];
    // ComfyUI names a format for each layer.
    const formatOf = (layer: unknown): string =>
      text(typeof layer === "string" ? layer : membersOf(layer).get("format"));
    return members.map(([name, member]) =>
      name === "layers"
        ? ["Layers", tally(Array.from(membersOf(member).values(), (layer) => [formatOf(layer), 1]))]
        : [labelOf(name), text(member)]
    );
  });
  const schemes = weights.values().map(({ scheme = "not known" }) => [scheme, 1] as const);
  return [["Scheme", tally(schemes)], ...declared, [
    "Weights with a scale",
    tally(Array.from(scalesOf(model).keys(), (name) => [model.info(name).dtype, 1])),
  ]];
}

function sealRows(metadata: Metadata): LabelledValue[] {
  const field = (name: string): string | undefined => metadata[SEAL_PREFIX + name];
  const algorithm = field("algorithm");
  return [
    ["Signature", algorithm === "none" ? "none: checksums only" : algorithm ?? "not the same in every shard"],
    ["Key", field("key")?.slice(0, 16)],
    ["Shard", field("shard")],
  ];
}
