import { architectureOf, type Config } from "../../architectures/lookup.ts";
import { isUntiedBySetting, tiedGroupsOf } from "../../architectures/ties.ts";
import type { Dtype } from "../../format/dtype.ts";
import { explain } from "../../format/errors.ts";
import { checkOptions, listOf } from "../../format/options.ts";
import { quote, quoteSome } from "../../format/text.ts";
import type { Catalog } from "../../model/catalog.ts";
import { contentsOf, type ModelSource } from "../../model/model_source.ts";
import { readConfig } from "../../open/home/beside.ts";
import { checkResultDtype, decodedInputOf, derive, type DerivedModel, rounded } from "../derive.ts";
import { withPendingEdit } from "../pending_config.ts";
import type { AdapterFolder } from "./adapter_folder.ts";
import { applySteps } from "./apply_steps.ts";
import type { BaseLayers } from "./layer_finder.ts";
import { type MergeStep, targetsOf } from "./merge_step.ts";
import { type Adapter, stepsOf } from "./read_adapter.ts";
import { overriddenNotes, withoutFrozenCopies } from "./rivals.ts";
import { giveHead, headClassOf, headlessNotes } from "./task_head.ts";
import { followTies, untieAdded } from "./tied_steps.ts";
import { fitVocabulary, resizesVocabulary } from "./vocabulary.ts";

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
  const { values } = input;
  const { catalog } = contentsOf(base);
  const baseConfig = withPendingEdit(await readConfig(catalog, signal), catalog);
  const architecture = await architectureOf(baseConfig);
  const dtypes = new Map(values.keys().map((name) => [name, input.dtypeOf(name)]));
  const groups = tiedGroupsOf([...values.keys()], baseConfig, architecture);
  for (const { stored: [source], unstored } of groups) {
    for (const name of unstored) {
      values.set(name, values.get(source)!);
      dtypes.set(name, dtypes.get(source)!);
    }
  }
  const layers = { tensors: new Map(Array.from(values, ([name, { expression }]) => [name, expression])), architecture };
  const { steps: given, notes, folders } = await readAll(readers, layers);
  try {
    const config: Record<string, unknown> = {};
    const modelClass = headClassOf(given);
    const isInClass = (name: string): boolean => !modelClass?.lacks(name);
    const ties = groups.map((group) => ({ ...group, unstored: group.unstored.filter(isInClass) }));
    const trained = await withoutFrozenCopies(given, layers.tensors, signal);
    const { steps, isUntied: isChangedApart } = await followTies(trained, ties, { values, signal });
    notes.push(...await overriddenNotes(steps, signal));
    const replaced = await applySteps(input, steps, { signal });
    const unstored = groups.flatMap((group) => group.unstored).filter((name) => !isChangedApart || !isInClass(name));
    const whole = replaced.filter((name) => !unstored.includes(name));
    if (whole.length > 0) notes.push(`Took ${quoteSome(whole, 3)} whole from an adapter, whatever its strength.`);
    for (const name of unstored) values.delete(name);

    const vocabulary = fitVocabulary(values, layers);
    if (vocabulary !== undefined) {
      config.vocab_size = vocabulary;
      const advice = folders.some(({ hasTokenizer }) => hasTokenizer) ? "" : " No adapter has its tokenizer beside it.";
      notes.push(`The vocabulary now has ${vocabulary} tokens.${advice}`);
    }
    for (const [name, value] of values) {
      values.set(name, {
        ...value,
        expression: rounded(value.expression, dtype ?? dtypes.get(name) ?? input.usualDtype, name),
      });
    }
    let isUntied = isChangedApart;
    if (modelClass) {
      const { adapter } = given.findLast(({ change }) => change.isOfHead)!;
      const adapterConfig = await readConfig(adapter, signal);
      const baseNames = new Set(layers.tensors.keys());
      const head = giveHead(values, {
        modelClass,
        architecture: architecture!,
        baseConfig,
        adapterConfig,
        replaced,
        baseNames,
      });
      Object.assign(config, head.config);
      notes.push(...head.notes);
      const newTies = tiedGroupsOf(
        [...values.keys()],
        new Map([...baseConfig, ...Object.entries(config)]),
        architecture,
      );
      isUntied ||= await untieAdded(values, newTies, {
        added: replaced.filter((name) => !baseNames.has(name)),
        signal,
      });
    } else notes.push(...headlessNotes(given, baseConfig));
    if (isUntied) {
      if (isUntiedBySetting(baseConfig)) config.tie_word_embeddings = false;
      notes.push(untyingNote(baseConfig));
    }
    // Only the tokenizer that was saved with resized embeddings knows their new tokens, so it is applied last.
    const resizer = steps.findLast((step) => resizesVocabulary(step, layers))?.adapter;
    const amendments = folders.toSorted((a, b) => Number(a.adapter === resizer) - Number(b.adapter === resizer))
      .flatMap(({ amendHome }) => amendHome ?? []);
    return derive(values, { base: input, others, notes, dtype, config, amendments });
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

function untyingNote(config: Config): string {
  const note = "The adapter changes the embeddings and the head apart, so they are no longer tied.";
  if (isUntiedBySetting(config)) return note;
  return `${note} The configuration of this type cannot say so, so the result needs transformers 5 or later.`;
}
