import { wrappersOf } from "../architectures/wrappers.ts";
import { withOwnAdapterMerged } from "../compute/adapters/own_adapter.ts";
import { explain, Fault } from "../format/errors.ts";
import { checkOptions } from "../format/options.ts";
import { checkIsNoRankShard } from "../formats/distributed/dcp_safetensors.ts";
import { NAMING_OPTIONS, type NamingOptions, wrapperNamingOf } from "../formats/naming.ts";
import { CHECKPOINTS_FIRST } from "../formats/table.ts";
import { toPath } from "../io/files/paths.ts";
import { type Catalog, catalogOf } from "../model/catalog.ts";
import { contentsOf, ModelSource } from "../model/model_source.ts";
import { pipelineOf } from "../model/pipeline.ts";
import type { SelectOptions } from "../model/select_options.ts";
import { openOnDisk } from "../open/disk.ts";
import type { OpenOptions } from "../open/open.ts";
import { AnyModel, type CheckpointSummary, checkSelectApplies } from "../open/summary.ts";
import { SAVE_MODEL_OPTIONS, type SavedModel, type SaveModelOptions, writeModel } from "../write/folder/save_model.ts";
import { checkTarget, save, type Target } from "../write/save.ts";

/** Options of {@linkcode convert}. */
export interface ConvertOptions
  extends
    NamingOptions,
    SaveModelOptions,
    Pick<OpenOptions, "variant">,
    Pick<SelectOptions, "names" | "dtype" | "keep" | "saturate"> {}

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
    names: true,
    dtype: true,
    keep: true,
    saturate: true,
  });
  const { select, skipUnsupported, variant, ranks, ...rest } = options;
  const { dequantize } = options;
  const opened = openOnDisk(toPath(input), { select, skipUnsupported, variant, ranks, dequantize, ...CONVERTING });
  try {
    checkSelectApplies(select, [opened]);
    return await convertOpened(new AnyModel(opened), target, rest);
  } finally {
    opened.catalog.files.close();
  }
}

/** How `convert` opens its input. */
export const CONVERTING = { mmap: false, formats: CHECKPOINTS_FIRST } as const;

/** `convert` for an input that is open. `choose` may narrow it, once it has its final names. */
export async function convertOpened(
  input: AnyModel,
  target: Target,
  { choose, names, dtype, keep, saturate, dequantize, ...options }:
    & Omit<
      ConvertOptions,
      "select" | "skipUnsupported" | "variant" | "ranks"
    >
    & { choose?(model: ModelSource): ModelSource },
): Promise<Converted> {
  const { catalog } = contentsOf(input);
  const { model: plain, summary } = unwrapped(input);
  const merged = options.onlyWeights ? undefined : await withOwnAdapterMerged(plain, options.signal);
  const model = merged ?? plain;
  const chosen = (choose?.(model) ?? model).select({ names, dtype, keep, saturate, dequantize });
  if (chosen.size === 0) {
    throw explain("convert", new Fault("unsupported-job", "it holds no tensor that could be written."), catalog);
  }
  const saved = await writeModel(target, chosen, {
    ...options,
    // The configuration beside a distributed checkpoint has the dtype of the run, and not that of its master weights.
    isCast: dtype !== undefined || ["dcp", "dcp-safetensors", "dtensor", "zero"].includes(summary.format),
    write: (to, model, options) =>
      save(to, model, { ...options, metadata: options.metadata ?? { format: "pt", ...model.metadata } }),
  });
  return { ...saved, ...summary, notes: [...summary.notes, ...merged?.notes ?? [], ...saved.notes] };
}

/** Opening never renames the tensors of safetensors. Converting does to them what opening does to a checkpoint's. */
export function unwrapped(input: AnyModel): { model: ModelSource; summary: CheckpointSummary } {
  const { catalog } = contentsOf(input);
  const components = catalog.components ?? new Map([["", catalog]]);
  const renamed = new Map<string, Catalog>();
  let { summary } = input;
  for (const [folder, component] of components) {
    const { label, path, files, home, config } = component;
    renamed.set(folder, component);
    if (files.isCheckpoint) continue;
    try {
      checkIsNoRankShard(path ?? "", component.metadata);
    } catch (error) {
      throw explain("convert", error, component);
    }
    const wrappers = wrappersOf([...component.tensors.keys()]);
    if (wrappers.prefix === "" && wrappers.steps.length === 0) continue;
    const { metadata } = new ModelSource(component, component.tensors).select({ rename: wrappers.unwrap });
    const entries = component.tensors.values().map((stored) => ({ ...stored, name: wrappers.unwrap(stored.name) }));
    const tensors = new Map(entries.map((stored) => [stored.name, stored]));
    renamed.set(folder, catalogOf({ label, path, tensors, metadata, files, home, ...config }));
    summary = { ...summary, ...wrapperNamingOf(wrappers) };
  }
  const whole = renamed.get("") ?? pipelineOf(catalog.path!, renamed, catalog.home);
  return { model: new ModelSource(whole, whole.tensors, { ownsFiles: false }), summary };
}
