// The quantized weights of an open model, found when a job first needs them.
import { modelOfShard } from "../../format/shard_index.ts";
import { type Part, storedOf } from "../part.ts";
import type { Supply } from "../plan.ts";
import { resolve } from "../read.ts";
import type { Catalog, Stored } from "../source.ts";
import { type Grouping, groupWeights, type Weight } from "./grouping.ts";
import type { Context } from "./scheme.ts";
import { SECTION_KEY, settingsOf } from "./settings.ts";

const groupings = new WeakMap<Catalog["tensors"], Grouping<Stored>>();
const contexts = new WeakMap<Catalog, Context>();

/** The quantized weights among all of a model's tensors. */
export function groupingOf({ tensors }: Catalog): Grouping<Stored> {
  if (!groupings.has(tensors)) groupings.set(tensors, groupWeights(tensors));
  return groupings.get(tensors)!;
}

/** What is known of a model beside its tensors. The first call may read its configuration. */
export function contextOf(catalog: Catalog): Context {
  if (!contexts.has(catalog)) {
    contexts.set(catalog, {
      settings: catalog.readSettings?.() ?? settingsOf(catalog.metadata[SECTION_KEY]),
      isFragment: !/-0*1-of-0*1\b/.test(catalog.path ?? "") &&
        modelOfShard(catalog.path?.split(/[/\\]/).at(-1) ?? "") !== undefined,
    });
  }
  return contexts.get(catalog)!;
}

/** The weight whose codes `part` is, unless it is no such thing or has been decoded. */
export function weightOf(part: Part, { weights }: Grouping<Stored>): Weight<Stored> | undefined {
  return "stored" in part && part.isDecoded ? undefined : weights.get(storedOf(part));
}

/** Resolves `part` for a job that looks at values. Packed bytes that are labelled as floats count as bytes. */
export function valueSupplyOf(part: Part, catalog: Catalog): Supply {
  const supply = resolve(part);
  return weightOf(part, groupingOf(catalog))?.isMislabelled ? { ...supply, dtype: "U8" } : supply;
}
