import { readBeside } from "../../folders/beside.ts";
import type { Dtype } from "../../format/dtype.ts";
import { explain, Fault, UsageRangeError } from "../../format/errors.ts";
import { checkOptions, listOf } from "../../format/options.ts";
import { quote, quoteSome } from "../../format/text.ts";
import { contentsOf, type ModelSource, tensorsOf } from "../../model/model_source.ts";
import { resolve } from "../../model/part.ts";
import { CONFIG_NAME } from "../../model/weights/settings.ts";
import { PEFT_CONFIG } from "../adapters.ts";
import { checkResultDtype, type Computed, derive, type DerivedModel, plainOf, rounded } from "../derive.ts";
import { type Change, changed, misplaced } from "./change.ts";
import { type Amendment, followTie, TIED_HEAD, tieOf, vocabularyOf } from "./head.ts";
import { isKohya, kohyaChanges } from "./kohya.ts";
import { peftChanges } from "./peft.ts";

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
 * `base` with LoRA adapters applied in turn. The sums are in F32, and are rounded once. A quantized base is decoded first.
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
  const { dtype, signal } = options,
    plain = plainOf(base),
    all = listOf(adapters, "The adapters", "mergeAdapters(base, [{ model, strength }])"),
    names = [...plain.values.keys()];
  checkResultDtype(dtype);
  const tie = tieOf(names, await readBeside(contentsOf(base).catalog, CONFIG_NAME, signal));
  const given: Amendment[] = [], notes: string[] = [], config: Record<string, unknown> = {};
  for (const adapter of all) {
    const own = await stepsOf(adapter, tie && !names.includes(TIED_HEAD) ? [...names, TIED_HEAD] : names, signal),
      [{ strength }] = own;
    const count = new Set(own.map(({ change }) => change.target)).size;
    for (const step of own) given.push(step);
    notes.push(
      `Merged ${own[0].adapter.label} into ${count} of the tensors${
        strength === 1 ? "" : `, at a strength of ${strength}`
      }.`,
    );
  }
  try {
    const { steps, isUntied } = tie ? followTie(given, tie) : { steps: given, isUntied: false }, { values } = plain;
    const lacksHead = tie !== undefined && !values.has(TIED_HEAD);
    if (lacksHead) values.set(TIED_HEAD, values.get(tie.embeddings)!);
    const replaced = applySteps(values, steps);
    if (lacksHead && !isUntied) values.delete(TIED_HEAD);
    if (replaced.length > 0) notes.push(`Took ${quoteSome(replaced, 3)} whole from an adapter, whatever its strength.`);
    if (isUntied) {
      config.tie_word_embeddings = false;
      notes.push(`The adapter changes the embeddings and the head apart, so ${quote(TIED_HEAD)} is no longer tied.`);
    }
    const vocabulary = vocabularyOf(values, plain.source);
    if (vocabulary !== undefined) {
      config.vocab_size = vocabulary;
      notes.push(`The vocabulary now has ${vocabulary} tokens. Use the adapter's tokenizer with the result.`);
    }
    for (const [name, value] of values) {
      const own = plain.dtypeOf(lacksHead && name === TIED_HEAD ? tie.embeddings : name);
      values.set(name, { ...value, expression: rounded(value.expression, dtype ?? own, name) });
    }
    return derive(values, { base: plain, others: all.map(({ model }) => model), notes, dtype, config });
  } catch (error) {
    throw explain("merge the adapters", error);
  }
}

/** What one adapter asks of a base whose tensors have `baseNames`. */
async function stepsOf(
  given: Adapter,
  baseNames: readonly string[],
  signal: AbortSignal | undefined,
): Promise<Amendment[]> {
  checkOptions("an adapter", given, { model: true, strength: true });
  const { model, strength = 1 } = given, { source } = plainOf(model), adapter = contentsOf(source).catalog;
  if (!Number.isFinite(strength)) throw new UsageRangeError(`The strength ${strength} is not a finite number.`);
  try {
    const settings = await readBeside(adapter, PEFT_CONFIG, signal),
      isTying = settings.get("ensure_weight_tying") === true;
    return (await changesOf(source, settings, baseNames)).map((change) => ({ change, strength, adapter, isTying }));
  } catch (error) {
    throw explain("merge", error, adapter);
  }
}

/** Changes `values`, and gives the names that were replaced. Those go first, so that they undo no other adapter. */
function applySteps(values: Map<string, Computed>, steps: readonly Amendment[]): string[] {
  const { whole = [], partial = [] } = Object.groupBy(
    steps,
    ({ change }) => "replacement" in change ? "whole" : "partial",
  );
  for (const { change, strength, adapter } of [...whole, ...partial]) {
    const value = values.get(change.target)!;
    try {
      values.set(change.target, { ...value, expression: changed(value.expression, change, strength) });
    } catch (error) {
      throw explain("merge", error, adapter);
    }
  }
  return [...new Set(whole.map(({ change }) => change.target))];
}

async function changesOf(
  adapter: ModelSource,
  settings: ReadonlyMap<string, unknown>,
  baseNames: readonly string[],
): Promise<Change[]> {
  const tensors = new Map(Array.from(contentsOf(adapter).parts, ([name, part]) => [name, resolve(part)]));
  if (tensors.size === 0) throw new Fault("unsupported-job", "it holds no tensor.");
  if (isKohya(tensors.keys())) {
    const alphas = new Map<string, number>();
    for (const [name, tensor] of await tensorsOf(adapter, { names: (name) => name.endsWith(".alpha") }).read()) {
      const { data } = tensor.to("F64");
      if (data.length !== 1 || !Number.isFinite(data[0])) throw misplaced(name, "is not one finite number");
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
  // A file may have the names of the bare model where the adapter has those of one with a head, or the other way round.
  const own = new Set(baseNames),
    rest = (name: string): string => name.slice(name.indexOf(".") + 1),
    byRest = Map.groupBy(baseNames, rest);
  return peftChanges(tensors, settings, (name, from) => {
    const found = own.has(name)
      ? [name]
      : own.has(rest(name)) && rest(name).includes(".")
      ? [rest(name)]
      : byRest.get(name) ?? [];
    if (found.length === 1) return found[0];
    throw misplaced(from, `finds no place in the base, which has no ${quote(name)}`);
  });
}
