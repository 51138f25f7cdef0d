// A tensor of the base while changes are applied to it.

import type { Unresolved } from "../../listing/part.ts";
import { castOf, concatOf, sliceOf } from "../../tensor/expression.ts";
import { regionOfSpecs } from "../../tensor/region.ts";
import { reshaped } from "../../tensor/view.ts";
import { bandOf, bandOfTerm, type Term, withTerms } from "./terms.ts";

/** Some rows, or some columns, of a matrix. */
export interface Band {
  readonly axis: 0 | 1;
  readonly range: readonly [start: number, end: number];
}

/** Additions are collected until the values are needed, so that each element is read and written once for all of them. */
export class TensorDraft {
  #values: Unresolved;
  #additions: (Band & { readonly term: Term })[] = [];
  /** If the tensor is a stack, those of its matrices that are being changed. Only these or `#additions` are in use. */
  #experts: Map<number, TensorDraft> | undefined;

  constructor(values: Unresolved) {
    this.#values = values;
  }

  /** The dtype and the shape, which takes less work than `values`. */
  get form(): Pick<Unresolved, "dtype" | "shape"> {
    return this.#values;
  }

  /** The tensor with all changes so far. */
  values(): Unresolved {
    this.#joinExperts();
    this.#sumAdditions();
    return this.#values;
  }

  /** The draft of one matrix of a stack. It is valid until another method of this one is called. */
  expert(index: number): TensorDraft {
    this.#sumAdditions();
    this.#experts ??= new Map();
    if (!this.#experts.has(index)) {
      this.#experts.set(index, new TensorDraft(sliceOf(this.#values, regionOfSpecs(this.#values.shape, [index]))));
    }
    return this.#experts.get(index)!;
  }

  /** Adds `term` to a band. */
  add({ axis, range }: Band, term: Term): void {
    this.#joinExperts();
    if (this.#additions[0]?.axis !== axis) this.#sumAdditions();
    this.#additions.push({ axis, range, term });
  }

  /** Replaces a band by what `change` makes of it. */
  edit({ axis, range }: Band, change: (values: Unresolved) => Unresolved): void {
    const all = this.values();
    this.#values = spliced(all, axis, [[range, change(bandOf(all, axis, range))]]);
  }

  #joinExperts(): void {
    if (!this.#experts) return;
    const changed = [...this.#experts].sort(([a], [b]) => a - b).map(([index, draft]): ChangedBand => {
      const matrix = draft.values();
      return [[index, index + 1], reshaped(matrix, [1, ...matrix.shape])];
    });
    this.#values = spliced(this.#values, 0, changed);
    this.#experts = undefined;
  }

  /** Cuts the tensor wherever the band of an addition starts or ends, and gives each part the terms that cover it. */
  #sumAdditions(): void {
    const additions = this.#additions;
    if (additions.length === 0) return;
    const [{ axis }] = additions;
    const cuts = [...new Set(additions.flatMap(({ range }) => range))].sort((a, b) => a - b);
    const changed = cuts.slice(1).flatMap((end, i): ChangedBand[] => {
      const start = cuts[i];
      const terms = additions.filter(({ range }) => range[0] <= start && end <= range[1])
        .map(({ range: [first], term }) => bandOfTerm(term, axis, [start - first, end - first]));
      return terms.length > 0 ? [[[start, end], withTerms(bandOf(this.#values, axis, [start, end]), terms)]] : [];
    });
    this.#values = spliced(this.#values, axis, changed);
    this.#additions = [];
  }
}

type ChangedBand = readonly [range: Band["range"], values: Unresolved];

/** `tensor` with some bands replaced, which come in ascending order. The elements between them keep their values. */
function spliced(tensor: Unresolved, axis: 0 | 1, changed: readonly ChangedBand[]): Unresolved {
  const parts: Unresolved[] = [];
  let next = 0;
  for (const [[start, end], values] of changed) {
    if (start > next) parts.push(bandOf(tensor, axis, [next, start]));
    parts.push(values);
    next = end;
  }
  if (next < tensor.shape[axis]) parts.push(bandOf(tensor, axis, [next, tensor.shape[axis]]));
  if (parts.length === 1) return parts[0];
  const dtype = tensor.dtype === "F64" ? "F64" : "F32";
  return concatOf(parts.map((part) => part.dtype === dtype ? part : castOf(part, dtype, { saturate: false })), axis);
}
