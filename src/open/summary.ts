import { UsageError } from "../format/errors.ts";
import type { Container, LeftOut } from "../formats/container.ts";
import type { ContainerSummary } from "../formats/join.ts";
import type { Format } from "../formats/table.ts";
import type { Catalog } from "../model/catalog.ts";
import { ModelSource } from "../model/model_source.ts";

/** What a model was opened from, and what of that is not in the model. */
export interface CheckpointSummary extends ContainerSummary {
  /** The kind of input. */
  readonly format: Format;
}

/** An open model of any format. Its checksums are still to be checked. */
export interface OpenedModel {
  readonly catalog: Catalog;
  readonly summary: CheckpointSummary;
  readonly containers: readonly Container[];
  /** The paths of its files on their place. */
  readonly paths: readonly string[];
  /** Whether the other files of its folder are meant for a model with its names. */
  readonly fitsFolder: boolean;
}

/** A model of any format, from a disk, the web or blobs. */
export class AnyModel extends ModelSource {
  /** What it was, and what was left out. */
  readonly summary: CheckpointSummary;

  /** @ignore */
  constructor({ catalog, summary }: OpenedModel) {
    super(catalog, catalog.tensors);
    this.summary = summary;
  }
}

/** The summary of a model that is safetensors already. */
export function plainSummary(): CheckpointSummary {
  return { format: "safetensors", prefix: undefined, choices: [], suggestions: [], skipped: [], others: [], notes: [] };
}

/** The summary of a pipeline, from those of its components. */
export function summaryOfPipeline(components: ReadonlyMap<string, CheckpointSummary>): CheckpointSummary {
  const leftOut = (list: "skipped" | "others"): LeftOut[] =>
    [...components].flatMap(([name, summary]) => summary[list].map((row) => ({ ...row, path: `${name}/${row.path}` })));
  const summaries = [...components.values()];
  return {
    ...plainSummary(),
    format: summaries.find(({ format }) => format !== "safetensors")?.format ?? "safetensors",
    skipped: leftOut("skipped"),
    others: leftOut("others"),
    notes: summaries.flatMap(({ notes }) => notes),
  };
}

/** `opened` with `notes` before its own. */
export function withNotes(opened: OpenedModel, notes: readonly string[]): OpenedModel {
  return { ...opened, summary: { ...opened.summary, notes: [...notes, ...opened.summary.notes] } };
}

/** Throws if `select` was given although none of `inputs` is a checkpoint. */
export function checkSelectApplies(select: string | undefined, inputs: readonly Pick<OpenedModel, "summary">[]): void {
  if (select === undefined || inputs.some(({ summary }) => summary.format !== "safetensors")) return;
  throw new UsageError(
    "The input is safetensors already, and has no parts to select. To take some tensors, use extract.",
  );
}
