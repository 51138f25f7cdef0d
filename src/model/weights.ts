// The quantized weights of an open model, found when a job first needs them.
import type { Resolved } from "../engine/source.ts";
import { elementCount } from "../format/shape.ts";
import { modelOfShard } from "../format/shard_index.ts";
import { isDecoded, originOf, type Part, resolve, type Stored } from "../listing/part.ts";
import { type Grouping, groupWeights, type Weight } from "../quantized/grouping.ts";
import { isCacheParameter } from "../quantized/names.ts";
import type { QuantizationContext } from "../quantized/scheme.ts";
import { declaresCache, SECTION_KEY, settingsOf } from "../quantized/settings.ts";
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

/**
 * The scales of a quantized KV cache that belong to no quantized weight. Some models learn a `q_scale` and a `k_scale`,
 * so those count only if the configuration declares such a cache, or if a quantized model has a lone scale for its values.
 */
export function cacheScalesOf(catalog: Catalog): ReadonlySet<Stored> {
  const { strays, weights, parameters } = groupingOf(catalog);
  const named = [...strays].filter(({ name }) => isCacheParameter(name) || name.endsWith(".output_scale"));
  if (named.length === 0) return new Set();
  const { settings } = contextOf(catalog);
  if (settings && !settings.isUntrusted && declaresCache(settings)) return new Set(named);
  const isSingle = ({ name, shape }: Stored): boolean => isCacheParameter(name) && elementCount(shape) === 1;
  const hasValueScale = parameters.values().some((tensor) => isSingle(tensor) && tensor.name.endsWith("v_scale"));
  return new Set(hasValueScale && (settings || weights.size > 0) ? named.filter(isSingle) : []);
}
