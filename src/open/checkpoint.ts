import { explain, Fault } from "../format/errors.ts";
import { checkOptions } from "../format/options.ts";
import { quoteSome } from "../format/text.ts";
import { NAMING_OPTIONS, type NamingOptions } from "../formats/naming.ts";
import { CHECKPOINTS_FIRST } from "../formats/table.ts";
import { toPath } from "../io/files/paths.ts";
import { Model } from "../model/model.ts";
import { openOnDisk } from "./disk.ts";
import type { OpenOptions } from "./open.ts";
import { type CheckpointSummary, checkSelectApplies, type OpenedModel } from "./summary.ts";

/** Options of {@linkcode openCheckpoint}. */
export interface CheckpointOptions extends OpenOptions, NamingOptions {
  /** With `false`, the tensors' CRCs are not checked, so that opening reads no tensor data. */
  readonly checkCrcs?: boolean;
}

/** A checkpoint, opened as a model. */
export class Checkpoint extends Model {
  /** What it was, and what was left out. */
  readonly summary: CheckpointSummary;

  /** @ignore */
  constructor({ catalog, summary }: OpenedModel) {
    super(catalog);
    this.summary = summary;
  }
}

/**
 * Opens a PyTorch, TorchScript, pickle, NumPy or GGUF file, a sharded `pytorch_model.bin`, or the folder of a distributed
 * checkpoint, without running any of it. A safetensors model is accepted too. Contiguous tensors are views of the mapped
 * file.
 */
export function openCheckpoint(path: string | URL, options: CheckpointOptions = {}): Checkpoint {
  checkOptions("openCheckpoint()", options, { ...NAMING_OPTIONS, mmap: true, variant: true, checkCrcs: true });
  const opened = openOnDisk(toPath(path), { ...options, formats: CHECKPOINTS_FIRST, asStored: true });
  const { catalog } = opened;
  const model = new Checkpoint(opened);
  try {
    checkSelectApplies(options.select, [opened]);
    if (catalog.components) {
      const detail = `it is a pipeline. Choose one of its folders: ${quoteSome([...catalog.components.keys()])}.`;
      throw explain("open", new Fault("ambiguous-folder", detail), catalog);
    }
    if (options.checkCrcs ?? true) Array.from(catalog.files.checkCrcs(catalog.tensors.values()));
    return model;
  } catch (error) {
    model.close();
    throw error;
  }
}
