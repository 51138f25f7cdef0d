// What a merge does to a model as a whole: it follows ties, resizes the vocabulary, and gives the model its new head.

import type { Architecture } from "../../architectures/architecture.ts";
import type { ModelClass } from "../../architectures/classes.ts";
import type { Config } from "../../architectures/lookup.ts";
import { isUntiedBySetting, type TiedGroup, tiedGroupsOf } from "../../architectures/ties.ts";
import type { Dtype } from "../../format/dtype.ts";
import { quoteSome } from "../../format/text.ts";
import type { Catalog } from "../../model/catalog.ts";
import { readConfig } from "../../open/home/beside.ts";
import { type DecodedInput, rounded } from "../derive.ts";
import { applySteps } from "./apply_steps.ts";
import type { BaseLayers } from "./layer_finder.ts";
import type { MergeStep } from "./merge_step.ts";
import { overriddenNotes, withoutFrozenCopies } from "./rivals.ts";
import { giveHead, headClassOf, headlessNotes } from "./task_head.ts";
import { followTies, untieAdded } from "./tied_steps.ts";
import { fitVocabulary, resizesVocabulary } from "./vocabulary.ts";

/** What is known of the base of a merge. */
export interface MergeBase {
  readonly baseConfig: Config;
  readonly architecture: Architecture | undefined;
  readonly signal: AbortSignal | undefined;
}

/** What a merge has done, apart from changing tensors. */
export interface MergeOutcome {
  /** What to set in the configuration. */
  readonly config: Record<string, unknown>;
  readonly notes: readonly string[];
  /** The adapter whose embeddings have another number of tokens, if any. */
  readonly resizer: Catalog | undefined;
}

/** One merge, which changes the values of its input in place. */
export class AdapterMerge {
  /** The base as adapters see it, with a tensor for each tied layer that it does not store. */
  readonly layers: BaseLayers;
  readonly #input: DecodedInput;
  readonly #base: MergeBase;
  readonly #groups: readonly TiedGroup[];
  readonly #dtypes: Map<string, Dtype>;
  readonly #config: Record<string, unknown> = {};
  readonly #notes: string[] = [];
  #isUntied = false;

  constructor(input: DecodedInput, base: MergeBase) {
    const { values } = input;
    const { baseConfig, architecture } = base;
    this.#input = input;
    this.#base = base;
    this.#dtypes = new Map(values.keys().map((name) => [name, input.dtypeOf(name)]));
    this.#groups = tiedGroupsOf([...values.keys()], baseConfig, architecture);
    for (const { stored: [source], unstored } of this.#groups) {
      for (const name of unstored) {
        values.set(name, values.get(source)!);
        this.#dtypes.set(name, this.#dtypes.get(source)!);
      }
    }
    this.layers = {
      tensors: new Map(Array.from(values, ([name, { expression }]) => [name, expression])),
      architecture,
    };
  }

  /** `hasTokenizer` says whether any adapter has one beside it. Throws a `Fault`. */
  async apply(
    given: readonly MergeStep[],
    { dtype, hasTokenizer }: { dtype: Dtype | undefined; hasTokenizer: boolean },
  ): Promise<MergeOutcome> {
    const modelClass = headClassOf(given);
    const { steps, replaced } = await this.#changeTensors(given, modelClass);
    this.#resizeVocabulary(hasTokenizer);
    this.#round(dtype);
    if (modelClass) await this.#giveHead(modelClass, given, replaced);
    else this.#notes.push(...headlessNotes(given, this.#base.baseConfig));
    if (this.#isUntied) this.#untie();
    const resizer = steps.findLast((step) => resizesVocabulary(step, this.layers))?.adapter;
    return { config: this.#config, notes: this.#notes, resizer };
  }

  /** Gives the steps that were applied, and the names of the tensors that they replaced. */
  async #changeTensors(
    given: readonly MergeStep[],
    modelClass: ModelClass | undefined,
  ): Promise<{ steps: readonly MergeStep[]; replaced: string[] }> {
    const { values } = this.#input;
    const { signal } = this.#base;
    const isInClass = (name: string): boolean => !modelClass?.lacks(name);
    const ties = this.#groups.map((group) => ({ ...group, unstored: group.unstored.filter(isInClass) }));
    const trained = await withoutFrozenCopies(given, values, signal);
    const { steps, isUntied } = await followTies(trained, ties, { values, signal });
    this.#isUntied = isUntied;
    this.#notes.push(...await overriddenNotes(steps, signal));
    const replaced = await applySteps(this.#input, steps, { signal });

    const unstored = this.#groups.flatMap((group) => group.unstored).filter((name) => !isUntied || !isInClass(name));
    for (const name of unstored) values.delete(name);
    const whole = replaced.filter((name) => values.has(name));
    if (whole.length > 0) this.#notes.push(`Took ${quoteSome(whole, 3)} whole from an adapter, whatever its strength.`);
    return { steps, replaced };
  }

  #resizeVocabulary(hasTokenizer: boolean): void {
    const size = fitVocabulary(this.#input.values, this.layers);
    if (size === undefined) return;
    this.#config.vocab_size = size;
    this.#notes.push(
      `The vocabulary now has ${size} tokens.${hasTokenizer ? "" : " No adapter has its tokenizer beside it."}`,
    );
  }

  #round(dtype: Dtype | undefined): void {
    const { values, usualDtype } = this.#input;
    for (const [name, value] of values) {
      const expression = rounded(value.expression, dtype ?? this.#dtypes.get(name) ?? usualDtype, name);
      values.set(name, { ...value, expression });
    }
  }

  async #giveHead(modelClass: ModelClass, steps: readonly MergeStep[], replaced: readonly string[]): Promise<void> {
    const { values } = this.#input;
    const { baseConfig, architecture, signal } = this.#base;
    const adapterConfig = await readConfig(steps.findLast(({ change }) => change.isOfHead)!.adapter, signal);
    const baseNames = new Set(this.layers.tensors.keys());
    const head = giveHead(values, {
      modelClass,
      architecture: architecture!,
      baseConfig,
      adapterConfig,
      replaced,
      baseNames,
    });
    Object.assign(this.#config, head.config);
    this.#notes.push(...head.notes);
    // The new class may tie a layer that the adapter has added.
    const ties = tiedGroupsOf(
      [...values.keys()],
      new Map([...baseConfig, ...Object.entries(this.#config)]),
      architecture,
    );
    const added = replaced.filter((name) => !baseNames.has(name));
    this.#isUntied ||= await untieAdded(values, ties, { added, signal });
  }

  #untie(): void {
    const isSet = isUntiedBySetting(this.#base.baseConfig);
    if (isSet) this.#config.tie_word_embeddings = false;
    const limit = isSet
      ? ""
      : " The configuration of this type cannot say so, so the result needs transformers 5 or later.";
    this.#notes.push(`The adapter changes the embeddings and the head apart, so they are no longer tied.${limit}`);
  }
}
