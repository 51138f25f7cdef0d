// The tensors of checkpoints that `average` takes from the first, since they are no weights or only some models have them.
import { bookkeepingAmong } from "../architectures/bookkeeping.ts";
import type { Dtype } from "../format/dtype.ts";
import { quote, quoteSome } from "../format/text.ts";
import type { Unresolved } from "../listing/part.ts";
import { type DecodedInput, rounded } from "./derive.ts";

/** The bookkeeping among the tensors of several models. */
export interface Bookkeeping {
  /** The tensors that are not averaged. The result has those that the first model has. */
  readonly names: ReadonlySet<string>;
  /** The first model's tensor, for a result in `dtype`. Constants keep theirs, since rounding would change the sampling. */
  valueOf(name: string, dtype: Dtype | undefined): Unresolved;
  readonly notes: readonly string[];
}

/** A moving average that every model has is averaged like any weight. */
export function findBookkeeping(inputs: readonly DecodedInput[]): Bookkeeping {
  const [first] = inputs;
  const all = [...new Set(inputs.flatMap(({ values }) => [...values.keys()]))];
  const kindOf = bookkeepingAmong(all);
  const isShared = (name: string): boolean => inputs.every(({ values }) => values.has(name));
  const names = all.filter((name) => kindOf(name) === "ema" ? !isShared(name) : kindOf(name));
  const isDisputed = (name: string): boolean => kindOf(name) === "sampler" && !isShared(name);
  const { taken = [], dropped = [] } = Object.groupBy(
    names.filter((name) => !isDisputed(name)),
    (name) => first.values.has(name) ? "taken" : "dropped",
  );
  const notes: string[] = [];
  if (taken.length > 0) {
    notes.push(`Took ${quoteSome(taken, 3)} from the first model, as bookkeeping that has no average.`);
  }
  if (dropped.length > 0) notes.push(`Left out ${quoteSome(dropped, 3)}, as bookkeeping that the first model lacks.`);
  for (const name of names.filter(isDisputed)) {
    notes.push(
      `Only some of the models have ${quote(name)}, which chooses the sampler. The result ${
        first.values.has(name) ? "has" : "lacks"
      } it, as the first model does. To sample as another does, put that one first.`,
    );
  }
  function valueOf(name: string, dtype: Dtype | undefined): Unresolved {
    const asked = kindOf(name) === "ema" ? dtype : undefined;
    return rounded(first.values.get(name)!.expression, asked ?? first.dtypeOf(name), name);
  }
  return { names: new Set(names), valueOf, notes };
}
