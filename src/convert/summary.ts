import { UsageError } from "../format/errors.ts";
import type { Catalog } from "../model/listing.ts";
import type { Container, Format } from "../readers/checkpoint/container.ts";
import type { LeftOut } from "../readers/checkpoint/walk.ts";
import type { GgufValue } from "../readers/gguf/values.ts";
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

/** A model that is safetensors already. */
export function plainlyOpened(catalog: Catalog): Opened {
  const summary = { prefix: undefined, choices: [], suggestions: [], skipped: [], others: [], notes: [] };
  return { catalog, summary: { ...summary, format: "safetensors" }, containers: [] };
}

/** Throws if `select` was given although none of `inputs` is a checkpoint. */
export function checkSelectApplies(select: string | undefined, inputs: readonly Pick<Opened, "summary">[]): void {
  if (select === undefined || inputs.some(({ summary }) => summary.format !== "safetensors")) return;
  throw new UsageError(
    "The input is safetensors already, and has no parts to select. To take some tensors, use extract.",
  );
}
