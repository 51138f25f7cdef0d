// The quantized weights of an open model, found when a job first needs them.
import type { Resolved } from "../engine/source.ts";
import { modelOfShard } from "../format/shard_index.ts";
import { isDecoded, originOf, type Part, resolve, type Stored } from "../listing/part.ts";
import { type Grouping, groupWeights, type Weight } from "../quantized/grouping.ts";
import type { QuantizationContext } from "../quantized/scheme.ts";
import { SECTION_KEY, settingsOf } from "../quantized/settings.ts";
import type { Catalog } from "./catalog.ts";

const groupings = new WeakMap<Catalog["tensors"], Grouping<Stored>>();
const contexts = new WeakMap<Catalog, QuantizationContext>();

/** The quantized weights among all of a model's tensors. */
export function groupingOf({ tensors }: Pick<Catalog, "tensors">): Grouping<Stored> {
  if (!groupings.has(tensors)) groupings.set(tensors, groupWeights(tensors));
  return groupings.get(tensors)!;
}

/** What a model's configuration and file name say about its quantization. The first call may read the configuration. */
export function contextOf(catalog: Catalog): QuantizationContext {
  if (!contexts.has(catalog)) {
    contexts.set(catalog, {
      settings: catalog.config.readSettings() ?? settingsOf(catalog.metadata[SECTION_KEY]),
      isFragment: !/-0*1-of-0*1\b/.test(catalog.path ?? "") &&
        modelOfShard(catalog.path?.split(/[/\\]/).at(-1) ?? "") !== undefined,
    });
  }
  return contexts.get(catalog)!;
}

/** The quantized weight whose codes are `part`. `undefined` for any other tensor, and for one that has been decoded. */
export function weightOf(part: Part, { weights }: Grouping<Stored>): Weight<Stored> | undefined {
  return weights.size === 0 || isDecoded(part) ? undefined : weights.get(originOf(part));
}

/** Resolves `part` for a job that looks at values. Packed codes that are stored under a float dtype are read as U8. */
export function resolveValues(part: Part, catalog: Catalog): Resolved {
  const expression = resolve(part);
  const { byteLength } = part;
  if (!weightOf(part, groupingOf(catalog))?.isMislabelled) return expression;
  return { kind: "reinterpret", dtype: "U8", shape: [byteLength], byteLength, inputs: [expression] };
}
