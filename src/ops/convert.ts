import { explain, Fault } from "../format/errors.ts";
import { checkOptions } from "../format/options.ts";
import { toPath } from "../io/files/paths.ts";
import { closeCatalog } from "../model/catalog.ts";
import { ModelSource } from "../model/model_source.ts";
import type { SelectOptions } from "../model/select_options.ts";
import { NAMING_OPTIONS, type NamingOptions } from "../open/naming.ts";
import type { OpenOptions } from "../open/open.ts";
import { type AnyOptions, openOnDisk } from "../open/open_any.ts";
import { type CheckpointSummary, checkSelectApplies, type Opened } from "../open/summary.ts";
import { SAVE_MODEL_OPTIONS, type SavedModel, type SaveModelOptions, writeModel } from "../write/folder/save_model.ts";
import { checkTarget, save, type Target } from "../write/save.ts";

/** Options of {@linkcode convert}. */
export interface ConvertOptions
  extends
    NamingOptions,
    SaveModelOptions,
    Pick<OpenOptions, "variant">,
    Pick<SelectOptions, "dtype" | "keep" | "saturate"> {}

/** What `convert` wrote, and what it left out. */
export interface Converted extends SavedModel, CheckpointSummary {}

/**
 * Writes a checkpoint as safetensors, in constant memory. From a folder to a folder, the rest of the model goes along.
 * Nothing appears unless the CRC of every tensor is right.
 */
export async function convert(input: string | URL, target: Target, options: ConvertOptions = {}): Promise<Converted> {
  checkTarget(target);
  checkOptions("convert()", options, {
    ...NAMING_OPTIONS,
    ...SAVE_MODEL_OPTIONS,
    variant: true,
    dtype: true,
    keep: true,
    saturate: true,
  });
  const { select, skipUnsupported, variant, ranks, ...rest } = options;
  const { dequantize } = options;
  const opened = openOnDisk(toPath(input), { select, skipUnsupported, variant, ranks, dequantize, ...CONVERTING });
  try {
    checkSelectApplies(select, [opened]);
    return await convertOpened(opened, target, rest);
  } finally {
    closeCatalog(opened.catalog);
  }
}

/** How `convert` opens its input. */
export const CONVERTING: AnyOptions = { mmap: false, isWhole: true, prefersCheckpoint: true };

/** `convert` for an input that is open. */
export async function convertOpened(
  { catalog, summary }: Pick<Opened, "catalog" | "summary">,
  target: Target,
  { dtype, keep, saturate, dequantize, ...options }: Omit<
    ConvertOptions,
    "select" | "skipUnsupported" | "variant" | "ranks"
  >,
): Promise<Converted> {
  if (catalog.tensors.size === 0) {
    throw explain("convert", new Fault("unsupported-job", "it holds no tensor that could be written."), catalog);
  }
  const chosen = new ModelSource(catalog, catalog.tensors).select({ dtype, keep, saturate, dequantize });
  const saved = await writeModel(target, chosen, {
    ...options,
    // The configuration beside a distributed checkpoint has the dtype of the run, and not that of its master weights.
    isCast: dtype !== undefined || ["dcp", "dcp-safetensors", "dtensor", "zero"].includes(summary.format),
    write: (to, model, options) =>
      save(to, model, { ...options, metadata: options.metadata ?? { format: "pt", ...model.metadata } }),
  });
  return { ...saved, ...summary, notes: [...summary.notes, ...saved.notes] };
}
