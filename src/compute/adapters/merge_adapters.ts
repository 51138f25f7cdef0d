import { PEFT_CONFIG } from "../../architectures/adapters.ts";
import { architectureOf } from "../../architectures/lookup.ts";
import { headTieOf } from "../../architectures/ties.ts";
import type { Dtype } from "../../format/dtype.ts";
import { explain, Fault, UsageRangeError } from "../../format/errors.ts";
import { checkOptions, listOf } from "../../format/options.ts";
import { quote, quoteSome } from "../../format/text.ts";
import type { Unresolved } from "../../listing/part.ts";
import { contentsOf, type ModelSource, tensorsOf } from "../../model/model_source.ts";
import { readBeside, readConfig } from "../../open/home/beside.ts";
import { checkResultDtype, type DecodedInput, decodedInputOf, derive, type DerivedModel, rounded } from "../derive.ts";
import { type AdapterFolder, adapterFolderOf } from "./adapter_folder.ts";
import { type AdapterChange, adapterFault, applyChange } from "./change.ts";
import { followTie, type MergeStep, vocabularyOf } from "./head.ts";
import { isKohya, kohyaChanges } from "./kohya.ts";
import { peftChanges } from "./peft.ts";
import { type BaseLayers, withTransposition } from "./transposition.ts";

/** An adapter, and how much of it to apply. */
export interface Adapter {
  /** A PEFT adapter that was opened beside its `adapter_config.json`, or one of kohya's. */
  readonly model: ModelSource;
  /** 1 by default. */
  readonly strength?: number;
}

/** Options of {@linkcode mergeAdapters}. */
export interface MergeAdaptersOptions {
  /** The dtype of the result's floats. By default each keeps that of the base. */
  readonly dtype?: Dtype;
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
  checkOptions("mergeAdapters()", options, { dtype: true, signal: true });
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
    const { steps, folder } = await stepsOf(adapter, { tensors, architecture }, signal);
    const [{ strength, adapter: { label } }] = steps;
    const count = new Set(steps.map(({ change }) => change.target)).size;
    for (const step of steps) given.push(step);
    notes.push(
      `Merged ${label} into ${count} of the tensors${strength === 1 ? "" : `, at a strength of ${strength}`}.`,
    );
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

/** The changes that one adapter makes to `base`, and for a PEFT adapter the other files of its folder. */
async function stepsOf(
  given: Adapter,
  base: BaseLayers,
  signal: AbortSignal | undefined,
): Promise<{ steps: MergeStep[]; folder?: AdapterFolder }> {
  checkOptions("an adapter", given, { model: true, strength: true });
  const { model, strength = 1 } = given;
  const { source } = decodedInputOf(model);
  const adapter = contentsOf(source).catalog;
  if (!Number.isFinite(strength)) throw new UsageRangeError(`The strength ${strength} is not a finite number.`);
  try {
    const settings = await readBeside(adapter, PEFT_CONFIG, signal);
    const isTying = settings.get("ensure_weight_tying") === true;
    const steps = (await changesOf(source, settings, base)).map((change) => ({ change, strength, adapter, isTying }));
    return { steps, folder: settings.size > 0 ? await adapterFolderOf(adapter, signal) : undefined };
  } catch (error) {
    throw explain("merge", error, adapter);
  }
}

/**
 * Applies `steps` to `values` in place, and returns the names of the tensors that were replaced. Replacements are
 * applied first, so that they do not overwrite the changes of another adapter.
 */
function applySteps({ values, codeBitsOf }: DecodedInput, steps: readonly MergeStep[]): string[] {
  const { whole = [], partial = [] } = Object.groupBy(
    steps,
    ({ change }) => "replacement" in change ? "whole" : "partial",
  );
  const replaced = new Set(whole.map(({ change }) => change.target));
  for (const { change, strength, adapter } of [...whole, ...partial]) {
    const value = values.get(change.target)!;
    try {
      const expression = applyChange(value.expression, change, strength);
      const changedCodeBits = replaced.has(change.target) ? undefined : codeBitsOf(change.target);
      values.set(change.target, { ...value, expression, changedCodeBits });
    } catch (error) {
      throw explain("merge", error, adapter);
    }
  }
  return [...replaced];
}

async function changesOf(
  adapter: ModelSource,
  settings: ReadonlyMap<string, unknown>,
  base: BaseLayers,
): Promise<AdapterChange[]> {
  const baseNames = [...base.tensors.keys()];
  const tensors = new Map<string, Unresolved>(contentsOf(adapter).parts);
  if (tensors.size === 0) throw new Fault("unsupported-job", "it holds no tensor.");
  if (isKohya(tensors.keys())) {
    const alphas = new Map<string, number>();
    for (const [name, tensor] of await tensorsOf(adapter, { names: (name) => name.endsWith(".alpha") }).read()) {
      const { data } = tensor.to("F64");
      if (data.length !== 1 || !Number.isFinite(data[0])) throw adapterFault(name, "is not one finite number");
      alphas.set(name, data[0]);
    }
    return kohyaChanges(tensors, alphas, baseNames);
  }
  if (settings.size === 0) {
    throw new Fault(
      "unsupported-job",
      `it is no LoRA of kohya's, and one of PEFT needs its ${PEFT_CONFIG} beside it, which has its scale.`,
    );
  }
  // A model with a head has a prefix such as `model.` that the bare model lacks. The adapter may be for either form.
  const own = new Set(baseNames);
  const rest = (name: string): string => name.slice(name.indexOf(".") + 1);
  const byRest = Map.groupBy(baseNames, rest);
  const matchesOf = (name: string): string[] => {
    if (own.has(name)) return [name];
    if (own.has(rest(name)) && rest(name).includes(".")) return [rest(name)];
    return byRest.get(name) ?? [];
  };
  const changes = peftChanges(tensors, settings, (name, from) => {
    const found = matchesOf(name);
    if (found.length === 1) return found[0];
    throw adapterFault(from, `finds no place in the base, which has no ${quote(name)}`);
  });
  return withTransposition(changes, base, settings.get("fan_in_fan_out") === true);
}
