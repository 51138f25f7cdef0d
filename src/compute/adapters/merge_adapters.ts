import { architectureOf } from "../../architectures/lookup.ts";
import type { Dtype } from "../../format/dtype.ts";
import { explain } from "../../format/errors.ts";
import { checkOptions, listOf } from "../../format/options.ts";
import { quote } from "../../format/text.ts";
import type { Catalog } from "../../model/catalog.ts";
import { contentsOf, type ModelSource } from "../../model/model_source.ts";
import { readConfig } from "../../open/home/beside.ts";
import { checkResultDtype, decodedInputOf, derive, type DerivedModel } from "../derive.ts";
import { withPendingEdit } from "../pending_config.ts";
import type { AdapterFolder } from "./adapter_folder.ts";
import { AdapterMerge } from "./adapter_merge.ts";
import type { BaseLayers } from "./layer_finder.ts";
import { type MergeStep, targetsOf } from "./merge_step.ts";
import { type Adapter, stepsOf } from "./read_adapter.ts";

/** Options of {@linkcode mergeAdapters}. */
export interface MergeAdaptersOptions {
  /** The dtype of the result's floats. By default each keeps that of the base. */
  readonly dtype?: Dtype;
  /** Leaves out the tensors of an adapter that have no place in the base, and reports them, if others have one. */
  readonly skipUnmatched?: boolean;
  /** Stops the reading of the configurations. */
  readonly signal?: AbortSignal;
}

/**
 * `base` with LoRA adapters applied in turn. The sums are in F32, and are rounded once. A quantized base is
 * decoded first.
 *
 * ```ts
 * import { open } from "@tensorfile/tensorfile";
 * import { saveModel } from "@tensorfile/tensorfile/ops";
 *
 * await saveModel("merged/", await mergeAdapters(open("llama"), [{ model: open("adapter"), strength: 0.8 }]));
 * ```
 */
export async function mergeAdapters(
  base: ModelSource,
  adapters: Iterable<Adapter>,
  options: MergeAdaptersOptions = {},
): Promise<DerivedModel> {
  checkOptions("mergeAdapters()", options, { dtype: true, skipUnmatched: true, signal: true });
  const all = listOf(adapters, "The adapters", "mergeAdapters(base, [{ model, strength }])");
  checkResultDtype(options.dtype);
  const readers = all.map((adapter): AdapterReader => (layers) => stepsOf(adapter, layers, options));
  return await mergeWith(base, readers, { ...options, others: all.map((adapter) => adapter?.model) });
}

/** Turns one adapter into the steps of a merge. */
export type AdapterReader = (base: BaseLayers) => ReturnType<typeof stepsOf>;

/** `base` with what `readers` give applied in turn. `others` are the models that they read. */
export async function mergeWith(
  base: ModelSource,
  readers: readonly AdapterReader[],
  { dtype, signal, others }: MergeAdaptersOptions & { others: readonly ModelSource[] },
): Promise<DerivedModel> {
  const input = decodedInputOf(base);
  const { catalog } = contentsOf(base);
  const baseConfig = withPendingEdit(await readConfig(catalog, signal), catalog);
  const merge = new AdapterMerge(input, { baseConfig, architecture: await architectureOf(baseConfig), signal });
  const { steps, notes, folders } = await readAll(readers, merge.layers);
  try {
    const hasTokenizer = folders.some((folder) => folder.hasTokenizer);
    const { config, notes: more, resizer } = await merge.apply(steps, { dtype, hasTokenizer });
    // Only the tokenizer that was saved with resized embeddings knows their new tokens, so it is applied last.
    const amendments = folders.toSorted((a, b) => Number(a.adapter === resizer) - Number(b.adapter === resizer))
      .flatMap(({ amendHome }) => amendHome ?? []);
    return derive(input.values, { base: input, others, notes: [...notes, ...more], dtype, config, amendments });
  } catch (error) {
    throw explain("merge the adapters", error);
  }
}

type OwnedFolder = AdapterFolder & { readonly adapter: Catalog };

async function readAll(
  readers: readonly AdapterReader[],
  base: BaseLayers,
): Promise<{ steps: MergeStep[]; notes: string[]; folders: OwnedFolder[] }> {
  const all: MergeStep[][] = [];
  const folders: OwnedFolder[] = [];
  const notes: string[] = [];
  for (const read of readers) {
    const { steps, folder, notes: own } = await read(base);
    all.push(steps);
    notes.push(summaryOf(steps));
    notes.push(...own);
    if (folder) folders.push({ ...folder, adapter: steps[0].adapter });
  }
  return { steps: all.flat(), notes: [...notes, ...folders.flatMap((folder) => folder.notes)], folders };
}

/** The note on what one adapter has changed. Its components are named if their strengths differ. */
function summaryOf(steps: readonly MergeStep[]): string {
  const [{ strength, adapter: { label } }] = steps;
  const merged = `Merged ${label} into ${new Set(steps.flatMap(targetsOf)).size} of the tensors`;
  if (steps.every((step) => step.strength === strength)) {
    return strength === 1 ? `${merged}.` : `${merged}, at a strength of ${strength}.`;
  }
  const strengths = new Set(steps.map((step) => `${step.strength} for ${quote(step.component ?? "")}`));
  return `${merged}, at a strength of ${[...strengths].join(", ")}.`;
}
