import { architectureOf } from "../../architectures/lookup.ts";
import { headTieOf } from "../../architectures/ties.ts";
import type { Dtype } from "../../format/dtype.ts";
import { explain } from "../../format/errors.ts";
import { checkOptions, listOf } from "../../format/options.ts";
import { quote, quoteSome } from "../../format/text.ts";
import { contentsOf, type ModelSource } from "../../model/model_source.ts";
import { readConfig } from "../../open/home/beside.ts";
import { checkResultDtype, decodedInputOf, derive, type DerivedModel, rounded } from "../derive.ts";
import type { AdapterFolder } from "./adapter_folder.ts";
import { applySteps } from "./apply_steps.ts";
import { followTie, type MergeStep, vocabularyOf } from "./head.ts";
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
  const { dtype, signal } = options;
  const input = decodedInputOf(base);
  const { values } = input;
  const all = listOf(adapters, "The adapters", "mergeAdapters(base, [{ model, strength }])");
  checkResultDtype(dtype);
  const baseConfig = await readConfig(contentsOf(base).catalog, signal);
  const architecture = await architectureOf(baseConfig);
  const tie = headTieOf([...values.keys()], baseConfig, architecture);
  const unstoredHead = tie?.head !== undefined && !values.has(tie.head) ? tie.head : undefined;
  if (unstoredHead) values.set(unstoredHead, values.get(tie!.embeddings)!);
  const tensors = new Map(Array.from(values, ([name, { expression }]) => [name, expression]));

  const given: MergeStep[] = [];
  const folders: AdapterFolder[] = [];
  const notes: string[] = [];
  for (const adapter of all) {
    const { steps, folder, notes: own } = await stepsOf(adapter, { tensors, architecture }, options);
    const [{ strength, adapter: { label } }] = steps;
    const count = new Set(steps.flatMap(({ change }) => change.pieces.map(({ target }) => target))).size;
    for (const step of steps) given.push(step);
    notes.push(
      `Merged ${label} into ${count} of the tensors${strength === 1 ? "" : `, at a strength of ${strength}`}.`,
    );
    notes.push(...own);
    if (folder) folders.push(folder);
  }
  notes.push(...folders.flatMap((folder) => folder.notes));
  try {
    const config: Record<string, unknown> = {};
    const { steps, isUntied } = tie ? followTie(given, tie) : { steps: given, isUntied: false };
    const replaced = applySteps(input, steps);
    if (unstoredHead && !isUntied) values.delete(unstoredHead);
    if (replaced.length > 0) notes.push(`Took ${quoteSome(replaced, 3)} whole from an adapter, whatever its strength.`);
    if (isUntied) {
      config.tie_word_embeddings = false;
      notes.push(`The adapter changes the embeddings and the head apart, so ${quote(tie!.head!)} is no longer tied.`);
    }
    const vocabulary = vocabularyOf(values, input.source);
    if (vocabulary !== undefined) {
      config.vocab_size = vocabulary;
      const advice = folders.some(({ hasTokenizer }) => hasTokenizer) ? "" : " No adapter has its tokenizer beside it.";
      notes.push(`The vocabulary now has ${vocabulary} tokens.${advice}`);
    }
    for (const [name, value] of values) {
      const own = input.dtypeOf(name === unstoredHead ? tie!.embeddings : name);
      values.set(name, { ...value, expression: rounded(value.expression, dtype ?? own, name) });
    }
    const amendments = folders.flatMap(({ amendHome }) => amendHome ?? []);
    return derive(values, { base: input, others: all.map(({ model }) => model), notes, dtype, config, amendments });
  } catch (error) {
    throw explain("merge the adapters", error);
  }
}
