import { UsageError } from "../format/errors.ts";
import type { Container, Format } from "../formats/container.ts";
import type { GgufValue } from "../formats/gguf/values.ts";
import type { LeftOut } from "../formats/pytorch/walk.ts";
import type { Catalog } from "../model/catalog.ts";
import { ModelSource } from "../model/model_source.ts";
import type { Naming } from "./naming.ts";

/** What a checkpoint was, and what of it is not in the model. */
export interface CheckpointSummary extends Naming {
  /** The kind of input. */
  readonly format: Format;
  /** The values that are not tensors, such as settings and step counts. */
  readonly others: readonly LeftOut[];
  /** Sentences on what else a user should know. */
  readonly notes: readonly string[];
  /** The typed metadata of a GGUF model. */
  readonly gguf?: Readonly<Record<string, GgufValue>>;
}

/** An open model of any format. Its checksums are still to be checked. */
export interface Opened {
  readonly catalog: Catalog;
  readonly summary: CheckpointSummary;
  readonly containers: readonly Container[];
}

/** A model of any format, from a disk, the web or blobs. */
export class AnyModel extends ModelSource {
  /** What it was, and what was left out. */
  readonly summary: CheckpointSummary;

  /** @ignore */
  constructor({ catalog, summary }: Opened) {
    super(catalog, catalog.tensors);
    this.summary = summary;
  }
}

/** A model that is safetensors already. */
export function plainlyOpened(catalog: Catalog): Opened {
  const summary = { prefix: undefined, choices: [], suggestions: [], skipped: [], others: [], notes: [] };
  return { catalog, summary: { ...summary, format: "safetensors" }, containers: [] };
}

/** `opened` with `notes` before its own. */
export function withNotes(opened: Opened, notes: readonly string[]): Opened {
  return { ...opened, summary: { ...opened.summary, notes: [...notes, ...opened.summary.notes] } };
}

/** Throws if `select` was given although none of `inputs` is a checkpoint. */
export function checkSelectApplies(select: string | undefined, inputs: readonly Pick<Opened, "summary">[]): void {
  if (select === undefined || inputs.some(({ summary }) => summary.format !== "safetensors")) return;
  throw new UsageError(
    "The input is safetensors already, and has no parts to select. To take some tensors, use extract.",
  );
}
