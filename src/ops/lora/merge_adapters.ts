import { readBeside } from "../../folders/beside.ts";
import { EMBEDDINGS_NAME, HEAD_NAME, tiesHead } from "../../folders/ties.ts";
import type { Dtype } from "../../format/dtype.ts";
import { explain, Fault, UsageRangeError } from "../../format/errors.ts";
import { checkOptions } from "../../format/options.ts";
import { quote, quoteSome } from "../../format/text.ts";
import type { Catalog } from "../../model/listing.ts";
import { contentsOf, type ModelSource, tensorsOf } from "../../model/model_source.ts";
import { resolve } from "../../model/part.ts";
import { CONFIG_NAME } from "../../model/weights/settings.ts";
import { PEFT_CONFIG } from "../adapters.ts";
import { checkResultDtype, type Computed, derive, type DerivedModel, type Plain, plainOf, rounded } from "../derive.ts";
import { type Change, changed, misplaced } from "./change.ts";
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

/** The name of the head that a tied model does not store. */
const TIED_HEAD = "lm_head.weight";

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
    { values } = plain,
    { catalog } = contentsOf(base),
    all = [...adapters];
  checkResultDtype(dtype);
  const { tie, isHeadKnown } = tieOf(plain, await readBeside(catalog, CONFIG_NAME, signal)),
    notes: string[] = [],
    config: Record<string, unknown> = {};
  const steps: { change: Change; strength: number; subject: Catalog; isTying: boolean }[] = [];
  for (const adapter of all) {
    checkOptions("an adapter", adapter, { model: true, strength: true });
    const { model, strength = 1 } = adapter, { source } = plainOf(model), subject = contentsOf(source).catalog;
    if (!Number.isFinite(strength)) throw new UsageRangeError(`The strength ${strength} is not a finite number.`);
    try {
      const settings = await readBeside(subject, PEFT_CONFIG, signal),
        changes = await changesOf(source, settings, [...values.keys(), ...tie ? [TIED_HEAD] : []]);
      steps.push(
        ...changes.map((change) => ({
          change,
          strength,
          subject,
          isTying: settings.get("ensure_weight_tying") === true,
        })),
      );
      notes.push(
        `Merged ${subject.label} into ${new Set(changes.map(({ target }) => target)).size} tensors${
          strength === 1 ? "" : `, at a strength of ${strength}`
        }.`,
      );
    } catch (error) {
      throw explain("merge", error, subject);
    }
  }

  const dtypes = new Map(Array.from(values.keys(), (name) => [name, plain.dtypeOf(name)])),
    replaced = new Set<string>();
  const apply = ({ change, strength, subject }: typeof steps[number], target = change.target): void => {
    try {
      values.set(target, {
        ...values.get(target)!,
        expression: changed(values.get(target)!.expression, change, strength),
      });
    } catch (error) {
      throw explain("merge", error, subject);
    }
  };
  // Whole tensors go first, so that they do not undo what an earlier adapter has added.
  const { whole = [], partial = [] } = Object.groupBy(
    steps,
    ({ change }) => "replacement" in change ? "whole" : "partial",
  );
  if (tie && !values.has(TIED_HEAD)) {
    values.set(TIED_HEAD, values.get(tie)!);
    dtypes.set(TIED_HEAD, dtypes.get(tie)!);
  }
  // PEFT changes a tied head along with the embeddings only where it shares the tensor, or trains tokens.
  const reachesHead = ({ change, isTying }: typeof steps[number]): boolean =>
    change.target === tie && (isTying || "rows" in change || /\.base_layer\./.test(change.from));
  const isCopy = ({ change, isTying }: typeof steps[number]): boolean =>
    tie !== undefined && change.target === TIED_HEAD &&
    (isTying || "rows" in change || /\.base_layer\./.test(change.from)) &&
    steps.some((other) => reachesHead(other) && Object.keys(other.change).join() === Object.keys(change).join());
  for (const step of [...whole, ...partial].filter((step) => !isCopy(step))) {
    apply(step);
    if (reachesHead(step)) apply(step, TIED_HEAD);
    if (whole.includes(step)) replaced.add(step.change.target);
  }
  if (
    tie && steps.some((step) => [tie, TIED_HEAD].includes(step.change.target) && !reachesHead(step) && !isCopy(step))
  ) {
    if (!isHeadKnown) {
      const detail = `they change ${
        quote(tie)
      } apart from the head that is tied to it, and only the model's code knows that head's name. Merge with PEFT.`;
      throw explain("merge the adapters", new Fault("unsupported-job", detail, tie));
    }
    config.tie_word_embeddings = false;
    notes.push(`The adapter changes the embeddings and the head apart, so ${quote(TIED_HEAD)} is no longer tied.`);
  } else if (tie && !base.has(TIED_HEAD)) values.delete(TIED_HEAD);
  if (replaced.size > 0) {
    notes.push(`Took ${quoteSome([...replaced], 3)} whole from an adapter, whatever its strength.`);
  }

  const vocabulary = vocabularyOf(values, plain.source);
  if (vocabulary !== undefined) {
    config.vocab_size = vocabulary;
    notes.push(`The vocabulary now has ${vocabulary} tokens. Use the adapter's tokenizer with the result.`);
  }
  for (const [name, value] of values) {
    values.set(name, { ...value, expression: rounded(value.expression, dtype ?? dtypes.get(name)!, name) });
  }
  return derive(values, { base: plain, others: all.map(({ model }) => model), notes, dtype, config });
}

/** The embeddings that a model's head is tied to, by its configuration or because it stores no head. */
function tieOf({ values }: Plain, config: ReadonlyMap<string, unknown>): { tie?: string; isHeadKnown: boolean } {
  const names = [...values.keys()], [embeddings, other] = names.filter((name) => EMBEDDINGS_NAME.test(name));
  const architecture = String(config.get("architectures"));
  const lacksHead = /For(?:CausalLM|MaskedLM|ConditionalGeneration)|LMHeadModel/.test(architecture) &&
    !names.some((name) => HEAD_NAME.test(name));
  return {
    tie: other === undefined && (lacksHead || (values.has(TIED_HEAD) && tiesHead(config))) ? embeddings : undefined,
    isHeadKnown: values.has(TIED_HEAD) ||
      (/ForCausalLM|GPT2LMHeadModel/.test(architecture) && !/Whisper|NeoX|bert/i.test(architecture)),
  };
}

/** The number of rows that the embeddings and the head have now, if that has changed. */
function vocabularyOf(values: ReadonlyMap<string, Computed>, base: ModelSource): number | undefined {
  const tables = [...values].filter(([name]) =>
    EMBEDDINGS_NAME.test(name) || HEAD_NAME.test(name.replace(/bias$/, "weight"))
  );
  const [grown, value] =
    tables.find(([name, { expression }]) => base.has(name) && base.info(name).shape[0] !== expression.shape[0]) ?? [];
  const rows = value?.expression.shape[0],
    [odd] = tables.find(([, { expression }]) => expression.shape[0] !== rows) ?? [];
  if (grown === undefined || odd === undefined) return rows;
  throw explain(
    "merge the adapters",
    new Fault("unsupported-job", `${quote(grown)} would have ${rows} rows, and ${quote(odd)} would not.`, odd),
  );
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
