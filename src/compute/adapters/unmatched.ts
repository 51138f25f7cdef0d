// The tensors of an adapter that find no place in the base, and what to tell the user about them.

import { Fault } from "../../format/errors.ts";
import { counted, quote, quoteSome } from "../../format/text.ts";

/** What a reader knows about a tensor that it cannot place. */
export interface Mismatch {
  /** The name that was looked for in the base. Without it, the tensor is of a kind that the reader does not know. */
  readonly wanted?: string;
  /** A clause that says why the base looks wrong, if the reader can tell. */
  readonly whyWrongBase?: string;
  /** Whether the base may well be the right one, even if nothing has a place in it. */
  readonly isBasePlausible?: boolean;
}

/** Collects the tensors of one adapter that have no place, so that one message can judge them all. */
export class UnmatchedTensors {
  readonly #mismatches = new Map<string, Mismatch>();
  readonly #baseNames: readonly string[];
  readonly #otherNames: (readonly string[])[] = [];

  constructor(baseNames: Iterable<string>) {
    this.#baseNames = [...baseNames];
  }

  /** Records that the adapter's tensor `from` has no place. One tensor of each layer is enough. */
  add(from: string, mismatch: Mismatch = {}): void {
    this.#mismatches.set(from, mismatch);
  }

  /** Adds other names that the base's tensors go by. */
  addBaseNames(names: readonly string[]): void {
    this.#otherNames.push(names);
  }

  /**
   * The notes on what was skipped of the adapter `label`. Throws a `Fault` if a tensor has no place, unless others have
   * one (`hasPlaced`) and the user has asked to skip it (`maySkip`).
   */
  settle(label: string, { hasPlaced, maySkip }: { hasPlaced: boolean; maySkip: boolean }): string[] {
    const names = [...this.#mismatches.keys()];
    if (names.length === 0) return [];
    if (hasPlaced && maySkip) return [`Skipped what has no place in the base, of ${label}: ${quoteSome(names, 3)}.`];

    const [from, { wanted }] = this.#mismatches.entries().next().value!;
    const problem = wanted === undefined
      ? "is of a kind that is not implemented"
      : `finds no place in the base, which has no ${quote(wanted)}`;
    const sentences = [`its tensor ${quote(from)} ${problem}.`];
    if (!hasPlaced) sentences.push("Nothing of the adapter has a place.");
    else if (names.length > 1) sentences.push(`${counted(names.length, "tensor")} in all have no place.`);
    sentences.push(this.#diagnosis(hasPlaced));
    if (hasPlaced) sentences.push("To merge the rest without what has no place, pass { skipUnmatched: true }.");
    throw new Fault("unsupported-job", sentences.join(" "), from);
  }

  #diagnosis(hasPlaced: boolean): string {
    const why = this.#whyWrongBase(hasPlaced);
    return why === undefined
      ? "The name is unknown to tensorfile, so use the tool that wrote the adapter to merge or convert it."
      : `The base looks wrong: ${why}. Give the model that the adapter was trained on.`;
  }

  #whyWrongBase(hasPlaced: boolean): string | undefined {
    const mismatches = [...this.#mismatches.values()];
    const told = mismatches.find(({ whyWrongBase }) => whyWrongBase !== undefined);
    if (told) return told.whyWrongBase;
    const wanted = mismatches.flatMap(({ wanted }) => wanted ?? []);
    const withoutNumbers = (name: string): string => name.split(/[._]/).filter((step) => !/^\d+$/.test(step)).join();
    const patterns = new Set([this.#baseNames, ...this.#otherNames].flat().map(withoutNumbers));
    if (wanted.some((name) => patterns.has(withoutNumbers(name)))) {
      return "it has such layers only in other blocks, as a model of another size would";
    }
    const isPlausible = hasPlaced || wanted.length === 0 || mismatches.some(({ isBasePlausible }) => isBasePlausible);
    return isPlausible ? undefined : `its tensors have names such as ${this.#example()}`;
  }

  #example(): string {
    return quote(this.#baseNames[this.#baseNames.length >> 1] ?? "");
  }
}
